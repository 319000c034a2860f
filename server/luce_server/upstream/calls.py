"""Puts an upstream's deltas in the order that our protocols need: one call at a time, with nothing inside it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import pydantic_core

from luce_server.exchange import Call, new_id
from luce_server.upstream.connection import Json, broken
from pflash.prompt.chat import as_json, as_object
from pflash.replies.parser import Piece


@dataclass
class _Gathered:
    id: str
    name: str = ""
    parts: list[str] = field(default_factory=list)  # of the arguments
    is_sent: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.parts)

    @property
    def is_whole(self) -> bool:
        return as_object(self.arguments) is not None

    @property
    def breaks_off(self) -> bool:
        try:
            pydantic_core.from_json(self.arguments or "{}")
        except ValueError as error:
            return "EOF" in str(error)
        return False


class CallOrder:
    """One call streams at a time. What arrives while it is unfinished waits, at the longest until the reply ends."""

    def __init__(self, streams: bool, parallel: bool) -> None:
        self._streams, self._parallel = streams, parallel
        self._calls: list[_Gathered] = []
        self._by_key: dict[object, _Gathered] = {}  # by index, and by id
        self._waiting: list[Piece | _Gathered] = []
        self._open: _Gathered | None = None

    def __bool__(self) -> bool:
        return bool(self._calls)

    @property
    def breaks_off(self) -> bool:
        return any(call.breaks_off for call in self._calls)

    def add_text(self, piece: Piece) -> Iterator[Piece]:
        if self._calls:
            self._waiting.append(piece)
        else:
            yield piece

    def add_call(self, delta: Json) -> Iterator[Piece]:
        function = delta.get("function") or {}
        name, arguments = str(function.get("name") or ""), function.get("arguments")
        text = arguments if isinstance(arguments, str) else "" if arguments is None else as_json(arguments)
        call = self._call_of(delta.get("index"), str(delta.get("id") or ""), name, text)
        if name != call.name:  # some servers repeat it, and some send it in parts
            if name and call.is_sent:
                raise broken("renames a tool call")
            call.name += name
        if not (text if call.parts else text.strip()):
            return
        call.parts.append(text)
        if call is self._open:
            yield Piece("arguments", text)
        elif call.is_sent and text.strip():
            raise broken("adds to a tool call that was complete")
        elif len(call.parts) == 1 and self._may_open(call):
            yield from self._release()
            self._open = call

    def finish(self, is_cut: bool, shows_half: bool) -> Iterator[Piece]:
        """Nothing follows half a call, since that would mark it as complete."""
        if is_cut:
            if self._open and not self._open.is_whole:
                return
            halves = (n for n, item in enumerate(self._waiting) if isinstance(item, _Gathered) and not item.is_whole)
            if (first := next(halves, None)) is not None:
                half = self._waiting[first]
                del self._waiting[first + (shows_half and isinstance(half, _Gathered) and bool(half.parts)) :]
        yield from self._release()

    def _call_of(self, index: object, given_id: str, name: str, text: str) -> _Gathered:
        """Servers may leave out the index or the id, or give every call the same one."""
        call = self._by_key.get(index) if index is not None else self._by_key.get(given_id)
        if call is None and index is None and not (given_id and name):
            call = self._calls[-1] if self._calls else None
        if call and name and call.name:
            has_other_id = bool(given_id) and self._by_key.get(given_id) is not call
            if has_other_id or (text.lstrip().startswith("{") and call.is_whole):
                call = None
        if call is None:
            call = _Gathered(given_id if given_id and given_id not in self._by_key else new_id("call_"))
            self._waiting += [call] if self._parallel or not self._calls else []
            self._calls.append(call)
        self._by_key |= {key: call for key in (index, given_id) if key not in (None, "")}
        return call

    def _may_open(self, call: _Gathered) -> bool:
        held = [item for item in self._waiting if isinstance(item, _Gathered)]
        is_next = len(held) == 1 and self._waiting[-1] is call
        return self._streams and is_next and bool(call.name) and (self._open is None or self._open.is_whole)

    def _release(self) -> Iterator[Piece]:
        waiting, self._waiting = self._waiting, []
        for item in waiting:
            if isinstance(item, Piece):
                yield item
                continue
            if not item.name:
                raise broken("has a tool call without a name")
            item.is_sent = True
            yield from (Call("call", item.name, item.id), Piece("arguments", item.arguments or "{}"))
