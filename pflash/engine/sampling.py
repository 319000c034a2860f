"""From logits to a token."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pflash.errors import PflashError
from pflash.models.gguf_file import GgufFile

log = logging.getLogger(__name__)

# A model file's `general.sampling` keys: our field, its type and its range.
_IN_FILES: dict[str, tuple[str, type, float, float]] = {
    "temp": ("temperature", float, -1, 1000),
    "top_p": ("top_p", float, 0, 1),
    "top_k": ("top_k", int, -1, 2**32),
    "min_p": ("min_p", float, 0, 1),
    "penalty_repeat": ("repetition_penalty", float, 0.001, 1000),
    "penalty_present": ("presence_penalty", float, -1000, 1000),
    "penalty_freq": ("frequency_penalty", float, -1000, 1000),
    "penalty_last_n": ("rep_window", int, -1, 2**32),
}
# Samplers that we lack are off at 0, or at these values. Their other parameters then mean nothing.
_LACKING = {"typical_p": 1, "top_n_sigma": -1, "sequence": ""}
_OF_THE_LACKING = ("xtc_threshold", "mirostat_", "dry_base", "dry_allowed", "dry_penalty", "dry_seq", "dynatemp_exp")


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
        fields: dict[str, Any] = {}
        for key, value in file.metadata.items():
            if (name := key.removeprefix("general.sampling.")) == key:
                continue
            if name in _IN_FILES:
                ours, kind, lowest, highest = _IN_FILES[name]
                if not isinstance(value, int | float) or not lowest <= value <= highest:
                    raise file.error(f"{key} is {value!r:.40}, but must be a number from {lowest} to {highest}")
                fields[ours] = kind(value)
            elif value != _LACKING.get(name, 0) and not name.startswith(_OF_THE_LACKING):
                log.warning("%s: %s is %.60r, but pflash has no such sampler, and ignores it", file.path, key, value)
        if fields.get("rep_window") == -1:
            fields["rep_window"] = sys.maxsize
        return cls(**fields)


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
