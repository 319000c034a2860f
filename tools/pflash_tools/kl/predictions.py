"""A model's likeliest next tokens over windows of text, the file that holds them, and the divergence from them."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pflash.errors import RequestError

Ids = NDArray[np.int32]
Logprobs = NDArray[np.float32]

SUFFIX = ".safetensors"
_FORMAT, _VERSION = "pflash-logits", "1"
_LEAST_REST = 1e-7  # float32 cannot tell a smaller remainder from none


@dataclass(frozen=True)
class Predictions:
    """Row i of a window is the prediction after all but the last `scored - 1 - i` of its tokens."""

    source: str
    spelling: str  # a hash of the windows' bytes, to notice another vocabulary; empty if unknown
    tokens: Ids  # [windows, length]
    ids: Ids  # [windows, scored, top], likeliest first
    logprobs: Logprobs  # of those

    def top(self, count: int) -> "Predictions":
        return Predictions(self.source, self.spelling, self.tokens, self.ids[..., :count], self.logprobs[..., :count])

    def save(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(getattr(self, name)) for name in ("tokens", "ids", "logprobs")}
        metadata = {"format": _FORMAT, "version": _VERSION, "source": self.source, "spelling": self.spelling}
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            partial.write_bytes(save(arrays, metadata))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise RequestError(f"{path} does not hold saved logits: its format is not {_FORMAT}")
                if (version := metadata.get("version")) != _VERSION:
                    raise RequestError(f"{path} has format version {version}, but this release reads {_VERSION}")
                tokens, ids, logprobs = (file.get_tensor(name) for name in ("tokens", "ids", "logprobs"))
        except (SafetensorError, OSError, TypeError) as error:
            raise RequestError(f"{path} cannot be read as saved logits: {error}") from None
        if problem := _problem(tokens, ids, logprobs):
            raise RequestError(f"{path} is damaged: {problem}")
        ranked = likeliest_first(ids.astype(np.int32), logprobs.astype(np.float32))
        return cls(metadata.get("source", path.name), metadata.get("spelling", ""), tokens.astype(np.int32), *ranked)


def log_softmax(logits: NDArray[np.float32]) -> Logprobs:
    """In place."""
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, np.float64, keepdims=True))
    return logits


def likeliest_first(ids: Ids, logprobs: Logprobs) -> tuple[Ids, Logprobs]:
    order = np.argsort(-logprobs, axis=-1, kind="stable")
    return np.take_along_axis(ids, order, -1), np.take_along_axis(logprobs, order, -1)


def divergence(reference: Logprobs, other: Logprobs) -> NDArray[np.float64]:
    """KL(reference || other) in nats, over the listed tokens and one bucket for all the rest.

    A token for which `other` has NaN joins the bucket. Merging tokens can only lower the result.
    """
    known = ~np.isnan(other)
    ours, theirs = (np.where(known, values, 0).astype(np.float64) for values in (reference, other))
    masses, other_masses = np.exp(ours) * known, np.exp(theirs) * known
    rest, other_rest = (np.maximum(1 - each.sum(-1), _LEAST_REST) for each in (masses, other_masses))
    return np.asarray((masses * (ours - theirs)).sum(-1) + rest * np.log(rest / other_rest))


def look_up(wanted: Ids, ids: Ids, logprobs: Logprobs) -> Logprobs:
    """Row by row, the log-probabilities of the wanted tokens, or NaN for one that is not listed."""
    found = np.full(wanted.shape, np.nan, np.float32)
    for row, (asked, listed) in enumerate(zip(wanted, ids, strict=True)):
        _, places, sources = np.intersect1d(asked, listed, assume_unique=True, return_indices=True)
        found[row, places] = logprobs[row, sources]
    return found


def _problem(tokens: Ids, ids: Ids, logprobs: Logprobs) -> str | None:
    if (tokens.ndim, ids.ndim) != (2, 3) or ids.shape != logprobs.shape or len(ids) != len(tokens) or not ids.size:
        return "tokens must be [windows, length], and ids and logprobs [windows, scored, top]"
    if ids.shape[1] >= tokens.shape[1]:
        return "a window must have more tokens than predictions"
    if not all(each.dtype.kind in "iu" and each.min() >= 0 and each.max() < 2**31 for each in (tokens, ids)):
        return "tokens and ids must be token numbers"
    if (np.diff(np.sort(ids), axis=-1) == 0).any():
        return "a prediction lists a token twice"
    if not np.isfinite(logprobs).all() or logprobs.max() > 1e-3 or np.exp(logprobs).sum(-1).max() > 1.01:
        return "logprobs must be finite natural logarithms of probabilities"
    return None
