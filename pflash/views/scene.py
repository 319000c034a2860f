"""One request as the view policies see it. What is costly, above all the drafter's pass, happens on first use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pflash.config.settings import Settings
from pflash.models.tokenizer import Tokens
from pflash.prompt.chat import Chat
from pflash.prompt.pins import Mask, droppable_turns, pinned_tokens
from pflash.prompt.prompt import Prompt, Turn
from pflash.prompt.renderer import Renderer
from pflash.scoring.query import Query, find_query, with_latest_step
from pflash.selection.candidates import cut_prompt
from pflash.views.layout import Positions
from pflash.views.room import Room, threshold
from pflash.views.tool_history import ToolHistory
from pflash.views.view import View

Mass = NDArray[np.float64]


@dataclass(frozen=True)
class Models:
    """All that a view needs of the target and the drafter."""

    renderer: Renderer
    for_drafter: Callable[[Prompt], Prompt]
    score: Callable[[Prompt, Query, Mask], Mass]
    restorable: Callable[[Tokens], int]  # how long a prefix the target's caches hold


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


class Scene:
    def __init__(self, chat: Chat, raw: Prompt, settings: Settings, room: Room, models: Models) -> None:
        self.chat, self.raw, self.settings, self.room, self.models = chat, raw, settings, room, models
        self.threshold = max(1, threshold(settings, room.context))
        self.turns = {turn.message: turn for turn in raw.rendering.turns}
        self.tools = ToolHistory(chat)
        self.last = len(chat.messages) - 1

    def with_settings(self, **changes: Any) -> "Scene":
        return Scene(self.chat, self.raw, replace(self.settings, **changes), self.room, self.models)

    def serve(self, view: View) -> Served:
        if not view.shortened and not view.recalled:
            return Served(view, self.chat, self.raw)
        chat = view.apply(self.chat)
        return Served(view, chat, self.models.renderer.prompt(chat))

    def fits(self, served: Served) -> bool:
        return self.room.fits(len(served.prompt))

    def count(self, text: str) -> int:
        return len(self.models.renderer.tokenizer.encode(text)[0])

    def trailing_run(self) -> range:
        """The user messages, or the tool results, that the chat ends with."""
        roles = [message.role for message in self.chat.messages]
        first = len(roles)
        while first and roles[first - 1] == roles[-1] and roles[-1] in ("user", "tool"):
            first -= 1
        return range(first, len(roles))

    @cached_property
    def droppable(self) -> list[Turn]:
        return droppable_turns(self.prompt, self.settings)

    def droppable_tokens(self, served: Prompt, turn: Turn, start: int = 0) -> int:
        """In target tokens, from `start` on. `served` has the turn's message whole."""
        located = [other for other in served.rendering.turns if other.message == turn.message]
        return int(np.count_nonzero(~pinned_tokens(served, located)[start:]))

    @cached_property
    def prompt(self) -> Prompt:
        """The raw prompt in drafter tokens."""
        return self.models.for_drafter(self.raw)

    @cached_property
    def query(self) -> Query:
        query = find_query(self.prompt, self.settings)
        follows_steps = self.settings.unified_view and self.settings.mode and self.settings.tool_loop_recall
        return with_latest_step(query, self.prompt, self.settings) if follows_steps else query

    @cached_property
    def pinned(self) -> Mask:
        return pinned_tokens(self.prompt, self.droppable, self.query.pins)

    @cached_property
    def segment_cuts(self) -> Positions:
        """In bytes of the prompt."""
        return self.prompt.offsets[cut_prompt(self.prompt, self.pinned, self.settings)]

    @cached_property
    def mass(self) -> Mass:
        return self.models.score(self.prompt, self.query, self.pinned)

    def positions(self, prompt: Prompt, message: int, cuts: Sequence[int] | Positions) -> Positions:
        """From bytes of a message to tokens of the raw prompt. A token belongs to the unit that it starts in."""
        if (turn := self.turns.get(message)) is None:
            return np.zeros(len(cuts), np.int64)
        places = np.clip(np.add(cuts, turn.content.begin - turn.message_offset), *turn.content)
        return np.searchsorted(prompt.offsets, places)

    def unit_tokens(self, message: int, cuts: Sequence[int] | Positions) -> Positions:
        return np.diff(self.positions(self.raw, message, cuts))

    def unit_mass(self, message: int, cuts: Sequence[int] | Positions) -> tuple[Mass, Positions]:
        """With each unit's length in drafter tokens."""
        rows = self.positions(self.prompt, message, cuts)
        totals = np.append(0, np.cumsum(self.mass[rows[0] : rows[-1]]))
        return np.diff(totals[rows - rows[0]]), np.diff(rows)
