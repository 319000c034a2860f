"""Runs a model with some flags over windows of given tokens."""

import argparse
import hashlib
import shlex
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pflash import _native
from pflash.config.command_line import add_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash.config.settings import TABLE
from pflash.errors import ModelError, RequestError, SettingsError
from pflash.models.fp8 import Fp8
from pflash.models.hub import locate_model
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.runtime.devices import open_device
from pflash_tools.kl.predictions import Ids, Logprobs, Predictions, likeliest_first, log_softmax
from pflash_tools.progress import progress

# The server's flags that reach the arithmetic.
FLAGS = (
    "key_type",
    "value_type",
    *(field for field in TABLE if field.startswith("fp8_")),
    "int8_prefill",
    "device",
    "threads",
    "gpu_kernels",
)

_ROWS = 512  # of logits at a time: enough for a long prefill's kernels
_TIMED_STEPS = 8  # of decode, in each window


@dataclass(frozen=True)
class Speeds:
    first_token_seconds: float
    decode_tokens_per_second: float


class Setting:
    """A model and flags, as one quoted argument. Nothing is loaded until it runs."""

    def __init__(self, text: str, shared_flags: Mapping[str, str], default_model: str | None = None) -> None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("model", nargs="?", default=default_model)
        add_flags(parser, FLAGS)
        try:
            words = [text] if text.endswith(".gguf") and not text.startswith("-") else shlex.split(text)
            arguments, unknown = parser.parse_known_args(words)
        except (ValueError, argparse.ArgumentError) as error:
            raise SettingsError(f"in the setting {text!r}: {error}") from None
        if unknown or not arguments.model:
            known = ", ".join(TABLE[field].flags[0] for field in FLAGS)
            problem = f"has {unknown[0]!r}" if unknown else "names no model"
            raise SettingsError(f"the setting {text!r} {problem}; a setting is one model, then any of {known}")
        self.name: str = arguments.model
        self.label = " ".join([Path(self.name).name, *(word for word in words if word != self.name)])
        self._settings = resolve_settings({**shared_flags, **given_flags(arguments)})
        self.model = ModelFile(locate_model(self.name, self._settings.cache_dir))
        self._prefills: list[float] = []
        self._steps: list[float] = []

    @property
    def costs(self) -> Speeds:
        """Medians over what has run."""
        return Speeds(statistics.median(self._prefills), 1 / statistics.median(self._steps))

    def cut_windows(self, text: str, count: int, length: int) -> Ids:
        """Spread evenly over the text, and never overlapping."""
        vocabulary = self.model.vocabulary
        opening = [vocabulary.roles["bos"]] if vocabulary.adds_bos and "bos" in vocabulary.roles else []
        tokens, size = self.model.tokenizer.encode(text)[0].tolist(), length - len(opening)
        if len(tokens) < count * size:
            raise RequestError(f"the text has {len(tokens):,} tokens, too few for {count} windows of {length:,}")
        starts = (window * (len(tokens) // count) for window in range(count))
        return np.array([opening + tokens[start : start + size] for start in starts], np.int32)

    def spelling(self, tokens: Ids) -> str:
        spelled = map(self.model.tokenizer.token_bytes, tokens.ravel().tolist())
        return hashlib.sha256(b"\0".join(spelled)).hexdigest()

    def check(self, reference: Predictions) -> None:
        is_spelled_alike = reference.spelling in ("", self.spelling(reference.tokens))
        if not is_spelled_alike or max(reference.ids.max(), reference.tokens.max()) >= self.model.shape.vocabulary:
            raise self.model.file.error(f"its vocabulary is not that of the reference, {reference.source}")

    def predict(self, tokens: Ids, top: int, phase: _native.Phase) -> Predictions:
        """After each token of a window's second half."""
        top, ids, logprobs = min(top, self.model.shape.vocabulary), [], []
        for rows in self.logprobs(tokens, tokens.shape[1] // 2, phase):
            best = np.argpartition(-rows, top - 1)[:, :top].astype(np.int32)
            ranked = likeliest_first(best, np.take_along_axis(rows, best, -1))
            ids.append(ranked[0])
            logprobs.append(ranked[1])
        shape = len(tokens), -1, top
        by_window = np.concatenate(ids).reshape(shape), np.concatenate(logprobs).reshape(shape)
        return Predictions(self.label, self.spelling(tokens), tokens, *by_window)

    def logprobs(self, tokens: Ids, scored: int, phase: _native.Phase) -> Iterator[Logprobs]:
        """Over the whole vocabulary, after each of the last `scored` tokens of each window, some rows at a time."""
        if tokens.shape[1] > self.model.shape.context:
            raise self.model.file.error(f"its context of {self.model.shape.context:,} is shorter than a window")
        settings, step = self._settings, _ROWS if phase == _native.Phase.PREFILL else 1
        device = open_device(settings.device, settings.threads, settings.gpu_kernels)
        device.backend.prefer_integers(settings.int8_prefill == "on")
        kv = settings.key_type or "f16", settings.value_type or "f16"
        decoder = load_decoder(self.model, device.backend, kv=kv, fp8=Fp8.of(settings))
        _prefill(decoder, tokens[0, :-scored][: device.chunk_tokens], device.chunk_tokens)  # maps the weights in
        for window in progress(tokens, self.label):
            started = time.perf_counter()
            sequence = _prefill(decoder, window[:-scored], device.chunk_tokens)
            self._prefills.append(time.perf_counter() - started)
            self._time_decode(decoder, sequence.fork(), window[-scored:][:_TIMED_STEPS])
            for start in range(len(window) - scored, len(window), step):
                fed = window[start : start + step]
                logits = _native.Pass(decoder, [_native.Feed(sequence, fed, len(fed))], phase).finish()
                if not np.isfinite(logits).all():
                    raise ModelError(f"{self.label} gives logits that are not finite")
                yield log_softmax(logits)

    def _time_decode(self, decoder: _native.Decoder, sequence: _native.Sequence, tokens: Ids) -> None:
        for token in tokens:
            started = time.perf_counter()
            _native.Pass(decoder, [_native.Feed(sequence, [token], 1)], _native.Phase.DECODE).finish()
            self._steps.append(time.perf_counter() - started)


def _prefill(decoder: _native.Decoder, prompt: Ids, chunk: int) -> _native.Sequence:
    """Up to the logits of a reply's first token."""
    sequence = decoder.new_sequence()
    for start in range(0, len(prompt), chunk):
        feed = _native.Feed(sequence, prompt[start : start + chunk], int(start + chunk >= len(prompt)))
        _native.Pass(decoder, [feed], _native.Phase.PREFILL).finish()
    return sequence
