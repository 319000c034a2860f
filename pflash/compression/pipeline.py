"""From a chat to the prompt that the target reads: render, find the earlier view, apply a policy, remember."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from pflash.compression.judging.judge import judge
from pflash.compression.meter import Judge, Meter, Scoring
from pflash.compression.second_encoding import SecondEncoding
from pflash.compression.selection.scores import Mass
from pflash.compression.strategies import strategies
from pflash.compression.tracing.selection_trace import SelectionTrace
from pflash.compression.views import unified
from pflash.compression.views.caught_up import view_to_continue
from pflash.compression.views.moved_material import with_material_put_back
from pflash.compression.views.old_images import without_old_images
from pflash.compression.views.reasons import Reasoned, reasoned
from pflash.compression.views.room import Room, threshold
from pflash.compression.views.scene import Outcome, Policy, Scene, Served
from pflash.compression.views.store import ViewStore, history_keys
from pflash.compression.views.view import View
from pflash.config.settings import Settings
from pflash.errors import CompressionError, ContextOverflowError
from pflash.models.tokenizer import Bounds, Tokens
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Prompt
from pflash.prompt.quoting import quoted
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.side_process import SideProcess

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    chat: Chat  # that the view refers to
    raw_tokens: int
    raw: Tokens | None = field(default=None, kw_only=True)  # if the served prompt is another
    served: Served
    report: dict[str, Any] = field(default_factory=dict)  # empty if the prompt bypassed compression
    scored: tuple[Prompt, Mass] | None = None  # in the drafter's tokens, if it read them
    details: dict[str, Any] = field(default_factory=dict)  # of how the drafter found the question
    abandoned: Tokens | None = None  # what the earlier view had served, if this turn leaves it for the whole history
    omitted_images: int = 0  # the oldest, which `chat` has markers for

    @property
    def reasons(self) -> dict[int, list[Reasoned]]:
        """By message, why each stretch was kept, dropped or recalled."""
        return dict(enumerate(reasoned(self.chat, self.served.view)))


class Pipeline:
    def __init__(
        self,
        renderer: Renderer,
        scorer: Scoring | None,
        store: ViewStore | None = None,
        restorable: Callable[[Tokens], int] = lambda _: 0,
        trace: SelectionTrace | None = None,
        catches_up: bool = False,
        sides: Sequence[SideProcess] = (),
        judge: Judge = judge,
    ) -> None:
        """`renderer` is the target's. Without a scorer, every prompt is served raw. Threads may share a pipeline."""
        self._renderer, self._scorer, self._restorable = renderer, scorer, restorable
        self._store, self._trace, self._catches_up = store or ViewStore(), trace, catches_up
        self._sides, self._judge = sides, judge
        self._other_policies: dict[Callable[[], Policy], Policy] = {}
        self._same_tokens = scorer is not None and scorer.tokenizer.vocabulary == renderer.tokenizer.vocabulary

    def prepare(
        self, chat: Chat, settings: Settings, room: Room, cancellation: Cancellation, quotes: bool = True
    ) -> Prepared:
        """With `quotes`, text that looks like our markers is tagged, and the caller takes the tags out of the reply."""
        scorer = self._scorer if settings.enabled else None
        second = SecondEncoding(scorer.tokenizer, cancellation) if scorer and not self._same_tokens else None
        with closing(second) if second else nullcontext():
            with self._bounded(settings, room, cancellation) as bounds:
                rendering = self._renderer.render_within(chat, bounds)
                if quotes and (tagged := quoted(chat, has_views=self._scorer is not None)) is not chat:
                    chat, rendering = tagged, self._renderer.render_within(tagged, bounds)
                if second:
                    second.begin(rendering)
                raw = Prompt.encode(rendering, self._renderer.tokenizer, bounds)
                sent_tokens, images = len(raw), len(chat.images)
                tokenizer, shortens = self._renderer.tokenizer, settings if scorer else None
                if images and (fewer := without_old_images(chat, raw, tokenizer, room, shortens)) is not chat:
                    chat, raw = fewer, self._renderer.prompt(fewer, bounds)
            prepared = Prepared(chat, sent_tokens, Served(View(), chat, raw))
            if scorer and len(raw) <= settings.max_raw_tokens:
                meter = Meter(self._renderer, scorer, self._judge, second, self._restorable, cancellation, self._sides)
                prepared = self._compress(meter, prepared, scorer.spec.tuned(settings), room)
        if not room.fits(len(prepared.served.prompt)):
            raise room.overflow(len(raw), _raw_limit(settings) if scorer else "")
        prepared = replace(prepared, omitted_images=images - len(chat.images))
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

    def close(self) -> None:
        for side in self._sides:
            side.close()

    def forget(self) -> None:
        """Empties every cache in memory."""
        self._store.forget()
        self._other_policies.clear()
        self._renderer.tokenizer.forget()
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

    def _compress(self, meter: Meter, given: Prepared, settings: Settings, room: Room) -> Prepared:
        chat, raw, keys = given.chat, given.served.prompt, history_keys(given.chat, settings)
        if (moved := with_material_put_back(chat, self._store.pastes(keys))) is not chat:
            chat, raw, keys = moved, self._renderer.prompt(moved), history_keys(moved, settings)
        scene = Scene(chat, raw, settings, room, meter)
        if len(raw) < scene.threshold and room.fits(len(raw)):
            return given

        parent, abandoned = self._store.nearest(keys, chat), None
        if parent and self._catches_up:
            parent, abandoned = view_to_continue(scene, parent, self._restorable)
        outcome = self._serve(scene, parent, keys)
        if outcome.remember and not settings.stands_alone:
            stored = self._store.add(chat, keys, outcome.served.view, parent)
            outcome = replace(outcome, served=replace(outcome.served, view=stored))

        report = meter.report(scene, outcome, parent)
        prepared = Prepared(chat, given.raw_tokens, outcome.served, report, abandoned=abandoned)
        if self._trace and settings.mode and (meter.scores or meter.judgement):
            self._trace.write(scene, meter.scores, meter.judgement, parent, meter.lookups, outcome.served)
        if scores := meter.scores:
            return replace(prepared, scored=(scene.prompt, scores.mass), details=scores.details)
        return prepared

    def _serve(self, scene: Scene, parent: View | None, keys: list[str]) -> Outcome:
        policy: Policy = unified.serve
        if make_other := strategies(scene.settings).view_policy:
            policy = self._other_policies.setdefault(make_other, make_other())
        try:
            return policy(scene, parent)
        except CompressionError as error:
            if scene.settings.fail_closed or not scene.room.fits(len(scene.raw)):
                raise
            log.warning("%s; serving the raw prompt", error)
            self._store.forget(keys)
            return Outcome(scene.serve(View()), False, {"pflash_fallback": {"reason": error.reason}})


def _raw_limit(settings: Settings) -> str:
    return f"Prompts over {settings.max_raw_tokens} tokens (--max-raw-tokens) are not compressed. "
