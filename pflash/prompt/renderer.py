"""Renders a chat and works out, for any template, which text came from where.

Marker characters that the chat does not contain go through the template with the client's strings, and are taken out
again. One breaks up every reserved-token string that a client typed, so that it stays plain text. Two more bracket
each message's content.
"""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any

from pflash.errors import RequestError
from pflash.models.tokenizer import UNBOUNDED, Bounds, Tokenizer
from pflash.prompt.chat import Chat, Message
from pflash.prompt.images import PlacedImage
from pflash.prompt.prompt import MessageSpan, Prompt, Rendering, Span
from pflash.prompt.tags import CHANNEL, THINKING
from pflash.prompt.template import ChatTemplate

_MARKER_CODES = (range(0xFDD0, 0xFDF0), range(0xF0000, 0xFFFFE))  # noncharacters, then private use
_MARK_IN_BYTES = re.compile(rb"\xf4\x8f..")
_MOST_SENT = 1 << 21  # tokens


@dataclass(frozen=True)
class _Markers:
    shield: str
    opening: str  # stands on both sides of the message's number
    closing: str

    @classmethod
    def absent_from(cls, messages: list[dict[str, Any]], other_data: object) -> "_Markers":
        rest = [[message | {"content": ""} for message in messages], other_data]  # long texts are slow to escape
        try:
            text = "".join([json.dumps(rest, ensure_ascii=False), *(message["content"] for message in messages)])
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the messages and tools must be JSON data: {error}") from None
        used = set(text) if any(chr(code) in text for code in _MARKER_CODES[0][:3]) else set()
        free = list(islice((chr(code) for code in chain(*_MARKER_CODES) if chr(code) not in used), 3))
        if len(free) < 3:
            raise RequestError("the request contains every private-use character, which cannot be rendered")
        return cls(*free)

    def remove(self, text: str) -> str:
        return re.sub(f"{self.opening}\\d+{self.opening}", "", text).replace(self.closing, "")


class Renderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._reserved = _any_of(tokenizer.reserved)
        self._controls = _any_of(tokenizer.controls)
        markup = _any_of(tokenizer.reserved.keys() - tokenizer.controls)
        self._written = [re.compile(it.pattern.encode()) for it in (markup, self._reserved)]

    def prompt(self, chat: Chat, bounds: Bounds = UNBOUNDED) -> Prompt:
        return Prompt.encode(self.render_within(chat, bounds), self.tokenizer, bounds)

    def render_within(self, chat: Chat, bounds: Bounds) -> Rendering:
        self._refuse_far_too_long(chat, bounds)
        return self.render(chat)

    def with_passing_message(self, chat: Chat, bounds: Bounds = UNBOUNDED) -> Prompt:
        """The next turn will lack the last message, so the prompt is marked to part from it before that."""
        rendering = self.render(chat)
        for end in [span.content.end for span in rendering.spans if span.message < len(chat.messages) - 1][-1:]:
            rendering = replace(rendering, starts=(*(start for start in rendering.starts if start < end), end))
        return Prompt.encode(rendering, self.tokenizer, bounds)

    def continuing(self, chat: Chat, begun: Message, bounds: Bounds = UNBOUNDED) -> Prompt:
        """Ends inside one more message, where its text does."""
        end = uuid.uuid4().hex
        self.tokenizer.refuse_far_too_long([begun.text], bounds)
        self._refuse_far_too_long(Chat((begun,)), bounds)
        whole = self.render(chat.followed_by(replace(begun, text=begun.text + end)))
        if (cut := whole.text.find(end.encode())) < 0:
            raise RequestError("the model's chat template does not show the final message, so it cannot be continued")
        reserved = tuple(span for span in whole.reserved if span.end <= cut)
        spans = tuple(located for located in whole.spans if located.message < len(chat.messages))
        starts = tuple(start for start in whole.starts if start < cut)
        return Prompt.encode(Rendering(whole.text[:cut], reserved, spans, starts, whole.images), self.tokenizer, bounds)

    def verbatim(self, text: str, bounds: Bounds = UNBOUNDED) -> Prompt:
        """Without the template. The client has applied its own, so reserved strings are tokens."""
        return self.as_written(self.template.opening + text.removeprefix(self.template.opening), bounds)

    def as_written(self, text: str, bounds: Bounds = UNBOUNDED, reads_controls: bool = True) -> Prompt:
        """Markup such as <think> is always a token."""
        data, pattern = text.encode(), self._written[reads_controls]
        if sum(1 for _ in islice(pattern.finditer(data), bounds.tokens)) == bounds.tokens:  # before each takes memory
            raise bounds.overflow(bounds.tokens + 1)
        reserved = tuple(Span(*match.span()) for match in pattern.finditer(data))
        return Prompt.encode(Rendering(data, reserved, ()), self.tokenizer, bounds)

    def render(self, chat: Chat) -> Rendering:
        fields = [message.for_template() for message in chat.messages]
        markers = _Markers.absent_from(fields, [chat.tools, dict(chat.template_options)])
        tools, options = _shield([chat.tools, dict(chat.template_options)], self._reserved, markers)
        messages = [
            _shield(item, self._controls if self._has_markup(item) else self._reserved, markers) for item in fields
        ]

        plain = self.template.render(messages, tools, options)
        bracketed = self.template.render(
            [_bracket(item, n, markers) for n, item in enumerate(messages)], tools, options
        )
        # If the brackets changed what the template does, no message is located, and so nothing can be dropped.
        rendering = self._scan(bracketed if markers.remove(bracketed) == plain else plain, chat.messages, markers)
        starts = _turn_starts(rendering, self.template.generation_prompt(options).encode())
        return replace(rendering, starts=starts, images=_placed_images(rendering.text, chat))

    def _has_markup(self, message: dict[str, Any]) -> bool:
        """The model itself writes markup such as <think>, so in its own turns that stays a token. But Gemma 4's would
        end a call's string, or make the template drop the rest of the text."""
        is_raw = not self.template.dialect.thinks_in_channel or message["content"].startswith(CHANNEL.opening)
        return bool(message["role"] == "assistant" and is_raw)

    def _refuse_far_too_long(self, chat: Chat, bounds: Bounds) -> None:
        """Before rendering, which copies every text several times."""
        if len(chat.messages) > bounds.tokens:
            raise bounds.overflow(len(chat.messages))
        shown = [message.text for message in chat.messages if message.role != "assistant"]
        self.tokenizer.refuse_far_too_long(shown, bounds)
        # Templates may leave out any of the rest, so it is held to a limit that no context lowers.
        rest = [chat.tools, dict(chat.template_options), *(message.original for message in chat.messages)]
        self.tokenizer.refuse_far_too_long(_strings(rest), replace(bounds, tokens=max(bounds.tokens, _MOST_SENT)))

    def _scan(self, marked: str, messages: tuple[Message, ...], markers: _Markers) -> Rendering:
        # Each is sought by itself, since a pattern that opens with a literal skips plain text many times faster.
        opening = re.compile(f"{markers.opening}(\\d+){markers.opening}")
        found = chain(*(it.finditer(marked) for it in (opening, re.compile(markers.closing), self._reserved)))
        text = bytearray()
        reserved, spans = [], []
        position, opened = 0, None
        for match in sorted(found, key=re.Match.start):
            if match.start() < position:
                continue
            text += marked[position : match.start()].replace(markers.shield, "").encode()
            position = match.end()
            if match.re is opening:
                opened = int(match[1]), len(text)
            elif match[0] == markers.closing and opened:
                (index, begin), opened = opened, None
                message = messages[index]
                content = _content_range(message.role, message.text)
                if text[begin:] == message.text[content].encode():
                    offset = len(message.text[: content.start].encode())
                    spans.append(MessageSpan(index, message.role, Span(begin, len(text)), offset))
            elif match[0] != markers.closing:
                reserved.append(Span(len(text), len(text) + len(match[0].encode())))
                text += match[0].encode()
        text += marked[position:].replace(markers.shield, "").encode()
        return Rendering(bytes(text), tuple(reserved), tuple(spans))


def _turn_starts(rendering: Rendering, generation_prompt: bytes) -> tuple[int, ...]:
    """Turns open with the same reserved token as the reply does. After a result, Gemma 4's goes on within its turn."""
    text = rendering.text
    thought = (CHANNEL.opening + CHANNEL.label).encode()
    openings = (generation_prompt, thought, thought + CHANNEL.closing.encode())
    reply = len(text) - max(len(it) * text.endswith(it) for it in openings)
    opens_turn = (span for span in rendering.reserved if generation_prompt.startswith(text[span.begin : span.end]))
    return (*(begin for begin, _ in opens_turn if begin < reply), reply)


def _placed_images(text: bytes, chat: Chat) -> tuple[PlacedImage, ...]:
    marks = _MARK_IN_BYTES.finditer(text) if chat.images else ()
    return tuple(PlacedImage(mark.start(), image) for mark in marks if (image := chat.images.get(mark[0].decode())))


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """The longest wins. It is a tree of their beginnings, since Gemma 3 has thousands that open as HTML's tags do."""

    def branches(texts: list[str]) -> str:
        groups = (list(group) for _, group in groupby(texts, lambda text: text[:1]))
        return "|".join(
            f"{re.escape(first[0])}(?:{branches([it[1:] for it in (first, *others)])})" if others else re.escape(first)
            for first, *others in groups
        )

    return re.compile(branches(sorted(set(strings), reverse=True)) or "(?!)")


def _strings(value: Any) -> list[str]:
    found, unread = [], [value]
    while unread:
        if isinstance(item := unread.pop(), str):
            found.append(item)
        elif isinstance(item, dict | list):
            unread += [*item, *item.values()] if isinstance(item, dict) else item
    return found


def _shield(value: Any, reserved: re.Pattern[str], markers: _Markers) -> Any:
    if isinstance(value, str):
        return reserved.sub(lambda match: markers.shield.join(match[0]), value)
    if isinstance(value, dict):
        return {_shield(key, reserved, markers): _shield(item, reserved, markers) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shield(item, reserved, markers) for item in value]
    return value


def _content_range(role: str, text: str) -> slice:
    """The part of a message that templates pass through as it is: they trim it, and move or drop reasoning."""
    tags = CHANNEL if text.startswith(CHANNEL.opening) else THINKING
    tail = text.rpartition(tags.closing)[2] if role == "assistant" else text
    begin = len(text) - len(tail.lstrip())
    return slice(begin, begin + len(tail.strip()))


def _bracket(message: dict[str, Any], index: int, markers: _Markers) -> dict[str, Any]:
    text = message["content"]
    content = _content_range(message["role"], text)
    if not text[content]:
        return message
    inner = f"{markers.opening}{index}{markers.opening}{text[content]}{markers.closing}"
    return message | {"content": text[: content.start] + inner + text[content.stop :]}
