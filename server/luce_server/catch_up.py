"""After a reply, has the target read what the conversation's next turn will begin with."""

import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import FIFOCache

from luce_server.next_turn import Transcript, next_beginning
from pflash.compression.pipeline import Prepared
from pflash.engine.prefix_cache import LIVE_SECONDS
from pflash.engine.read_ahead import ReadAhead, Reading
from pflash.errors import PflashError
from pflash.models.tokenizer import Bounds
from pflash.prompt.chat import Chat
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Shelf

log = logging.getLogger(__name__)

OUTCOMES = ("done", "superseded", "crowded_out", "no_room", "failed")
_MOST_CONVERSATIONS = 16
_REMEMBERED_ENDS = 1024
_RETRY_SECONDS = 5  # for one that has no room
_UNFINISHED = "unfinished"  # the file's name


@dataclass(eq=False)
class _Errand:
    """For one conversation."""

    request_id: str
    chat: Chat | None  # of its latest request, unless that was before a restart
    plan: Callable[[Cancellation], list[Reading]]
    tokens: int  # these two are estimates until its last reading has begun
    left: int
    readings: list[Reading] | None = None  # those still to do
    since: float = field(default_factory=time.monotonic)
    not_before: float = 0
    reads_whole: bool = True  # if not, only the reply

    def is_continued_by(self, chat: Chat) -> bool:
        if not self.chat or len(self.chat.messages) > len(chat.messages):
            return False
        pairs = zip(reversed(self.chat.messages), reversed(chat.messages[: len(self.chat.messages)]), strict=True)
        shared = ((image, chat.images[mark]) for mark, image in self.chat.images.items() if mark in chat.images)
        has_same_images = all(np.array_equal(old.tokens, new.tokens) for old, new in shared)
        return has_same_images and all(old.role == new.role and old.text == new.text for old, new in pairs)


class CatchUp:
    """One thread does the work, a pass at a time, each for the most recent conversation that has room."""

    def __init__(
        self, ahead: ReadAhead, renderer: Renderer, context: int, has_views: bool, shelf: Shelf | None
    ) -> None:
        self._ahead, self._renderer, self._context = ahead, renderer, context
        self._has_views, self._shelf = has_views, shelf
        self._errands: list[_Errand] = []  # the most recent first; replaced, never changed
        self._changed, self._stopping, self._interrupted = threading.Condition(), Cancellation(), Cancellation()
        self._thread = threading.Thread(target=self._work, name="catch-up", daemon=True)
        self.tokens_read, self.outcomes = 0, Counter(dict.fromkeys(OUTCOMES, 0))
        self._ends = FIFOCache[str, str](_REMEMBERED_ENDS)  # by request

    def start(self) -> None:
        self._errands = self._left_by_last_run()
        self._thread.start()

    def follow(self, request_id: str, prepared: Prepared, transcript: Transcript, goes_whole: bool) -> None:
        """First the reply after the prompt as it was served, which is quick, and then the whole conversation."""
        chat, view = prepared.chat, prepared.served.view
        has_whole_to_read = goes_whole and not view.is_raw

        def plan(cancellation: Cancellation) -> list[Reading]:
            reply, bounds = transcript.message_after(chat, self._has_views), Bounds(cancellation=cancellation)
            chats = [view.apply(chat), *[chat] * has_whole_to_read]
            readings = (next_beginning(self._renderer, it, reply, bounds) for it in chats)
            return [it for it in readings if it and len(it.tokens) < self._context]

        tokens = prepared.raw_tokens if has_whole_to_read else len(prepared.served.prompt)
        with self._changed:
            for errand in [errand for errand in self._errands if errand.is_continued_by(chat)]:
                self._end(errand, "superseded")  # its pass goes on, for the next errand starts from that
            for errand in self._errands[_MOST_CONVERSATIONS - 1 :]:
                self._end(errand, "crowded_out")
            for errand in self._errands:
                errand.not_before = 0
            new = _Errand(request_id, chat, plan, tokens, tokens * has_whole_to_read, reads_whole=has_whole_to_read)
            self._errands = [new, *self._errands]
            self._changed.notify()

    def summary(self) -> dict[str, Any]:
        pending = [
            {"id": it.request_id, "tokens": it.tokens, "left": it.left, "has_room": not it.not_before}
            for it in self._errands
        ]
        return {"pending": pending, "tokens_read": self.tokens_read, "outcomes": self.outcomes}

    def state_after(self, request_id: str) -> dict[str, Any]:
        """Whether the whole of a conversation is read that this request had shortened."""
        with self._changed:
            for it in self._errands:
                if it.request_id == request_id:
                    state = "too_long" if not it.reads_whole else "waiting_for_room" if it.not_before else "reading"
                    return {"state": state, "tokens": it.tokens, "left": it.left}
            return {"state": self._ends.get(request_id, "unknown")}

    def forget(self) -> None:
        with self._changed:
            self._errands = []
            self._interrupted.set()

    def stop(self) -> None:
        """Returns at once, and the work ends at its next block."""
        with self._changed:
            self._stopping.set()
            self._interrupted.set()
            self._changed.notify()

    def close(self) -> None:
        """Leaves what was read, and what is left to read, to the next run."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        if (shelf := self._shelf) and self._errands:
            self._ahead.save_progress()
            shelf.disk.in_background(lambda: shelf.write(self._unfinished(), _UNFINISHED))

    def _work(self) -> None:
        with suppress(CancelledError):
            while True:
                self._await_errand()
                with suppress(CancelledError):
                    self._ahead.await_idleness(self._interrupted)  # by then, others may be more recent
                    self._advance_first()

    def _first(self) -> _Errand | None:
        return next((it for it in self._errands if it.not_before <= time.monotonic()), None)

    def _await_errand(self) -> None:
        with self._changed:
            while not (self._stopping.is_set() or self._first()):
                self._changed.wait(_RETRY_SECONDS if self._errands else None)
            self._stopping.check()
            self._interrupted.clear()

    def _advance_first(self) -> None:
        if errand := self._first():
            try:
                outcome = self._advance(errand)
            except CancelledError:
                raise
            except Exception as error:  # the next turn does not depend on it
                log.warning("could not catch up after %s: %s", errand.request_id, error)
                outcome = "failed"
            if outcome:
                self._end(errand, outcome)

    def _advance(self, errand: _Errand) -> str | None:
        """Returns the outcome, if the errand has ended."""
        if errand.readings is None:
            errand.readings = errand.plan(self._interrupted)
        if not errand.readings:
            return "done"
        reading, began = errand.readings[0], time.monotonic()
        if (step := self._ahead.step(reading, errand.since, self._interrupted)) is None:
            errand.not_before = began + _RETRY_SECONDS
            # By then, whatever was in its way has either become outdated or been used again.
            return "no_room" if began > errand.since + LIVE_SECONDS else None
        errand.not_before = 0
        self.tokens_read += step.read
        if len(errand.readings) == 1:
            errand.tokens, errand.left = len(reading.tokens), step.left
        if not step.left:
            del errand.readings[0]
        return None if errand.readings else "done"

    def _end(self, errand: _Errand, outcome: str) -> None:
        with self._changed:
            if errand in self._errands:
                self.outcomes[outcome] += 1
                self._ends[errand.request_id] = outcome if errand.reads_whole else "too_long"
                self._errands = [other for other in self._errands if other is not errand]

    def _unfinished(self) -> bytes:
        listed = []
        for errand in self._errands:
            with suppress(PflashError):
                for it in (errand.plan(Cancellation()) if errand.readings is None else errand.readings)[-1:]:
                    listed.append({"id": errand.request_id, "tokens": it.tokens.tolist(), "stops": it.stops})
        return json.dumps(listed).encode()

    def _left_by_last_run(self) -> list[_Errand]:
        if not (self._shelf and self._shelf.has(_UNFINISHED) and (data := self._shelf.read(_UNFINISHED))):
            return []
        self._shelf.remove(_UNFINISHED)
        errands = []
        for it in reversed(json.loads(bytes(data))):
            if (count := len(it["tokens"])) < self._context:
                readings = [Reading(np.array(it["tokens"], np.int32), it["stops"])]
                errands.append(_Errand(it["id"], None, lambda _: [], count, count, readings))
        return errands[::-1]
