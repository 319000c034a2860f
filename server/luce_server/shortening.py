"""Tells a client that its reply was made from shortened text."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from luce_server.exchange import Call, Event, Finished, Relayed, Request
from pflash.compression.pipeline import Prepared
from pflash.prompt.chat import Message
from pflash.prompt.quoting import Unquoter
from pflash.replies.parser import Piece

KEPT_HEADER = "X-PFlash-Kept"
PENDING = "pending"  # its value, in a stream that had to open before the prompt was prepared

_NOTICE = "(The server shortened this conversation: the model read {}% of it.)"
_SENT_BACK = re.compile(r"(?:\r?\n){0,2}" + re.escape(_NOTICE).replace(r"\{\}", r"\d\d?"))


def kept_share(prepared: Prepared) -> float | None:
    """None if nothing was left out. Notes and recalled text count as served, so rounding alone could give 1."""
    if prepared.served.view.is_raw:
        return None
    return min(0.99, max(0.01, round(len(prepared.served.prompt) / max(1, prepared.raw_tokens), 2)))


def how_served(prepared: Prepared) -> dict[str, Any]:
    share = kept_share(prepared)
    way = "shortened" if share else "whole" if prepared.abandoned is None else "caught_up"
    omitted = {"omitted_images": prepared.omitted_images} if prepared.omitted_images else {}
    return {"served_as": way, "kept_share": share or 1.0} | omitted


def kept_spans(prepared: Prepared, is_quoted: bool) -> list[dict[str, Any]]:
    """Spans carry their text, because offsets would be into the messages as we rewrote them, which no client has."""
    listed = []
    for index, stretches in prepared.reasons.items():
        if any(it.state != "kept" for it in stretches):
            message, unquoter, spans = prepared.chat.messages[index], Unquoter(), []
            for it in stretches:
                text = prepared.chat.readable(message.data[it.begin : it.end].decode(errors="replace"))
                text = unquoter.take(text, it is stretches[-1]) if is_quoted else text
                spans.append({"state": it.state, "reason": it.reason, "text": text})
            listed.append({"message": index, "role": message.role, "spans": spans})
    return listed


def without_notices(request: Request) -> Request:
    def plain(message: Message) -> Message:
        has_one = message.role == "assistant" and _NOTICE[:20] in message.text
        return message.with_text(_SENT_BACK.sub("", message.text)) if has_one else message

    chat = replace(request.chat, messages=tuple(map(plain, request.chat.messages)))
    return replace(request, chat=chat, continued=request.continued and plain(request.continued))


class Notice:
    """Ends a reply with one line, unless a program will read it: a completion, a set format or a call."""

    def __init__(self, request: Request, prepared: Prepared, is_wanted: bool) -> None:
        share = kept_share(prepared)
        is_due = is_wanted and not (request.verbatim or request.shape.is_formatted)
        self._line = "\n\n" + _NOTICE.format(round(100 * share)) if is_due and share else ""
        self._calling: set[int] = set()  # the choices that have a call

    def take(self, event: Event) -> Iterator[Event]:
        if isinstance(event, Call):
            self._calling.add(0)
        elif isinstance(event, Finished) and self._line and not self._calling:
            yield Piece("text", self._line)  # a protocol that is relaying passes it over
        elif isinstance(event, Relayed) and self._line:
            for choice in event.body.get("choices") or ():
                self._in_place(choice)
        yield event

    def _in_place(self, choice: dict[str, Any]) -> None:
        key, index = "message" if "message" in choice else "delta", choice.get("index") or 0
        message = choice.get(key) or {}
        if message.get("tool_calls") or message.get("function_call"):
            self._calling.add(index)
        text = message.get("content") or ""
        if choice.get("finish_reason") and index not in self._calling and isinstance(text, str):
            choice[key] = message | {"content": text + self._line}
