"""One request as the view policies see it. What is costly, above all the drafter's pass, happens on first use."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pflash.compression.judging.judgement import Judgement
from pflash.compression.material import Part
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.query import Query, query_for
from pflash.compression.selection.budget import keep_ratio
from pflash.compression.selection.scores import Mass, Scores
from pflash.compression.selection.segments import Segmenter
from pflash.compression.selection.strict import Decision
from pflash.compression.views.layout import Layout, Positions
from pflash.compression.views.lazy import lazy
from pflash.compression.views.priorities import Stretch
from pflash.compression.views.room import Room, threshold
from pflash.compression.views.tool_history import ToolHistory
from pflash.compression.views.view import Region, View
from pflash.config.settings import Settings
from pflash.models.tokenizer import Bounds, Tokens
from pflash.prompt.chat import Chat
from pflash.prompt.pins import Mask, droppable_messages, droppable_spans, pinned_tokens, with_pins
from pflash.prompt.prompt import MessageSpan, Prompt, Span
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.side_process import SideProcess


class Models(Protocol):
    """All that a view needs of the target and the drafter."""

    renderer: Renderer
    cancellation: Cancellation
    sides: Sequence[SideProcess]  # see `apart`

    def for_drafter(self, prompt: Prompt) -> Prompt: ...
    def judge(self, chat: Chat) -> Judgement: ...
    def score(self, task: Task) -> Scores: ...
    def restorable(self, tokens: Tokens) -> int:
        """How long a prefix the target's caches hold."""


@dataclass(frozen=True)
class Served:
    view: View
    chat: Chat
    prompt: Prompt


@dataclass(frozen=True)
class Outcome:
    served: Served
    remember: bool  # whether later turns continue from this view
    report: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Segments:
    cuts: Positions  # bytes of the prompt
    pins_before: Positions  # per drafter token


Policy = Callable[["Scene", View | None], Outcome]  # given the view of the nearest earlier turn


class Scene:
    def __init__(self, chat: Chat, raw: Prompt, settings: Settings, room: Room, models: Models) -> None:
        self.chat, self.raw, self.settings, self.room, self.models = chat, raw, settings, room, models
        self.threshold = max(1, threshold(settings, room.context))
        self.spans = raw.spans
        self.tools = ToolHistory(chat)
        self.last = len(chat.messages) - 1
        self.latest_selection: Decision | None = None  # over the whole prompt; for the trace
        self.parts: dict[int, list[Part]] = {}  # by message; see `needs`
        self.pointers: dict[tuple[tuple[int, ...], str], list[tuple[int, Stretch]]] = {}  # by messages and request
        self.read_ahead: set[tuple[int, ...]] = set()  # the messages of each reading that was begun
        self._layouts: dict[int, Layout] = {}
        self._segments: dict[bool, Segments] = {}
        self._counts: dict[str, int] = {}
        self._latest_served: Served | None = None

    def with_settings(self, **changes: Any) -> "Scene":
        return Scene(self.chat, self.raw, replace(self.settings, **changes), self.room, self.models)

    def serve(self, view: View) -> Served:
        """The prompt's spans go by the messages' places in the request, whichever are removed."""
        if view.is_raw:
            return Served(view, self.chat, self.raw)
        if self._latest_served and self._latest_served.view.changes == view.changes:
            return replace(self._latest_served, view=view)
        chat = view.apply(self.chat)
        prompt = self.models.renderer.prompt(chat, Bounds(cancellation=self.models.cancellation))
        if view.removed:
            places = view.served_messages(self.chat)
            spans = tuple(replace(span, message=places[span.message]) for span in prompt.rendering.spans)
            prompt = replace(prompt, rendering=replace(prompt.rendering, spans=spans))
        self._latest_served = Served(view, chat, prompt)
        return self._latest_served

    def fits(self, served: Served) -> bool:
        return self.room.fits(len(served.prompt))

    def has_room(self, served: Served) -> bool:
        return len(served.prompt) <= self.room.comfortable_prompt_tokens

    def count(self, text: str) -> int:
        if text not in self._counts:
            self._counts[text] = len(self.models.renderer.tokenizer.encode(text)[0])
        return self._counts[text]

    def layout(self, message: int) -> Layout:
        self.models.cancellation.check()
        if message not in self._layouts:
            self._layouts[message] = Layout.best(self.chat.messages[message].role, self.chat.messages[message].data)
        return self._layouts[message]

    def layout_of(self, region: Region) -> Layout:
        layout = self.layout(region.message)
        return layout if layout.kind == region.layout else Layout(layout.text, region.layout)

    @lazy
    def trailing_run(self) -> range:
        """The user messages, or the tool results, that the chat ends with."""
        roles = [message.role for message in self.chat.messages]
        first = len(roles)
        while first and roles[first - 1] == roles[-1] and roles[-1] in ("user", "tool"):
            first -= 1
        return range(first, len(roles))

    @lazy
    def judgement(self) -> Judgement:
        return self.models.judge(self.chat.as_text())

    @property
    def is_broad(self) -> bool:
        """Whether the request is probably about all of the material."""
        return self.judgement.need == "everything" and self.judgement.confidence >= 0.5

    @property
    def is_sampled(self) -> bool:
        """Whether no part outranks another under a ceiling. "Summarise what was said about X" is broad, yet some do."""
        return self.is_broad and not (self.settings.safeguards and self.scores.is_confident)

    @lazy
    def latest_reply(self) -> int:
        return max((i for i, message in enumerate(self.chat.messages) if message.role == "assistant"), default=-1)

    @lazy
    def user_messages(self) -> list[int]:
        return [index for index, message in enumerate(self.chat.messages) if message.role == "user"]

    @lazy
    def task_messages(self) -> frozenset[int]:
        """What an agent was told last and first, as far as that is shorter than material which is worth paging."""
        if not self.tools.calls:
            return frozenset()
        first_call = min(self.tools.calls)
        told = [*self.user_messages[-1:], *(index for index in self.user_messages[:-1] if index < first_call)]
        left, tasks = min(self.threshold, self.room.context // 4), set()
        for span in filter(None, map(self.spans.get, told)):
            if span.message in self.droppable_messages and (size := self.raw.text_tokens(span.content)) < left:
                left -= size
                tasks.add(span.message)
        return frozenset(tasks)

    @lazy
    def droppable(self) -> list[MessageSpan]:
        """Under the safeguards the drafter may not be needed, and so neither are its tokens."""
        return droppable_messages(self.raw if self.settings.safeguards else self.prompt, self.settings)

    @lazy
    def droppable_messages(self) -> set[int]:
        return {span.message for span in self.droppable}

    def droppable_tokens(self, served: Prompt, span: MessageSpan, start: int = 0) -> int:
        """In target tokens, from `start` on. `served` has the message whole."""
        located = served.spans.get(span.message)
        return sum(max(0, end - max(begin, start)) for begin, end in droppable_spans(served, located)) if located else 0

    @lazy
    def prompt(self) -> Prompt:
        """The raw prompt in drafter tokens."""
        return self.models.for_drafter(self.raw)

    @lazy
    def query(self) -> Query:
        request = self.judgement.request if self.settings.safeguards else ""
        return query_for(self.chat, self.prompt, self.settings, request)

    @lazy
    def task(self) -> Task:
        pinned = pinned_tokens(self.prompt, self.droppable + self._crowding_messages(), self.query.pins)
        return Task(self.prompt, self.query, pinned, self.settings, keep_ratio(self.settings, len(self.raw)))

    def _crowding_messages(self) -> list[MessageSpan]:
        """Short messages are scored like other text where there are so many that some may have to leave."""
        if self.room.fits(len(self.raw)):
            return []
        kept = self.droppable_messages.union(self.user_messages[-1:])
        short = [it for it in self.raw.rendering.spans if it.role in ("user", "assistant") and it.message not in kept]
        return short if 8 * sum(self.raw.text_tokens(it.content) for it in short) > self.room.context else []

    @lazy
    def scores(self) -> Scores:
        return self.models.score(self.task)

    @property
    def is_scored(self) -> bool:
        return "scores" in vars(self)

    def score_now(self, meanwhile: Callable[[], None]) -> None:
        if not self.is_scored:
            vars(self)["scores"] = self.models.score(replace(self.task, meanwhile=meanwhile))

    @property
    def mass(self) -> Mass:
        return self.scores.mass

    def unpinned_mass(self, messages: Iterable[int]) -> Mass:
        spans = [slice(*span) for at in messages for span in droppable_spans(self.prompt, self.prompt.spans[at])]
        return np.concatenate([np.zeros(0), *(self.mass[span][~self.pinned[span]] for span in spans)])

    @lazy
    def evidence(self) -> list[tuple[int, Span]]:
        return self._in_messages(self.scores.evidence)

    @lazy
    def leads(self) -> list[tuple[int, Span]]:
        return self._in_messages(self.scores.leads)

    @lazy
    def mentions(self) -> list[tuple[int, Span]]:
        return self._in_messages(self.scores.mentions)

    @lazy
    def runners_up(self) -> list[tuple[int, Span]]:
        return self._in_messages(self.scores.runners_up)

    def _in_messages(self, rows: Iterable[Span]) -> list[tuple[int, Span]]:
        """In bytes of the messages."""
        spans, found = self.prompt.rendering.spans, []
        for begin, end in map(self.prompt.byte_span, rows):
            span = spans[max(0, bisect_right(spans, end - 1, key=lambda span: span.content.begin) - 1)]
            begin, end, shift = max(begin, span.content.begin), min(end, span.content.end), span.message_offset
            if begin < end:
                found.append((span.message, Span(begin - span.content.begin + shift, end - span.content.begin + shift)))
        return found

    # Without probes, these need no drafter pass.

    @lazy
    def pinned(self) -> Mask:
        return with_pins(self.task.pinned, self.scores.pins if self.settings.query_probe else ())

    @property
    def is_vague(self) -> bool:
        return self.settings.stage2_file is not None and self.scores.is_vague

    @lazy
    def segmenter(self) -> Segmenter:
        return self.task.segmenter(self.scores.boundaries if self.settings.segment_probe_file else None)

    def segments(self, is_scored: bool, droppable: Iterable[MessageSpan] | None = None) -> Segments:
        """By the drafter's probes only if it reads the prompt anyway. `droppable` overrules the usual pins."""
        if droppable is None and is_scored in self._segments:
            return self._segments[is_scored]
        pinned = self.task.pinned if droppable is None else pinned_tokens(self.prompt, droppable, self.query.pins)
        pinned = with_pins(pinned, self.scores.pins if is_scored and self.settings.query_probe else ())
        cuts = (self.segmenter if is_scored else self.task.segmenter(None)).cuts(pinned)
        segments = Segments(self.prompt.offsets[cuts], np.append(0, np.cumsum(pinned)))
        return self._segments.setdefault(is_scored, segments) if droppable is None else segments

    def omitted_but_asked_for(self, view: View) -> dict[int, list[int]]:
        """By region, the omitted units that hold text which the client named in pflash_query or pflash_required."""
        spans = [span for text in self.chat.required for span in self.raw.occurrences(text)]
        spans += self.raw.occurrences(self.chat.query)[-1:] if self.chat.query else []
        found: dict[int, list[int]] = {}
        for region in view.regions if spans else ():
            rows = self.raw.positions(region.message, region.cuts)
            touched = [unit for unit in region.omitted if any(b < rows[unit + 1] and e > rows[unit] for b, e in spans)]
            found |= {region.message: touched} if touched else {}
        return found

    def unit_tokens(self, message: int, cuts: Sequence[int] | Positions) -> Positions:
        return np.diff(self.raw.positions(message, cuts))

    def unit_mass(self, message: int, cuts: Sequence[int] | Positions) -> tuple[Mass, Positions]:
        return mass_by_unit(self.prompt, self.mass, message, cuts)


def mass_by_unit(prompt: Prompt, mass: Mass, message: int, cuts: Sequence[int] | Positions) -> tuple[Mass, Positions]:
    """With each unit's length in drafter tokens."""
    rows = prompt.positions(message, cuts)
    totals = np.append(0, np.cumsum(mass[rows[0] : rows[-1]]))
    return np.diff(totals[rows - rows[0]]), np.diff(rows)
