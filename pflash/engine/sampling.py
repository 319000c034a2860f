"""From logits to a token."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash.errors import PflashError
from pflash.models.gguf_file import GgufFile


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or less: no limit
    seed: int | None = None

    @classmethod
    def recommended_by(cls, file: GgufFile) -> "Sampling":
        key = "general.sampling."
        return cls(
            file.get(key + "temp", float, 1.0), file.get(key + "top_p", float, 1.0), file.get(key + "top_k", int, 0)
        )


class Sampler:
    """Applies temperature, then top-k, then top-p."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)

    def pick(self, logits: NDArray[np.float32]) -> int:
        temperature, top_p, top_k = self._sampling.temperature, self._sampling.top_p, self._sampling.top_k
        best = int(np.argmax(logits))  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise PflashError("the model's logits are not finite; its weights may be damaged")
        if temperature < 1e-6:
            return best

        tokens = (
            np.sort(np.argpartition(logits, -top_k)[-top_k:]) if 0 < top_k < len(logits) else np.arange(len(logits))
        )
        weights = np.exp((logits[tokens] - logits[best]) / temperature).astype(np.float64)
        if top_p < 1:
            total = weights.sum()
            # Together the tokens under this weight hold less than 1 - top_p, so they need no sorting.
            likely = np.flatnonzero(weights >= min(1, (1 - top_p) * total / len(weights)))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: np.searchsorted(np.cumsum(weights[order]), top_p * total) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        cumulative = np.cumsum(weights)
        return int(tokens[np.searchsorted(cumulative[:-1], self._random.random() * cumulative[-1], "right")])
