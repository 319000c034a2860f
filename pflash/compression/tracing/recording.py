"""Everything that one request's selection depended on, in a form that needs no model to run again."""

import base64
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

from pflash.compression.judging.judgement import Judgement
from pflash.compression.selection.scores import Boundaries, Scores, SegmentRules
from pflash.compression.views.room import Room
from pflash.compression.views.view import View
from pflash.config.settings import Settings
from pflash.models.vocabulary import Vocabulary
from pflash.prompt.chat import Chat, parse_chat
from pflash.prompt.images import Image, Spacing
from pflash.prompt.prompt import Span
from pflash.prompt.renderer import Renderer


class Spelling(pydantic.BaseModel):
    """The tokenizers and the template. They are large and rarely change, so they have a file beside the trace."""

    version: Literal[1] = 1
    template: str
    target: Vocabulary
    drafter: Vocabulary | None  # None if it is the target's

    @classmethod
    def of(cls, renderer: Renderer, drafter: Vocabulary) -> "Spelling":
        target = renderer.tokenizer.vocabulary
        return cls(template=renderer.template.source, target=target, drafter=None if drafter == target else drafter)

    def as_file(self) -> tuple[str, bytes]:
        data = self.model_dump_json().encode()
        return f"{hashlib.sha256(data).hexdigest()[:16]}.json", data


def spellings_folder(trace: Path) -> Path:
    return trace.parent / "pflash-tokenizers"


class RecordedScores(pydantic.BaseModel):
    """Arrays are little-endian, in base64: decimals would be longer, and exactness matters."""

    mass: str
    second_mass: str | None
    starts: str | None
    splits: str | None
    rules: SegmentRules | None
    pins: list[tuple[int, int]]
    is_vague: bool
    evidence: list[tuple[int, int]] = []
    leads: list[tuple[int, int]] = []
    wanted_share: float = 0
    needed_part: float = 1
    mentions: list[tuple[int, int]] = []
    runners_up: list[tuple[int, int]] = []
    nearness: str | None = None
    is_confident: bool | None = None

    @classmethod
    def of(cls, scores: Scores) -> "RecordedScores":
        found = scores.boundaries
        return cls(
            mass=_packed(scores.mass, "<f8"),
            second_mass=None if scores.second_mass is None else _packed(scores.second_mass, "<f8"),
            starts=_packed(found.starts, "<f4") if found else None,
            splits=_packed(found.splits, "<f4") if found else None,
            rules=found.rules if found else None,
            pins=list(scores.pins),
            is_vague=scores.is_vague,
            evidence=list(scores.evidence),
            leads=list(scores.leads),
            wanted_share=scores.wanted_share,
            needed_part=scores.needed_part,
            mentions=list(scores.mentions),
            runners_up=list(scores.runners_up),
            nearness=None if scores.nearness is None else _packed(scores.nearness, "<f4"),
            is_confident=scores.is_confident,
        )

    def scores(self) -> Scores:
        boundaries = None
        if self.starts and self.splits and self.rules:
            boundaries = Boundaries(_unpacked(self.starts, "<f4"), _unpacked(self.splits, "<f4"), self.rules)
        second = _unpacked(self.second_mass, "<f8") if self.second_mass else None
        pins, evidence, leads = (tuple(Span(*it) for it in spans) for spans in (self.pins, self.evidence, self.leads))
        mass = _unpacked(self.mass, "<f8")
        return Scores(
            mass,
            0,
            second,
            boundaries,
            pins,
            self.is_vague,
            evidence=evidence,
            leads=leads,
            wanted_share=self.wanted_share,
            needed_part=self.needed_part,
            mentions=tuple(Span(*it) for it in self.mentions),
            runners_up=tuple(Span(*it) for it in self.runners_up),
            nearness=_unpacked(self.nearness, "<f4") if self.nearness else None,
            is_confident=self.is_confident,
        )


class RecordedChat(pydantic.BaseModel):
    messages: list[Any]
    tools: list[Any] | None
    template_options: dict[str, Any]
    query: str | None
    required: tuple[str, ...]
    images: dict[str, tuple[str, Spacing]] = {}  # by mark: their tokens, packed, but no pixels

    @classmethod
    def of(cls, chat: Chat) -> "RecordedChat":
        messages, options = [message.original for message in chat.messages], dict(chat.template_options)
        images = {mark: (_packed(image.tokens, "<i4"), image.spacing) for mark, image in chat.images.items()}
        return cls(
            messages=messages,
            tools=chat.tools,
            template_options=options,
            query=chat.query,
            required=chat.required,
            images=images,
        )

    def chat(self) -> Chat:
        chat = parse_chat(self.messages, self.tools, self.template_options).with_hints(self.query, self.required)
        images = {mark: Image(_unpacked(tokens, "<i4"), spacing) for mark, (tokens, spacing) in self.images.items()}
        return replace(chat, images=images)


class Recording(pydantic.BaseModel):
    version: Literal[1, 2, 3] = 3  # 1 had scores always, no judgement, and no safeguards; 2 had no images
    spelling: str = pydantic.Field(pattern=r"^\w+\.json$")  # the name of its file
    chat: RecordedChat
    settings: Settings
    room: Room
    parent: View | None
    restorable: dict[int, int]  # by the length of the prompt that was looked up
    scores: RecordedScores | None  # None if the drafter was not needed
    judgement: Judgement | None = None
    served_ids: list[int]

    @pydantic.field_validator("settings", mode="before")
    @classmethod
    def _as_they_were_meant(cls, recorded: Any) -> Any:
        """With a named drafter, 0.1.0 had the built-in profile's rules for the threshold and for segments."""
        is_named = isinstance(recorded, dict) and recorded.get("self_configured") is False
        return recorded | {"profile": "builtin"} if is_named else recorded


def _packed(values: NDArray[Any], layout: str) -> str:
    return base64.b64encode(values.astype(layout).tobytes()).decode()


def _unpacked(text: str, layout: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), layout)
