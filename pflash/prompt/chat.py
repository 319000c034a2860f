"""A conversation in OpenAI's chat format, checked."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import pydantic_core

from pflash.errors import RequestError
from pflash.prompt.images import MARKS, Image
from pflash.prompt.surrogates import mended, mended_json

ROLES = ("system", "developer", "user", "assistant", "tool")
ATTACHMENTS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video", "file": "file"}

_PLACEHOLDER = "[{} omitted: this model reads only text]"
_PLACEHOLDERS = re.compile(re.escape(_PLACEHOLDER).replace(r"\{\}", "(?:image|audio|video|file)"))


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    original: Mapping[str, Any]
    attachments: tuple[dict[str, Any], ...] = ()  # parts other than text; each has a placeholder in the text
    places: tuple[int, ...] = ()  # which of the text's placeholders those are; a client may have written others

    @cached_property
    def data(self) -> bytes:
        return self.text.encode()

    def with_text(self, text: str) -> "Message":
        if text == self.text:
            return self
        content = text if isinstance(self.original.get("content"), str) else [text_part(text)]
        return replace(self, text=text, original={**self.original, "content": content})

    def parts(self) -> list[dict[str, Any]]:
        """The content with its attachments in their places, or last if the text has lost those."""
        found = [match.span() for match in _PLACEHOLDERS.finditer(self.text)] if self.attachments else []
        gaps, texts = [found[place] for place in self.places if place < len(found)], []
        for (_, begin), (end, _) in pairwise([(0, 0), *gaps, (len(self.text), 0)]):
            text = self.text[begin:end].removeprefix("\n" * (begin > 0))
            texts.append(text.removesuffix("\n" * (end < len(self.text))))
        pairs = zip_longest((text_part(text) if text else None for text in texts), self.attachments)
        return [part for pair in pairs for part in pair if part]

    def with_parts(self, parts: list[dict[str, Any]]) -> "Message":
        """Each is text or an attachment."""
        texts = [part["text"] if part["type"] == "text" else placeholder(part["type"]) for part in parts]
        counts = accumulate(len(_PLACEHOLDERS.findall(text)) for text in texts)
        attached = [(part, count - 1) for part, count in zip(parts, counts, strict=True) if part["type"] != "text"]
        message = self.with_text("\n".join(texts))
        return replace(message, attachments=tuple(it for it, _ in attached), places=tuple(at for _, at in attached))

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
    images: Mapping[str, Image] = field(default_factory=dict)  # by their marks

    def marks_in(self, message: Message) -> list[str]:
        return [mark for mark in MARKS.findall(message.text) if mark in self.images] if self.images else []

    def readable(self, text: str, stand_in: str = "[image]") -> str:
        """Of its messages, with words for the marks."""
        return text.translate(dict.fromkeys(map(ord, self.images), stand_in)) if self.images else text

    def as_text(self) -> "Chat":
        """With a paragraph's end for each image."""
        messages = (it.with_text(self.readable(it.text, "\n\n")) if self.marks_in(it) else it for it in self.messages)
        return replace(self, messages=tuple(messages), images={}) if self.images else self

    def followed_by(self, message: Message) -> "Chat":
        return replace(self, messages=(*self.messages, message))

    def with_hints(self, query: str | None, required: Iterable[str] | None) -> "Chat":
        query, required = mended([query, list(required or ())])
        chat = replace(
            self, query=(query or "").strip() or None, required=tuple(filter(None, map(str.strip, required or ())))
        )
        for name, texts in (("pflash_query", [chat.query]), ("pflash_required", chat.required)):
            for text in texts:
                if text and not any(text in message.text for message in self.messages):
                    raise RequestError(f"{name} must quote the messages, but {text[:80]!r} is not in any of them")
        return chat


def parse_chat(messages: object, tools: object = None, template_options: Mapping[str, Any] | None = None) -> Chat:
    try:
        messages, tools, template_options = mended([messages, tools, dict(template_options or {})])
    except RecursionError:
        raise RequestError("the messages and tools must be JSON data, but they are nested too deeply") from None
    if not isinstance(messages, list) or not messages:
        raise RequestError("messages must be a list with at least one message")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects")
    parsed = tuple(_parse_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    return Chat(parsed, tools or None, template_options or {})


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def placeholder(kind: str) -> str:
    """What stands in a message's text for a part of another type."""
    return _PLACEHOLDER.format(ATTACHMENTS.get(kind, kind[:40]))


def no_longer_shown(name: str) -> str:
    """What stands for an attachment that has given way."""
    return f"\n[an earlier {name}, no longer shown]\n"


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
    """Raises ValueError, also for NaN and for more than 200 levels."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        return pydantic_core.from_json(mended_json(data), allow_inf_nan=False)
