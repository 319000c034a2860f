"""Takes the tags of `pflash.prompt.quoting` out of a reply."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from luce_server.exchange import Event, Relayed
from pflash.prompt.quoting import Unquoter
from pflash.replies.parser import Kind, Piece


class ReplyUnquoter:
    def __init__(self) -> None:
        self._kind: Kind = "text"
        self._pieces = Unquoter()
        self._relayed = defaultdict[tuple[Any, ...], Unquoter](Unquoter)  # by choice and field

    def take(self, event: Event) -> Iterator[Event]:
        is_piece = isinstance(event, Piece) and event.kind != "call"
        if not (isinstance(event, Piece) and event.kind == self._kind) and (rest := self._pieces.take("", True)):
            yield Piece(self._kind, rest)
        if isinstance(event, Piece) and is_piece:
            self._kind = event.kind
            event = Piece(event.kind, self._pieces.take(event.text))
        elif isinstance(event, Relayed):
            for choice in event.body.get("choices") or ():
                self._in_place(choice)
        yield event

    def _in_place(self, choice: dict[str, Any]) -> None:
        message, index = choice.get("delta") or choice.get("message") or {}, choice.get("index")
        is_last = bool(choice.get("finish_reason"))
        for name in ("content", "reasoning_content", "reasoning"):
            text = message.get(name) or ""
            if isinstance(text, str) and (plain := self._relayed[index, name].take(text, is_last)) != text:
                message[name] = plain
                choice["message" if "message" in choice else "delta"] = message
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            if isinstance(function.get("arguments"), str):  # they end with a brace, so nothing stays held
                function["arguments"] = self._relayed[index, call.get("index")].take(function["arguments"])
