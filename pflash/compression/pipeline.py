"""From a chat to the prompt that the target reads: render, find the earlier view, apply a policy, remember."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pflash.compression.assets.head import HeadSpec
from pflash.compression.scoring.inquiry import Task
from pflash.compression.selection.scores import Mass, Scores
from pflash.compression.tracing.selection_trace import SelectionTrace
from pflash.compression.views import chat_view, unified
from pflash.compression.views.flow_kv import FlowKv
from pflash.compression.views.moved_material import with_material_put_back
from pflash.compression.views.room import Room, threshold
from pflash.compression.views.scene import Models, Outcome, Scene, Served
from pflash.compression.views.store import ViewStore, history_keys
from pflash.compression.views.view import View
from pflash.config.settings import Settings
from pflash.errors import CompressionError, ContextOverflowError
from pflash.models.tokenizer import Bounds, Tokenizer, Tokens, shared_length
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Prompt
from pflash.prompt.quoting import quoted
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation

log = logging.getLogger(__name__)


class Scoring(Protocol):
    """A drafter, or a recording of one."""

    tokenizer: Tokenizer
    spec: HeadSpec

    def score(self, task: Task, cancellation: Cancellation) -> Scores: ...
    def forget(self) -> None: ...


@dataclass(frozen=True)
class Prepared:
    chat: Chat  # that the view refers to
    raw_tokens: int
    raw: Tokens | None = field(default=None, kw_only=True)  # if the served prompt is another
    served: Served
    report: dict[str, Any] = field(default_factory=dict)  # empty if the prompt bypassed compression
    scored: tuple[Prompt, Mass] | None = None  # in the drafter's tokens, if it read them
    details: dict[str, Any] = field(default_factory=dict)  # of how the drafter found the question


class Pipeline:
    def __init__(
        self,
        renderer: Renderer,
        scorer: Scoring | None,
        store: ViewStore | None = None,
        restorable: Callable[[Tokens], int] = lambda _: 0,
        trace: SelectionTrace | None = None,
    ) -> None:
        """`renderer` is the target's. Without a scorer, every prompt is served raw. Threads may share a pipeline."""
        self._renderer, self._scorer, self._restorable = renderer, scorer, restorable
        self._store, self._flow_kv, self._trace = store or ViewStore(), FlowKv(), trace
        self._same_tokens = scorer is not None and scorer.tokenizer.vocabulary == renderer.tokenizer.vocabulary

    def prepare(
        self, chat: Chat, settings: Settings, room: Room, cancellation: Cancellation, quotes: bool = True
    ) -> Prepared:
        """With `quotes`, text that looks like our markers is tagged, and the caller takes the tags out of the reply."""
        scorer = self._scorer if settings.enabled else None
        with self._bounded(settings, room, cancellation) as bounds:
            raw = self._renderer.prompt(chat, bounds)
            if quotes and (tagged := quoted(chat, has_views=self._scorer is not None)) is not chat:
                chat, raw = tagged, self._renderer.prompt(tagged, bounds)
        prepared = Prepared(chat, len(raw), Served(View(), chat, raw))
        if scorer and len(raw) <= settings.max_raw_tokens:
            prepared = self._compress(scorer, prepared, scorer.spec.tuned(settings), room, cancellation)
        if not room.fits(len(prepared.served.prompt)):
            raise room.overflow(len(raw), _raw_limit(settings) if scorer else "")
        return prepared if prepared.served.prompt is raw else replace(prepared, raw=raw.tokens)

    def prepare_verbatim(self, chat: Chat, settings: Settings, room: Room, cancellation: Cancellation) -> Prepared:
        """The one message is compressed as a user's message would be, and served without the template."""
        text = chat.messages[0].text
        with self._bounded(settings, room, cancellation) as bounds:
            raw = self._renderer.verbatim(text, bounds)
        prepared = Prepared(chat, len(raw), Served(View(), chat, raw))
        if settings.enabled and (len(raw) >= threshold(settings, room.context) or not room.fits(len(raw))):
            markers = sorted(marker for marker in self._renderer.tokenizer.controls if marker in text)
            chat = replace(chat, required=(*chat.required, *markers))
            prepared = self.prepare(chat, settings, room, cancellation, quotes=False)
            served = replace(prepared.served, prompt=self._renderer.verbatim(prepared.served.chat.messages[0].text))
            prepared = replace(prepared, raw_tokens=len(raw), served=served)
        if not room.fits(len(prepared.served.prompt)):
            raise room.overflow(len(raw))
        return prepared

    def forget(self) -> None:
        """Empties every cache in memory."""
        for part in (self._store, self._flow_kv, self._renderer.tokenizer):
            part.forget()
        if self._scorer:
            self._scorer.forget()
            self._scorer.tokenizer.forget()

    @contextmanager
    def _bounded(self, settings: Settings, room: Room, cancellation: Cancellation) -> Iterator[Bounds]:
        """Encoding gives up on a text that is far too long to be served."""
        compresses = settings.enabled and self._scorer is not None
        try:
            yield Bounds(max(room.context, settings.max_raw_tokens if compresses else 0), cancellation)
        except ContextOverflowError as error:
            detail = "That count is an estimate. " + (_raw_limit(settings) if compresses else "")
            raise room.overflow(error.prompt_tokens, detail) from None

    def _compress(
        self, scorer: Scoring, given: Prepared, settings: Settings, room: Room, cancellation: Cancellation
    ) -> Prepared:
        started, meter = time.perf_counter(), _Meter(scorer, self._restorable, cancellation)
        chat, raw, keys = given.chat, given.served.prompt, history_keys(given.chat, settings)
        if (moved := with_material_put_back(chat, self._store.pastes(keys))) is not chat:
            chat, raw, keys = moved, self._renderer.prompt(moved), history_keys(moved, settings)

        def for_drafter(prompt: Prompt) -> Prompt:
            bounds = Bounds(cancellation=cancellation)
            return prompt if self._same_tokens else Prompt.encode(prompt.rendering, scorer.tokenizer, bounds)

        models = Models(self._renderer, for_drafter, meter.score, meter.restorable, cancellation)
        scene = Scene(chat, raw, settings, room, models)
        if len(raw) < scene.threshold and room.fits(len(raw)):
            return given
        parent = self._store.nearest(keys)
        outcome = self._apply_policy(scene, parent, keys)
        served = outcome.served
        if outcome.remember:
            served = replace(served, view=self._store.add(chat, keys, served.view, parent))

        report: dict[str, Any] = outcome.report | meter.report | {"compressed_tokens": len(served.prompt)}
        for key in report.keys() & {"unified", "view"}:
            report[key] = report[key] | _continuity(scene, served, parent)
        finished = time.perf_counter()
        report |= {
            "compress_ms": 1000 * (finished - started),
            "select_ms": 1000 * (finished - (meter.read_at or finished)),
        }
        if self._trace and settings.mode and meter.scores:
            self._trace.write(scene, meter.scores, parent, meter.lookups, served)
        prepared = Prepared(chat, given.raw_tokens, served, report)
        if scores := meter.scores:
            return replace(prepared, scored=(scene.prompt, scores.mass), details=scores.details)
        return prepared

    def _apply_policy(self, scene: Scene, parent: View | None, keys: list[str]) -> Outcome:
        try:
            if scene.settings.mode is None:
                return self._flow_kv.serve(scene)
            return unified.serve(scene, parent) if scene.settings.uses_unified_view else chat_view.serve(scene, parent)
        except CompressionError as error:
            if scene.settings.fail_closed or not scene.room.fits(len(scene.raw)):
                raise
            log.warning("%s; serving the raw prompt", error)
            self._store.forget(keys)
            return Outcome(scene.serve(View()), False, {"pflash_fallback": {"reason": error.reason}})


class _Meter:
    """Stands between one request and the models, and notes what they answered."""

    def __init__(self, scorer: Scoring, restorable: Callable[[Tokens], int], cancellation: Cancellation) -> None:
        self._scorer, self._restorable, self._cancellation = scorer, restorable, cancellation
        self.report = {"scorer_forward_ms": 0.0, "drafter_input_tokens": 0, "scorer_resume": 0, "scorer_new_tokens": 0}
        self.scores: Scores | None = None
        self.read_at: float | None = None  # when the drafter's last pass ended
        self.lookups: dict[int, int] = {}

    def score(self, task: Task) -> Scores:
        started = time.perf_counter()
        self.scores = scores = self._scorer.score(task, self._cancellation)
        forward_ms = scores.forward_ms or 1000 * (time.perf_counter() - started)
        self.read_at = started + forward_ms / 1000
        self.report["scorer_forward_ms"] += forward_ms
        self.report["drafter_input_tokens"] += len(task.prompt)
        self.report["scorer_resume"] += scores.reused_tokens
        self.report["scorer_new_tokens"] += len(task.prompt) - scores.reused_tokens
        return scores

    def restorable(self, tokens: Tokens) -> int:
        return self.lookups.setdefault(len(tokens), self._restorable(tokens))


def _continuity(scene: Scene, served: Served, parent: View | None) -> dict[str, Any]:
    """How the served prompt relates to the turn before."""
    reused = 0
    if parent:
        earlier = replace(scene.chat, messages=scene.chat.messages[: parent.length])
        before = scene.models.renderer.prompt(parent.apply(earlier))
        reused = min(shared_length(before.tokens, served.prompt.tokens), before.boundaries()[-1])
    counts = {"reused_tokens": reused, "new_tokens": len(served.prompt) - reused}
    return {"turn": len(served.view.turn_ends), "lineage": served.view.lineage or None} | counts


def _raw_limit(settings: Settings) -> str:
    return f"Prompts over {settings.max_raw_tokens} tokens (--max-raw-tokens) are not compressed. "
