"""Reads tokens into a sequence while other jobs use the device too."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count, pairwise

from numpy import float32
from numpy.typing import NDArray

from pflash import _native
from pflash.engine.limits import SHORT_TOKENS
from pflash.engine.scheduler import Job
from pflash.models.tokenizer import Tokens
from pflash.runtime.devices import Device

_CHUNKS_PER_STAGE = 8  # of one reading; a pipeline idles while it fills and drains
_DEEP_TOKENS = 16384  # from this depth on, a pass has at most so many


class Prefiller:
    def __init__(self, decoder: _native.Decoder, device: Device, chunk: int) -> None:
        self._decoder, self._chunk = decoder, chunk
        stages = list(pairwise([0, *decoder.stage_ends]))
        self._stage_steps = max(end - first for first, end in stages)
        # How many blocks a pass has behind it after each step. It takes equally many steps in every stage.
        self._reached = [min(first + step + 1, end) for first, end in stages for step in range(self._stage_steps)]
        self._unbroken_tokens = SHORT_TOKENS if device.is_gpu else 0  # a GPU is quick, and idles at each stop
        self._most_chunks = 1 + _CHUNKS_PER_STAGE * (len(stages) - 1)

    def most_tokens(self, start: int) -> int:
        """For one call to `read`. Others wait for a block, whose time grows with the tokens and with their depth."""
        return self._most_chunks * (self._chunk if start < _DEEP_TOKENS else min(self._chunk, _DEEP_TOKENS))

    def read(
        self,
        job: Job,
        sequence: _native.Sequence,
        tokens: Tokens,
        logit_rows: int = 0,
        inserts: Sequence[_native.Insert] = (),
        is_one_chunk: bool = False,
    ) -> NDArray[float32]:
        """A pass for each chunk, with a pause before and between blocks. Each stage works on another chunk at once.
        Once the job is cancelled, no further chunk is begun."""
        chunk = len(tokens) if is_one_chunk else self._chunk

        def feed(start: int) -> _native.Feed:
            rows = logit_rows if start + chunk >= len(tokens) else 0
            return _native.Feed(sequence, tokens[start : start + chunk], rows, inserts=list(inserts))

        left = job.tokens_left
        job.pause()
        with job.holding(self) if len(tokens) > SHORT_TOKENS else nullcontext():
            self._decoder.unpark()
            if len(tokens) <= min(self._unbroken_tokens, chunk):
                logits = self._pass(feed(0), None).finish()
            else:
                logits = self._read_in_steps(job, list(map(feed, range(0, len(tokens), chunk))), len(tokens))
        job.tokens_left = max(0, left - len(tokens))
        return logits

    def _read_in_steps(self, job: Job, chunks: list[_native.Feed], tokens: int) -> NDArray[float32]:
        steps = len(self._reached) + (len(chunks) - 1) * self._stage_steps
        passes: list[_native.Pass] = []
        finished, left = 0, job.tokens_left
        for step in count():
            # The oldest goes first, so that it has left a stage's memory before the next one asks for it.
            for index in range(finished, min(len(chunks), step // self._stage_steps + 1)):
                if index == len(passes):
                    passes.append(self._pass(chunks[index], passes[-1] if passes else None))
                if (block := self._reached[step - index * self._stage_steps]) < self._reached[-1]:
                    passes[index].start_until(block)
                else:
                    logits, finished = passes[index].finish(), finished + 1
            if len(passes) < len(chunks) and job.cancellation.is_set():
                del chunks[len(passes) :]
            if finished == len(chunks):
                break
            self._decoder.synchronize()
            job.tokens_left = max(0, left - tokens * (step + 1) // steps)
            job.pause()
            self._decoder.unpark()
        return logits

    def _pass(self, feed: _native.Feed, leader: _native.Pass | None) -> _native.Pass:
        return _native.Pass(self._decoder, [feed], _native.Phase.PREFILL, leader)
