"""From logits to a token."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
    min_p: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    rep_window: int = 256  # penalties count this many of the reply's latest tokens
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def recommended_by(cls, file: GgufFile) -> "Sampling":
        key = "general.sampling."
        return cls(
            file.get(key + "temp", float, 1.0), file.get(key + "top_p", float, 1.0), file.get(key + "top_k", int, 0)
        )


class Sampler:
    """Applies bias and penalties, then temperature, top-k, top-p and min-p."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._picked: list[int] = []

    def pick(self, logits: NDArray[np.float32]) -> int:
        self._picked.append(self._draw(self._adjusted(logits)))
        return self._picked[-1]

    def _adjusted(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        sampling, ratio = self._sampling, self._sampling.repetition_penalty
        if not (sampling.logit_bias or sampling.frequency_penalty or sampling.presence_penalty or ratio != 1):
            return logits
        logits = logits.copy()
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        recent = self._picked[max(0, len(self._picked) - sampling.rep_window) :]
        tokens, counts = np.unique(np.array(recent, np.int64), return_counts=True)
        logits[tokens] *= np.where(logits[tokens] > 0, 1 / ratio, ratio)
        logits[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits

    def _draw(self, logits: NDArray[np.float32]) -> int:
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
        if self._sampling.min_p:  # the best token weighs 1
            weights[weights < self._sampling.min_p] = 0
        cumulative = np.cumsum(weights)
        return int(tokens[np.searchsorted(cumulative[:-1], self._random.random() * cumulative[-1], "right")])
