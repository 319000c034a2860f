"""An assistant's message without its reasoning, or with only the ends of its calls' long arguments."""

import re
from dataclasses import replace
from itertools import islice
from typing import Any

from pflash.prompt.chat import Message, call_arguments
from pflash.prompt.prompt import Span
from pflash.prompt.quoting import with_arguments

REASONING_MARKER = "[reasoning omitted]"

# The template may have opened the block, so that the message only closes it.
_INLINE = re.compile(rb"\s*<think>(.*?)</think>|((?:(?!<think>).)*?)\n</think>", re.S)
_SHORT_REASONING = 100  # characters; the marker would save nothing
_LONG_VALUE, _HEAD, _TAIL = 300, 100, 50  # characters
_MANY_ITEMS, _FIRST_ITEMS = 32, 4


def inline_reasoning(message: Message) -> Span | None:
    match = _INLINE.match(message.data) if "</think>" in message.text else None
    span = Span(*match.span(match.lastindex or 0)) if match else None
    return span if span and span.size > _SHORT_REASONING else None


def has_reasoning(message: Message) -> bool:
    return bool(inline_reasoning(message)) or without_reasoning_field(message) is not message


def without_reasoning_field(message: Message) -> Message:
    if len(str(message.original.get("reasoning_content") or "")) <= _SHORT_REASONING:
        return message
    return replace(message, original={**message.original, "reasoning_content": REASONING_MARKER})


def with_arguments_cut(message: Message) -> Message:
    """The same message if no argument is long."""
    given = message.original.get("tool_calls") or []
    calls = [call | {"function": _function_cut(call["function"])} for call in given]
    return message if calls == given else replace(message, original={**message.original, "tool_calls": calls})


def _function_cut(function: dict[str, Any]) -> dict[str, Any]:
    arguments = call_arguments(function.get("arguments"))
    cut = {name: _cut(value) for name, value in arguments.items()}
    return function if cut == arguments else with_arguments(function, cut)


def _cut(value: Any) -> Any:
    if isinstance(value, str) and len(value) > _LONG_VALUE:
        return f"{value[:_HEAD]}\n{_marker(len(value) - _HEAD - _TAIL, 'characters')}\n{value[-_TAIL:]}"
    if not isinstance(value, list | dict):
        return value
    count = _FIRST_ITEMS if len(value) > _MANY_ITEMS else len(value)
    rest = [_marker(len(value) - count, "items")] if count < len(value) else []
    if isinstance(value, list):
        return [*map(_cut, value[:count]), *rest]
    return {name: _cut(item) for name, item in islice(value.items(), count)} | dict.fromkeys(rest)


def _marker(count: int, what: str) -> str:
    """It says so, lest the model conclude that its call went wrong, or that it may write such a gap itself."""
    return f"[{count} {what} omitted by the server; the tool got all of them]"
