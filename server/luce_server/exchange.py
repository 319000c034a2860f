"""What every protocol translates to: one Request in, one stream of Events out."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pflash.config.settings import Settings
from pflash.errors import RequestError
from pflash.prompt.chat import Chat, Message
from pflash.prompt.prompt import Prompt
from pflash.replies.grammar import ReplyShape, Schema
from pflash.replies.parser import Piece

UNCOMPRESSED_SUFFIX = ":full"  # of the model's name, for clients that cannot add a field


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


@dataclass(frozen=True)
class Thinking:
    enabled: bool | None = None  # None leaves it to the template
    effort: str | None = None
    budget: int | None = None
    answer_tokens: int | None = None  # to keep for what follows the reasoning

    @property
    def template_options(self) -> dict[str, object]:
        return {} if self.enabled is None else {"enable_thinking": self.enabled}

    def most_tokens(self, settings: Settings) -> int | None:
        tier = "low" if self.effort == "minimal" else self.effort
        asked = self.budget if self.budget is not None or tier is None else getattr(settings, f"effort_{tier}")
        return min((limit for limit in (asked, settings.thinking_tokens) if limit is not None), default=None)


@dataclass(frozen=True)
class Request:
    id: str
    chat: Chat
    model: str | None = None
    compress: bool = True
    streams: bool = False
    wants_progress: bool = False
    wants_spans: bool = False  # the text of each shortened message, with what was kept of it
    received: float = field(default_factory=time.perf_counter)
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the fields of Sampling that the client set
    max_tokens: int | None = None
    may_end_at_context: bool = False  # its protocol demands a limit, and can say that the context ended the reply first
    stops: tuple[str, ...] = ()
    ignore_eos: bool = False
    shape: ReplyShape = field(default_factory=ReplyShape)
    thinking: Thinking = Thinking()
    clock: Message | None = None  # the time of day, which follows the chat and is kept out of its view and cache
    continued: Message | None = None  # the client's own beginning of the reply, which follows the chat
    opens_reply: bool = True  # if not, the prompt ends where the last message does
    verbatim: bool = False  # the one message is the whole prompt
    prompt: Prompt | None = None  # of such a request: these very tokens, which are never compressed
    logprobs: int | None = None  # how many alternatives to give for each token
    reports_tokens: bool = False  # by a Token for each, which takes the place of its Logprob
    least_indent: int = 0  # the reply ends at a line that is indented less
    last_line_seconds: float = 0  # unless 0, it ends with the line that it is in this long after its first token
    unknown_fields: Mapping[str, Any] = field(default_factory=dict)  # an upstream may know them
    lacking: tuple[str, ...] = ()  # why our engine must refuse it, though an upstream need not
    needs_vision: str | None = None  # why a model that reads only text must
    checks_image_types: bool = False  # its protocol refuses an image that is labelled as another kind than it is

    @property
    def reply_start(self) -> str:
        return self.continued.text if self.continued else ""

    @cached_property
    def tools(self) -> dict[str, Schema]:
        """Those that may be called, with their schemas."""
        functions = (tool["function"] for tool in self.chat.tools or ())
        declared = {function["name"]: function.get("parameters") or {} for function in functions}
        if missing := [name for name in self.shape.only or () if name not in declared]:
            raise RequestError(f"tool_choice names {missing[0]!r}, which is not one of the tools")
        allowed = declared if self.shape.only is None else {name: declared[name] for name in self.shape.only}
        if self.shape.calls == "required" and not allowed:
            raise RequestError("tool_choice requires a call, but there is no tool to call")
        return {} if self.shape.calls == "none" else allowed


@dataclass(frozen=True)
class Progress:
    """How much of the prompt is read, in llama-server's terms. `processed` includes `cache`."""

    stage: str  # compress or prefill
    total: int
    cache: int
    processed: int
    time_ms: int = field(compare=False)
    kept_share: float | None = None  # in prefill


@dataclass(frozen=True)
class Accepted:
    """The request can no longer be refused."""

    prompt_tokens: int
    model: str | None = None  # the one that answers, if the reply is not to bear our own name


@dataclass(frozen=True)
class Relayed:
    """An upstream's chunk, or its whole reply, in the client's own protocol. It takes the place of the pieces."""

    body: dict[str, Any]


@dataclass(frozen=True)
class Call(Piece):
    id: str


@dataclass(frozen=True)
class Logprob:
    offset: int  # in characters of the reply's text
    token: str
    value: float
    alternatives: dict[str, float]


@dataclass(frozen=True)
class Token:
    id: int
    logprobs: list[tuple[int, float]]  # if asked for: its own, and then those of the likeliest tokens


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length", "context", "tool_calls", "content_filter"]
    prompt_tokens: int
    completion_tokens: int
    timings: dict[str, Any]
    stop_string: str | None = None
    reasoning_tokens: int = 0
    reasoning_was_cut: bool = False

    @property
    def cached_tokens(self) -> int:
        """Never the whole prompt: clients take 0 new tokens for a missing count."""
        return max(0, min(int(self.timings["cached_prefix_tokens"]), self.prompt_tokens - 1))

    @property
    def is_truncated(self) -> bool:
        return self.reason in ("length", "context", "content_filter")

    @property
    def finish_reason(self) -> str:
        """As OpenAI's two Completions protocols have it."""
        return "length" if self.reason == "context" else self.reason


# A piece of empty text marks the first token, whatever that turns out to be part of.
Event = Accepted | Piece | Logprob | Token | Relayed | Finished


@dataclass
class Stopwatch:
    received: float
    started: float = field(default_factory=time.perf_counter)  # the start of prefill
    first_token: float = 0
    last_token: float = 0
    longest_gap: float = 0

    def tick(self) -> None:
        before, self.last_token = self.last_token, time.perf_counter()
        self.longest_gap = max(self.longest_gap, self.last_token - (before or self.last_token))
        self.first_token = self.first_token or self.last_token

    def timings(self, served: int, cached: int, generated: int, report: dict[str, Any]) -> dict[str, Any]:
        decode_seconds = self.last_token - self.first_token
        timings = {
            "ttft_ms": 1000 * (self.first_token - self.received),
            "prefill_ms": 1000 * (self.first_token - self.started),
            "decode_ms": 1000 * decode_seconds,
            "decode_tokens_per_sec": max(0, generated - 1) / decode_seconds if decode_seconds else 0.0,
            "longest_gap_ms": 1000 * self.longest_gap,
            "effective_prompt_tokens": served,
            "prefilled_tokens": served - cached,
            "cached_prefix_tokens": cached,
            "cache_hit": cached > 0,
            "agent_turn_cache_hit": False,  # a reply is cached only by reading it as a prompt
        }
        return timings | ({"pflash": report} if report else {})
