"""How a reply's tokens are drawn. The back end does the drawing, where the logits lie."""

import logging
import secrets
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.errors import PflashError
from pflash.models.gguf_file import GgufFile

log = logging.getLogger(__name__)

Mask = NDArray[np.bool_]  # a flag for each token of the vocabulary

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
    """Bias and penalties apply first, then temperature, top-k, top-p and min-p."""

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


def unguided_fields(file: GgufFile) -> dict[str, Any]:
    """For a request that says nothing of these, if the file is silent too. A small model that draws from its whole
    vocabulary soon writes nonsense."""
    fields = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    keys = (f"general.sampling.{key}" for key, (ours, *_) in _IN_FILES.items() if ours in fields)
    return {} if any(key in file.metadata for key in keys) else fields


def suppressing_bias(file: GgufFile, vocabulary: int) -> dict[int, float]:
    """Against the tokens that the file says must never be drawn."""
    tokens = file.get("tokenizer.ggml.suppress_tokens", list, [])
    return {token: -1e9 for token in tokens if isinstance(token, int) and 0 <= token < vocabulary}


class Sampler:
    """Says how each token of one reply is drawn. The noise depends only on the seed and the token's place."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._penalises = bool(
            sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        )
        self._drawn: list[int] = []
        self._counts = Counter[int]()  # within the window

    @property
    def changes_logits(self) -> bool:
        return self._penalises or bool(self._sampling.logit_bias)

    def order(self, allowed: Mask | None = None, ahead: int = 0) -> _native.DrawOrder:
        """For the next token, or for the one so many places after it."""
        sampling, top_k = self._sampling, min(self._sampling.top_k, 2**31 - 1)
        rule = sampling.temperature, top_k, sampling.top_p, sampling.min_p, self._seed, len(self._drawn) + ahead
        order = _native.DrawOrder(_native.DrawRule(*rule))
        if allowed is not None:
            order.allow(np.packbits(allowed, bitorder="little"))
        if sampling.logit_bias or self._counts:
            order.change(*self._changes())
        return order

    def note(self, token: int) -> None:
        if token == _native.NO_TOKEN:
            raise PflashError("the model's logits are not finite; its weights may be damaged")
        self._drawn.append(token)
        if self._penalises:
            self._counts[token] += 1
            if len(self._drawn) > self._sampling.rep_window:
                self._counts[oldest := self._drawn[-1 - self._sampling.rep_window]] -= 1
                if not self._counts[oldest]:
                    del self._counts[oldest]

    def _changes(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Tokens, ascending, with the bias, ratio and penalty of each."""
        sampling = self._sampling
        biased, recent = (np.fromiter(tokens, np.int32) for tokens in (sampling.logit_bias, self._counts))
        tokens = np.union1d(biased, recent)
        changes = np.tile(np.array([0, 1, 0], np.float32), (len(tokens), 1))
        changes[np.searchsorted(tokens, biased), 0] = list(sampling.logit_bias.values())
        rows, counts = np.searchsorted(tokens, recent), np.fromiter(self._counts.values(), np.float32)
        changes[rows, 1] = sampling.repetition_penalty
        changes[rows, 2] = sampling.presence_penalty + sampling.frequency_penalty * counts
        return tokens, changes
