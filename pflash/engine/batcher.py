"""Decodes all running replies in one pass over the weights per step.

One thread runs the passes and picks every token, since waking a thread per reply would leave the device idle.
"""

import threading
import time

from pflash import _native
from pflash.engine.stream import Stream
from pflash.runtime.fair_lock import FairLock


class Batcher:
    def __init__(self, decoder: _native.Decoder, lock: FairLock) -> None:
        self._decoder, self._lock, self._guard = decoder, lock, threading.Lock()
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
        while streams := self._going_on():
            try:
                self._step(streams)
            except Exception as error:
                for stream in streams:
                    stream.end(error)

    def _going_on(self) -> list[Stream]:
        for stream in self._running:
            if stream.has_ended or self._lock.is_held:
                stream.publish()
        with self._guard:
            self._running = [stream for stream in self._running if not stream.has_ended] + self._arrived
            self._arrived = []
            return self._running

    def _step(self, streams: list[Stream]) -> None:
        with self._lock:
            began = time.perf_counter()
            self._decoder.unpark()
            fed = {stream: tokens for stream in streams if (tokens := stream.next_tokens(len(streams)))}
            if not fed:
                return
            running = _native.Pass(
                self._decoder, [stream.feed(tokens) for stream, tokens in fed.items()], _native.Phase.DECODE
            )
            for stream in fed:
                stream.publish()  # their readers get to work while the device does
            logits, seconds = running.finish(), time.perf_counter() - began
        for stream, tokens in fed.items():
            stream.take(logits[: len(tokens)], seconds if len(streams) == 1 else None)
            logits = logits[len(tokens) :]
