"""A finished drafter pass, which can be asked for the mass of any rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.query import Query, QueryWindow
from pflash.compression.scoring.sessions import Session
from pflash.compression.selection.budget import kept_share
from pflash.compression.selection.scores import Boundaries, Mass
from pflash.compression.selection.segments import Segmenter
from pflash.config.settings import Settings
from pflash.prompt.pins import Mask, spans_of, with_pins
from pflash.prompt.prompt import Prompt, Span

Rows = NDArray[np.int64]  # token positions, ascending

_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    query: Query
    pinned: Mask  # by the server
    settings: Settings
    keep_ratio: float
    # Host work for another thread, during the drafter's passes. Before or after them, the two threads would only hand
    # Python's lock back and forth. It may not be run, nobody waits for it, and its errors are dropped.
    meanwhile: Callable[[], None] = field(default=lambda: None, compare=False)

    @property
    def budget(self) -> int:
        return math.floor(len(self.prompt) * kept_share(self.pinned, self.keep_ratio, self.settings))

    def segmenter(self, boundaries: Boundaries | None) -> Segmenter:
        return Segmenter(self.prompt, self.settings, self.query.windows[0].rows, self.query.open_suffix, boundaries)


class MessageRows(NamedTuple):
    number: int
    role: str
    rows: Span


@dataclass(frozen=True)
class Asked:
    """The rows that a way of finding the question settled on, and what it adds to the server's pins."""

    rows: Rows = field(default_factory=lambda: np.zeros(0, np.int64))  # none: the query windows apply
    pins: tuple[Span, ...] = ()
    mass: Mass | None = None  # if it is not simply that of `rows`
    questions: tuple[QueryWindow, ...] = ()  # in place of `rows`: each is scored by itself
    is_vague: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # for the trace


class Inquiry:
    def __init__(self, task: Task, session: Session, boundaries: Boundaries | None, logits: Floats) -> None:
        """`logits` are the request probe's."""
        self.task, self.session, self.boundaries, self.logits = task, session, boundaries, logits
        self.segmenter = task.segmenter(boundaries)
        prompt, main = task.prompt, task.query.windows[0].rows
        self.keys = np.ones(len(prompt), np.bool_)
        self.keys[main.begin : main.end if task.query.open_suffix else None] = False
        everyone = [
            MessageRows(span.message, span.role, prompt.token_span(span.content)) for span in prompt.rendering.spans
        ]
        self.messages = [message for message in everyone if message.role not in _SYSTEM_ROLES]
        self.system_messages = [message for message in everyone if message.role in _SYSTEM_ROLES]
        self.latest = next((message for message in reversed(self.messages) if message.role == "user"), None)

    @cached_property
    def window_mass(self) -> Mass:
        windows = self.task.query.windows
        masses = (window.weight * self.mass_in_window(at, window.rows) for at, window in enumerate(windows))
        return sum(masses, np.zeros(len(self.keys))) / sum(window.weight for window in windows)

    def mass_in_window(self, index: int, part: Span) -> Mass:
        """Of some rows of a query window."""
        rows, visible = self.task.query.windows[index].rows, self.keys.copy()
        visible[rows.begin : rows.end] = False
        slots = slots_of(part, rows, self.session.query_slots[index])
        return self.session.reading.mass(*slots, visible).astype(np.float64)

    def mass_of(self, rows: Rows, stay_keys: bool = False) -> Mass:
        visible = self.keys.copy()
        visible[rows] &= stay_keys
        return self.session.reading.mass_of_rows(rows, visible, False).astype(np.float64)

    def mass(self, asked: Asked) -> Mass:
        if asked.mass is not None:
            return asked.mass
        return self.mass_of(asked.rows) if len(asked.rows) else self.window_mass

    def mandatory_tokens(self, pins: Iterable[Span] = ()) -> int:
        return self.segmenter.mandatory_tokens(with_pins(self.task.pinned, pins))

    def breaks_budget(self, pins: Iterable[Span]) -> bool:
        """Whether these pins break a budget that holds without them."""
        return self.mandatory_tokens() <= self.task.budget < self.mandatory_tokens(pins)

    def spans(self, rows: Rows) -> list[Span]:
        flags = np.zeros(len(self.keys), np.bool_)
        flags[rows] = True
        return spans_of(flags)


def slots_of(part: Span, rows: Span, slots: Span) -> Span:
    """`slots` hold the queries of the last of `rows`. A part that lies before those gets the first."""
    first, end = slots
    begin = max(first, part.begin + end - rows.end)
    return Span(begin, max(begin + 1, part.end + end - rows.end))


def rows_of(spans: Iterable[Span]) -> Rows:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(np.arange(*span) for span in spans)]))


def best_rows(rows: Rows, scores: Floats, count: int) -> Rows:
    """By the score at each position; of equals, the later."""
    if 0 < count < len(rows):
        rows = rows[~(scores[rows] < -np.partition(-scores[rows], count - 1)[count - 1])]
    return np.sort(rows[np.lexsort((-rows, -scores[rows]))[: max(0, count)]])


def run_rows(scores: Floats, message: MessageRows, threshold: float) -> Rows:
    """The tokens of a message that reach the threshold and have a neighbour that does."""
    reached = np.pad(scores[message.rows.begin : message.rows.end] >= threshold, 1)
    return np.flatnonzero(reached[1:-1] & (reached[:-2] | reached[2:])) + message.rows.begin
