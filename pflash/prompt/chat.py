"""A conversation in OpenAI's chat format, checked."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pydantic_core

from pflash.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    original: Mapping[str, Any]

    @cached_property
    def data(self) -> bytes:
        return self.text.encode()

    def with_text(self, text: str) -> "Message":
        if text == self.text:
            return self
        content = text if isinstance(self.original["content"], str) else [{"type": "text", "text": text}]
        return replace(self, text=text, original={**self.original, "content": content})

    def for_template(self) -> dict[str, Any]:
        """Templates know no developer role, and want content as text and tool arguments as a mapping."""
        fields = {key: value for key, value in self.original.items() if value is not None}
        fields |= {"role": "system" if self.role == "developer" else self.role, "content": self.text}
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
        return fields


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]
    tools: list[Any] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    query: str | None = None  # the text that the client names as its question
    required: tuple[str, ...] = ()  # texts that it wants kept

    def with_hints(self, query: str | None, required: Iterable[str] | None) -> "Chat":
        chat = replace(
            self, query=(query or "").strip() or None, required=tuple(filter(None, map(str.strip, required or ())))
        )
        for name, texts in (("pflash_query", [chat.query]), ("pflash_required", chat.required)):
            for text in texts:
                if text and not any(text in message.text for message in self.messages):
                    raise RequestError(f"{name} must quote the messages, but {text[:80]!r} is not in any of them")
        return chat


def parse_chat(messages: object, tools: object = None, template_options: Mapping[str, Any] | None = None) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list with at least one message")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects")
    parsed = tuple(_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    return Chat(parsed, tools or None, template_options or {})


def _parse_message(message: object, where: str) -> Message:
    if not isinstance(message, dict):
        raise RequestError(f"{where} must be an object with a role and a content")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(ROLES)}, not {role!r}")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(_is_call(call) for call in calls):
        raise RequestError(f"{where}.tool_calls must be a list of objects, each with a function that has a name")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        raise RequestError(f"{where}.content must be a string or a list of text parts")
    return Message(role, content, message)


def _part_text(part: object, where: str) -> str:
    if not isinstance(part, dict):
        raise RequestError(f"{where} must be an object")
    if part.get("type") != "text":
        raise RequestError(f"{where} has type {part.get('type')!r}, but only text is supported")
    if not isinstance(text := part.get("text"), str):
        raise RequestError(f"{where}.text must be a string")
    return text


def _is_call(call: object) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": call_arguments(function.get("arguments"))}


def call_arguments(given: object) -> dict[str, Any]:
    """Also of what is no object: a model once wrote it, and the conversation has to go on."""
    arguments = as_object(given or {})
    return {"unparsed": given} if arguments is None else arguments


def as_object(value: object) -> dict[str, Any] | None:
    """An object, or the JSON text of one."""
    try:
        parsed = parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def as_json(value: object) -> str:
    """As models read and write it, with no escapes for other scripts."""
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError, also for NaN, for a lone surrogate and for more than 200 levels."""
    return pydantic_core.from_json(text.encode() if isinstance(text, str) else text, allow_inf_nan=False)
