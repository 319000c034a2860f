"""Puts images, audio and files back into the messages that are forwarded."""

import uuid
from collections.abc import Sequence
from itertools import count

from luce_server.upstream.connection import Json
from pflash.prompt.chat import ATTACHMENTS, Message, no_longer_shown, text_part
from pflash.prompt.dialect import Dialect
from pflash.prompt.settling import settle

_TOKENS = 1024  # of one; a guess, since only the upstream knows


def tokens_of(messages: Sequence[Message], context: int) -> int:
    return min(_TOKENS * _count(messages), context // 2)


def count_old(messages: Sequence[Message]) -> int:
    """Those that the model has replied to."""
    return _count(messages[: max((n for n, message in enumerate(messages) if message.role == "assistant"), default=0)])


def count_surplus(messages: Sequence[Message], text_tokens: int, context: int) -> int:
    """The oldest go if not all fit beside the text. They go in batches, so that most turns stay cached."""
    most = max(context // 2, context - text_tokens) // _TOKENS
    batch, excess = max(1, context // 4 // _TOKENS), max(0, _count(messages) - most)
    return min(-(-excess // batch) * batch, count_old(messages))


def settled_with(fields: list[Json], messages: Sequence[Message], left_out: int) -> list[Json]:
    """`fields` are the messages as text. Settling joins texts, so meanwhile a mark stands for each attachment."""
    mark, numbers, attached = uuid.uuid4().hex, count(), list[Json]()

    def as_text(part: Json) -> str:
        if part["type"] == "text":
            return str(part["text"])
        if next(numbers) < left_out:
            return no_longer_shown(ATTACHMENTS[part["type"]])
        attached.append(part)
        return mark

    for message, each in zip(messages, fields, strict=True):
        each |= {"content": "".join(map(as_text, message.parts()))} if message.attachments else {}
    settled, waiting = settle(fields, None, Dialect(late_system=False)), iter(attached)
    for each in settled:
        first, *others = each["content"].split(mark)
        if others:
            parts = [text_part(first), *(part for text in others for part in (next(waiting), text_part(text)))]
            each["content"] = [part for part in parts if part != text_part("")]
    return settled


def _count(messages: Sequence[Message]) -> int:
    return sum(len(message.attachments) for message in messages)
