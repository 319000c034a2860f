"""How much a decode step takes on, which depends on what a further row costs on the device."""

from dataclasses import dataclass

from pflash.config.settings import Settings
from pflash.engine.limits import FEW_TOKENS, MOST_GUESSES, Stepping
from pflash.models.model_file import ModelFile
from pflash.models.placement import Placement
from pflash.models.tensor_types import BLOCK_SIZES

_PRODUCT_STEP = 256  # columns; a matrix with fewer rows than this costs little in any kernel
_MOST_PROMPT_TOKENS, _MOST_GUESSING_ROWS = 256, 128
_CHUNK_ROWS_PER_STEP_ROW = 16  # a step's rows take far more memory each, so they shrink with the chunk


@dataclass(frozen=True)
class Kernels:
    is_gpu: bool = False
    has_cheap_rows: bool = False  # decode has the products of a short prefill

    @classmethod
    def of(cls, target: ModelFile, device: str, settings: Settings) -> "Kernels":
        blocks = [tensor for name, tensor in target.tensors.items() if name.startswith("blk.")]
        large = [tensor for tensor in blocks if len(tensor.shape) > 1 and min(tensor.shape) >= _PRODUCT_STEP]
        suits = all(BLOCK_SIZES[it.type][0] > 1 and it.shape[-1] % _PRODUCT_STEP == 0 for it in large)
        is_nvidia = device.startswith("cuda") and settings.gpu_kernels != "portable"
        return cls(device != "cpu", is_nvidia and suits and not target.shape.experts)

    def stepping(self, chunk: int, parallel: int, guesses: bool, placement: Placement) -> Stepping:
        runs_ahead = self.is_gpu and len(placement.roles) == 1
        if not self.has_cheap_rows or placement.host_blocks:
            return Stepping(max(FEW_TOKENS, MOST_GUESSES * guesses), MOST_GUESSES * guesses, 0, runs_ahead)
        prompt_tokens = min(_MOST_PROMPT_TOKENS, chunk // _CHUNK_ROWS_PER_STEP_ROW)
        extra_rows = max(prompt_tokens, MOST_GUESSES)
        guessing_rows = min(_MOST_GUESSING_ROWS, extra_rows, MOST_GUESSES * parallel) * guesses
        return Stepping(extra_rows, guessing_rows, prompt_tokens, runs_ahead)
