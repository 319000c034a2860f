"""What a chat template can show, and how it has a model call tools. Found by rendering sample chats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pflash.errors import RequestError
from pflash.prompt.tags import CALLS, CHANNEL, GEMMA_CALLS, STRING_MARK, THINKING, CallTags, ThinkingTags

CallFormat = Literal["json", "xml", "bare_json", "gemma4"]
Render = Callable[[list[Any], list[Any] | None, dict[str, Any]], str]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_USER, _ASSISTANT = {"role": "user", "content": "sample_question"}, {"role": "assistant", "content": "sample_answer"}
_SYSTEM = {"role": "system", "content": "sample_rule"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "sample", "description": "sample_tool", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "sample", "arguments": {"key": "value"}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "sample_result"}
_CALL_FORMATS: dict[CallFormat, str] = {
    "xml": r"<tool_call>\s*<function=sample>",
    "json": r'<tool_call>\s*{"name": ?"sample"',
    "bare_json": r'{"name": "sample", "parameters": {"key"',
    "gemma4": r"<\|tool_call>call:sample{",
}


@dataclass(frozen=True)
class Dialect:
    shows_tools: bool = True  # if not, we describe them and their calls ourselves
    call_format: CallFormat | None = "json"  # None: one that we cannot read
    parallel_calls: bool = True
    late_system: bool = False
    thinks: bool = False
    efforts: tuple[str, ...] = ()  # the values of `reasoning_effort` that it takes
    takes_system: bool = True
    needs_user: bool = True  # it refuses a chat in which the user says nothing
    alternates: bool = False  # it refuses two user messages in a row
    thinks_beside_calls: bool = True  # it takes a message with `thinking`, text and calls
    thinks_in_channel: bool = False  # as Gemma 4 does
    shows_lone_results: bool = True  # those that follow no call
    takes_results_as_field: bool = False  # of the message with their calls, and in no other way

    @classmethod
    def of(cls, source: str, render: Render) -> "Dialect":
        def alone(*messages: dict[str, Any], tools: list[Any] | None = None, **options: Any) -> str:
            try:
                return render(list(messages), tools, options)
            except RequestError:
                return ""

        sample = partial(alone, _USER)

        def with_calls(count: int) -> str:
            return sample(_ASSISTANT | {"tool_calls": [_CALL] * count}, *[_RESULT] * count, tools=[_TOOL])

        shows_tools = "sample_tool" in sample(tools=[_TOOL])
        formats = (name for name, pattern in _CALL_FORMATS.items() if re.search(pattern, with_calls(1)))
        call_format, thinks_in_channel = next(formats, None) if shows_tools else "json", CHANNEL.closing in source
        takes_field = call_format == "gemma4" and "tool_responses" in source and "<|tool_response>" not in with_calls(1)
        late = sample(_ASSISTANT, _SYSTEM, _USER)
        return cls(
            shows_tools,
            call_format,
            bool(with_calls(2)),
            "sample_rule" in late.partition(_ASSISTANT["content"])[2],
            thinks_in_channel or THINKING.closing in source or THINKING.opening in source,
            tuple(name for name in EFFORTS if "reasoning_effort" in source and sample(reasoning_effort=name)),
            "sample_rule" in alone(_SYSTEM, _USER) or not sample(),
            bool(sample()) and not alone(_ASSISTANT),
            bool(sample()) and not sample(_USER),
            bool(sample(_ASSISTANT | {"thinking": ".", "tool_calls": [_CALL]}, _RESULT, tools=[_TOOL])),
            thinks_in_channel,
            "sample_result" in (sample(_RESULT, tools=[_TOOL]) or "sample_result") and not takes_field,
            takes_field,
        )

    @property
    def thinking_tags(self) -> ThinkingTags:
        return CHANNEL if self.thinks_in_channel else THINKING

    @property
    def call_tags(self) -> CallTags:
        return GEMMA_CALLS if self.call_format == "gemma4" else CALLS

    @property
    def tags(self) -> tuple[str, ...]:
        """All that a reply's parser looks for."""
        return (*self.thinking_tags[:2], *self.call_tags, *[STRING_MARK] * (self.call_format == "gemma4"))

    def nearest_effort(self, effort: str) -> str | None:
        """Of two that are as near, the higher."""
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda name: abs(EFFORTS.index(name) - wanted), default=None)
