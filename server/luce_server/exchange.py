"""What every protocol translates to: one Request in, one stream of Events out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pflash.prompt.chat import Chat

UNCOMPRESSED_SUFFIX = ":full"  # of the model's name, for clients that cannot add a field


@dataclass(frozen=True)
class Request:
    id: str
    chat: Chat
    compress: bool
    received: float  # time.perf_counter() when its headers arrived
    sampling: Mapping[str, Any]  # the fields of Sampling that the client set
    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool


@dataclass(frozen=True)
class Accepted:
    """The prompt is ready for the target, so the request can no longer be refused."""


@dataclass(frozen=True)
class Text:
    """One per generated token, so it may be empty."""

    text: str


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    timings: dict[str, Any]


Event = Accepted | Text | Finished
