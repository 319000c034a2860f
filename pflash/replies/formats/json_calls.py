"""`<tool_call>{"name": …, "arguments": …}</tool_call>`"""

from typing import Any

from pflash.prompt.chat import as_json, as_object, parse_json
from pflash.prompt.tags import CALL, END_CALL
from pflash.replies.formats.reader import CallReader, Outcome
from pflash.replies.scanner import Sink, Step

_MARKS, _STRING_MARKS = tuple('"{}[]<\\'), tuple('"\\\n\r\t')


class JsonCalls(CallReader):
    openers: tuple[str, ...] = (CALL,)
    closers: tuple[str, ...] = (END_CALL,)

    def begins(self, opener: str) -> Step[bool]:
        return bool((yield from self._scanner.accept("{")))

    def read(self, opener: str) -> Step[Outcome]:
        scanner = self._scanner
        yield from scanner.skip_space()
        start = scanner.position
        if not (yield from self.begins(opener)):
            return "none"
        if opener:
            self.body = start
        if self._is_name(name := (yield from self._heading())):
            self.body = start
            self._add("call", name)
            if not (yield from self._value(lambda text: self._add("arguments", text))):
                return "cut"
            if (yield from scanner.accept(",", "}")) == ",":
                yield from self._value(len, depth=1)
            return "whole"

        scanner.position, parts = start, list[str]()  # keys in another order, or arguments that are no object
        yield from self._value(parts.append)
        call = as_object("".join(parts))
        if call is None or not self._is_name(call.get("name")):
            return "none"
        if (arguments := as_object(call.get("arguments", call.get("parameters")) or {})) is None:
            return "none"
        self._add("call", call["name"])
        self._add("arguments", as_json(arguments))
        return "whole"

    def close(self) -> Step[None]:
        while (yield from self._scanner.accept("}", END_CALL, END_CALL[:-1])):
            pass

    def _is_name(self, name: object) -> bool:
        return isinstance(name, str) and bool(name)

    def _heading(self) -> Step[Any]:
        """The name, if the call begins in the usual way, so that its arguments can be passed on as they come."""
        scanner, parts = self._scanner, list[str]()
        for literal in ('"name"', ":"):
            if not (yield from scanner.accept(literal)):
                return None
        if not (yield from scanner.peek(scanner.accept('"'))) or not (yield from self._value(parts.append)):
            return None
        for literals in ((",",), ('"arguments"', '"parameters"'), (":",)):
            if not (yield from scanner.accept(*literals)):
                return None
        try:
            return parse_json("".join(parts)) if (yield from scanner.peek(scanner.accept("{"))) else None
        except ValueError:
            return None

    def _value(self, sink: Sink, depth: int = 0) -> Step[bool]:
        """Passes the object or string that comes next, without checking it. False if a tag or the end cuts it short."""
        scanner, in_string = self._scanner, False
        yield from scanner.skip_space()
        while mark := (yield from scanner.until(_STRING_MARKS if in_string else _MARKS, sink)):
            if mark in "<\\" and not in_string:
                scanner.position -= 1
                return False
            sink(as_json(mark)[1:-1] if mark.isspace() else mark)  # a raw line break in a string can mean nothing else
            if mark == "\\":
                sink((yield from scanner.take('"', "\\")) or "")
            in_string ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
            if depth <= 0 and not in_string:
                return True
        return False
