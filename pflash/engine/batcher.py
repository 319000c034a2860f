"""Decodes all running replies in one pass over the weights per step.

One thread runs the passes and picks every token, since waking a thread per reply would leave the device idle.
"""

import threading
import time
from itertools import accumulate

from pflash import _native
from pflash.engine.limits import CHEAP_ROWS
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.engine.stream import Logits, Stream


class Batcher:
    def __init__(self, decoder: _native.Decoder, scheduler: Scheduler, parallel: int) -> None:
        self._decoder, self._scheduler, self._guard = decoder, scheduler, threading.Lock()
        self._parallel = parallel
        self._arrived: list[Stream] = []
        self._running: list[Stream] = []  # the thread serves for as long as either list has a stream

    @property
    def has_replies_going(self) -> bool:
        with self._guard:
            return not all(stream.has_ended for stream in self._running + self._arrived)

    def add(self, stream: Stream) -> None:
        with self._guard:
            if not (self._running or self._arrived):
                threading.Thread(target=self._serve, name="decode", daemon=True).start()
            self._arrived.append(stream)

    def _serve(self) -> None:
        with self._scheduler.job(Priority.DECODE) as job:
            streams = self._going_on()
            while streams:
                streams = self._step(job, streams)

    def _going_on(self) -> list[Stream]:
        for stream in self._running:
            if stream.has_ended or self._scheduler.is_busy:
                stream.publish()
        with self._guard:
            self._running = [stream for stream in self._running if not stream.has_ended] + self._arrived
            self._arrived = []
            return self._running

    def _step(self, job: Job, streams: list[Stream]) -> list[Stream]:
        """Returns the streams of the next step."""
        began = time.perf_counter()
        try:
            rows = self._run_pass(streams)
        except Exception as error:
            rows = {}
            for stream in streams:
                stream.end(error)
        seconds = time.perf_counter() - began
        with job.aside():
            for stream in list(rows):
                stream.take(rows.pop(stream), seconds if len(streams) == 1 else None)
            return self._going_on()

    def _run_pass(self, streams: list[Stream]) -> dict[Stream, Logits]:
        self._decoder.unpark()
        rows = CHEAP_ROWS // len(streams) if len(streams) <= self._parallel else 1  # no more have room to undo guesses
        fed = {stream: tokens for stream in streams if (tokens := stream.next_tokens(rows))}
        if not fed:
            return {}
        running = _native.Pass(
            self._decoder, [stream.feed(tokens) for stream, tokens in fed.items()], _native.Phase.DECODE
        )
        for stream in fed:
            stream.publish()  # their readers get to work while the device does
        logits, ends = running.finish(), accumulate(map(len, fed.values()))
        return {
            stream: logits[end - len(tokens) : end] for (stream, tokens), end in zip(fed.items(), ends, strict=True)
        }
