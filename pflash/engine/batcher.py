"""Decodes all running replies, and reads the endings of prompts, in one pass over the weights per step.

One thread runs the passes and picks every token, since waking a thread per reply would leave the device idle.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from pflash import _native
from pflash.engine.ending import Ending
from pflash.engine.hand_over import without_frames
from pflash.engine.limits import Stepping
from pflash.engine.scheduler import Priority, Scheduler
from pflash.engine.stream import Logits, Stream, guess_together

_Rows = dict[Stream, int]  # the row of logits that each draws from next
_LEAST_STEP_SECONDS = 0.001


class Batcher:
    def __init__(self, decoder: _native.Decoder, scheduler: Scheduler, stepping: Stepping) -> None:
        self._decoder, self._scheduler, self._stepping, self._guard = decoder, scheduler, stepping, threading.Lock()
        self._arrived: list[Stream] = []
        self._running: list[Stream] = []
        self._endings: list[Ending] = []  # the oldest first
        self._thread, self._is_serving = ThreadPoolExecutor(1, "decode"), False  # kept, as starting one delays a token
        self._step_seconds = 0.0

    def add(self, work: Stream | Ending) -> None:
        with self._guard:
            if isinstance(work, Stream):
                self._arrived.append(work)
            else:
                self._endings.append(work)
            if not self._is_serving:
                self._thread.submit(self._serve).add_done_callback(Future.result)  # which logs an error
                self._is_serving = True

    def _serve(self) -> None:
        with self._scheduler.job(Priority.DECODE) as job:
            while True:
                self._step()
                self._scheduler.release(job)
                for stream in self._running:
                    if stream.has_ended or self._scheduler.is_busy:
                        stream.publish()
                with self._guard:
                    self._running = [stream for stream in self._running if not stream.has_ended]
                    self._is_serving = bool(self._running or self._arrived or self._endings)
                    if not self._is_serving:
                        return
                self._scheduler.acquire(job)

    def _step(self) -> None:
        spare, endings = self._stepping.extra_rows, []
        with self._guard:
            self._running, self._arrived = self._running + self._arrived, []
            while self._endings and len(self._endings[0].tokens) - 1 <= spare:
                endings.append(self._endings.pop(0))
                spare -= len(endings[-1].tokens) - 1
        outcomes: Sequence[Logits | Exception]
        try:
            outcomes = self._run_pass([stream for stream in self._running if stream.is_wanted()], endings, spare)
        except Exception as error:
            outcomes = [without_frames(error)] * len(endings)
            for stream in self._running:
                stream.end(error)
        for index, ending in enumerate(endings):
            ending.publish(outcomes[index])

    def _run_pass(self, streams: list[Stream], endings: list[Ending], spare_rows: int) -> list[Logits]:
        """Returns the logits of the endings."""
        began = time.perf_counter()
        self._decoder.unpark()
        guess_together(streams, min(spare_rows, self._stepping.guessing_rows))
        streams = [stream for stream in streams if not stream.has_ended]
        if not (streams or endings):
            return []
        feeds = [stream.feed() for stream in streams] + [ending.feed() for ending in endings]
        running = _native.Pass(self._decoder, feeds, _native.Phase.DECODE)
        logits = self._launch(running, streams)
        starts = list(accumulate((1 + len(stream.guesses) for stream in streams), initial=0))
        orders = _orders(logits, rows := dict(zip(streams, starts, strict=False)))
        foreseen = _foresee(logits, {s: rows[s] for s in orders}) if self._stepping.runs_ahead else {}
        may_run_ahead = self._stepping.runs_ahead and not endings and starts[-1] == len(streams)
        while may_run_ahead and len(orders) == len(streams) and self._is_steady(streams, began):
            drawing = logits.draw(list(rows.values()), list(orders.values()))
            del logits  # the next pass takes its memory
            logits, began = self._run_ahead(streams, drawing, began), time.perf_counter()
            orders = _orders(logits, rows)
        _publish(streams)
        while orders:
            drawn = _draw(logits, {rows[s]: orders[s] for s in orders if not (s.is_plain and rows[s] in foreseen)})
            tokens = {s: drawn[rows[s]] if rows[s] in drawn else foreseen[rows[s]] for s in orders}
            rows = {s: rows[s] + 1 for s, token in tokens.items() if s.take(token)}
            orders = _orders(logits, rows)
        if kept := {index: 1 + stream.accepted for index, stream in enumerate(streams) if stream.guesses}:
            running.keep(kept)
        if len(feeds) == len(streams) == 1:
            streams[0].note_cost(time.perf_counter() - began)
        last_logits = [logits.row(starts[-1] + index) for index in range(len(endings))]
        _pass_marks(running, {index: ending for index, ending in enumerate(endings, len(streams)) if ending.mark})
        for ending, row in zip(endings, last_logits, strict=True):
            ending.reached(row)
        return last_logits

    def _is_steady(self, streams: list[Stream], began: float) -> bool:
        """Whether the same plain step will follow. That is decided late, for other work then has to wait."""
        if not all(stream.is_steady(len(streams)) for stream in streams):
            return False
        time.sleep(max(0, began + self._step_seconds / 2 - time.perf_counter()))
        return not (self._arrived or self._endings or self._scheduler.is_awaited)

    def _run_ahead(self, streams: list[Stream], drawing: _native.Drawing, began: float) -> _native.DeviceLogits:
        """Queues the next step behind the draw, so that the device never waits. A reply that ends wastes its row."""
        following = _native.Pass(self._decoder, [stream.feed_ahead() for stream in streams], _native.Phase.DECODE)
        following.take_tokens(drawing)
        logits, tokens = self._launch(following, streams), drawing.tokens()
        seconds = time.perf_counter() - began
        self._step_seconds = min(seconds, 2 * self._step_seconds + _LEAST_STEP_SECONDS)  # one slow step is no guide
        for stream, token in zip(streams, tokens, strict=True):
            if len(streams) == 1:
                stream.note_cost(seconds)
            stream.take(token)
        return logits

    def _launch(self, step: _native.Pass, streams: list[Stream]) -> _native.DeviceLogits:
        """The replies' readers get to work while the device does. A GPU gets its work first, or it would idle while
        they all take their turns with Python's lock."""
        if not self._stepping.runs_ahead:
            _publish(streams)
        logits = step.finish_on_device()
        _publish(streams)
        return logits


def _publish(streams: list[Stream]) -> None:
    for stream in streams:
        stream.publish()


def _orders(logits: _native.DeviceLogits, rows: _Rows) -> dict[Stream, _native.DrawOrder]:
    return {stream: order for stream, row in rows.items() if (order := stream.order(logits, row))}


def _draw(logits: _native.DeviceLogits, orders: dict[int, _native.DrawOrder]) -> dict[int, int]:
    """Orders and tokens go by row."""
    tokens = logits.draw(list(orders), list(orders.values())).tokens() if orders else []
    return dict(zip(orders, tokens, strict=True))


def _foresee(logits: _native.DeviceLogits, rows: _Rows) -> dict[int, int]:
    """Draws from the guesses' rows all at once, so that no right guess waits for the device. A row that turns out to
    need a mask is drawn again."""
    guessing = [stream for stream in rows if stream.guesses and stream.is_plain]
    return _draw(logits, {row: order for s in guessing for row, order in enumerate(s.plain_orders(), rows[s])})


def _pass_marks(finished: _native.Pass, marked: dict[int, Ending]) -> None:
    """Gives each sequence its tokens, with a stop at the mark. The endings go by their feeds' indices."""
    if marked:
        finished.keep({index: ending.mark for index, ending in marked.items()})
        for ending in marked.values():
            ending.reached(None)
        finished.keep({index: len(ending.tokens) for index, ending in marked.items()})
