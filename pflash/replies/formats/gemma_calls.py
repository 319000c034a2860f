"""`<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`

Keys are bare, and strings have no escapes. A slip that can mean only one thing is read as it was meant. After any
other, the arguments stay invalid, since a part of a command must not pass for all of it.
"""

import re

from pflash.prompt.chat import as_json, parse_json
from pflash.prompt.tags import CALL_LABEL, GEMMA_CALLS, STRING_MARK
from pflash.replies.formats.reader import CallReader, Outcome
from pflash.replies.scanner import Sink, Step
from pflash.replies.schemas import Declared
from pflash.replies.values import typed_value

_BLANKS = " \t\r\n"
_CLOSERS = {"{": "}", "[": "]"}
_OPENERS = (STRING_MARK, '"', "'", *_CLOSERS)
_REST_OF_KEY = re.compile(r"(?P<rest>[^\s:]+(?::[^\s:]+)*):(?P<value>|true|false|null|-?[\d.]+)")


class GemmaCalls(CallReader):
    openers = (GEMMA_CALLS.opening,)
    closers = (GEMMA_CALLS.closing,)

    def begins(self, opener: str) -> Step[bool]:
        return bool((yield from self._scanner.accept(CALL_LABEL)))

    def read(self, opener: str) -> Step[Outcome]:
        scanner = self._scanner
        is_sure = yield from self.begins(opener)
        yield from scanner.skip_space()
        start = scanner.position
        if is_sure:
            self.body = start
        name, _ = yield from self._up_to("{", "<", *_BLANKS)
        mark = yield from scanner.accept("{", GEMMA_CALLS.closing)
        if not (name and mark and (is_sure or name in self._tools)):
            return "none"
        self.body = start
        self._add("call", name)
        self._write("{")
        scanner.position -= len(mark) * (mark != "{")
        if (outcome := (yield from self._members(name))) == "cut":
            yield from self._up_to(*GEMMA_CALLS)
        return outcome

    def close(self) -> Step[None]:
        while (yield from self._scanner.accept("}", GEMMA_CALLS.closing)):
            pass

    def _members(self, tool: str) -> Step[Outcome]:
        """Of the arguments and of all within them, without recursion."""
        scanner, awaited, is_first = self._scanner, ["}"], True
        while awaited:
            mark = yield from scanner.accept(",", "}", "]", *GEMMA_CALLS)
            if mark == awaited[-1]:
                self._write(awaited.pop())
                is_first = False
            elif mark in GEMMA_CALLS:
                scanner.position -= len(mark or "")
                if mark == GEMMA_CALLS.opening:
                    return "cut"
                self._write("".join(reversed(awaited)))
                return "untidy"
            elif mark != ",":
                if mark or not (yield from scanner.skip_space()):
                    return "cut"
                self._write("" if is_first else ", ")
                if awaited[-1] == "}" and not (yield from self._key(tool if len(awaited) == 1 else None)):
                    return "cut"
                if (opener := (yield from self._value())) is None:
                    return "cut"
                if is_first := opener in _CLOSERS:
                    awaited.append(_CLOSERS[opener])
        return "whole"

    def _key(self, tool: str | None) -> Step[bool]:
        """`tool` if it is the name of one of its parameters."""
        scanner, parts = self._scanner, list[str]()
        if quote := (yield from scanner.take(STRING_MARK, '"', "'")):
            if not (yield from self._string(quote, parts.append)) or not (yield from scanner.accept(":")):
                return False
            key = "".join(parts)
        else:
            key, mark = yield from self._up_to(":", ",", "{", "}", STRING_MARK, *GEMMA_CALLS)
            if mark != ":" or not (key := key.strip(_BLANKS)):
                return False
            scanner.position += 1
            key += yield from self._rest_of_key(key, tool)
        self._write(f"{as_json(key)}: ")
        return True

    def _rest_of_key(self, key: str, tool: str | None) -> Step[str]:
        """Templates leave `xml:lang` bare too. A colon is the key's if a value opens after it, or the tool says so."""
        scanner = self._scanner
        text, mark = yield from scanner.peek(self._up_to(*_OPENERS, ",", "}", *GEMMA_CALLS))
        if not (found := _REST_OF_KEY.fullmatch(text)):
            return ""
        is_declared = tool in self._tools and f"{key}:{found['rest']}" in self._tools[tool or ""]
        if not (is_declared or (mark in _OPENERS and not found["value"])):
            return ""
        scanner.position += len(found["rest"].encode()) + 1
        return ":" + found["rest"]

    def _value(self) -> Step[str | None]:
        """Passes a string, a bare word or an opening bracket. Returns what it opened with, or None if it is broken."""
        if not (opener := (yield from self._scanner.accept(*_OPENERS))):
            word, mark = yield from self._up_to(*_OPENERS, ",", "}", "]", *GEMMA_CALLS)
            if mark not in (",", "}", "]", GEMMA_CALLS.closing) or not (word := word.strip(_BLANKS)):
                return None
            self._write(as_json(typed_value(word, Declared())))
        elif opener in _CLOSERS:
            self._write(opener)
        else:
            self._write('"')
            if not (yield from self._string(opener, lambda text: self._write(as_json(text)[1:-1]))):
                return None
            self._write('"')
        return opener or ""

    def _string(self, quote: str, sink: Sink) -> Step[bool]:
        """Between ordinary quotation marks, JSON's escapes count."""
        scanner = self._scanner
        if quote == STRING_MARK:
            is_real = scanner.is_real(quote)
            while (mark := (yield from scanner.until((quote,), sink))) and is_real and not scanner.is_real(quote):
                sink(mark)
            return bool(mark)
        start = scanner.position
        while (mark := (yield from scanner.until((quote, "\\")))) == "\\":
            yield from scanner.take(quote, "\\")
        if not mark:
            return False
        escapes = {'"': '\\"', "\\'": "'", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
        text = re.sub(r'\\.|["\n\r\t]', lambda found: escapes.get(found[0], found[0]), scanner.since(start)[:-1])
        try:
            sink(parse_json(f'"{text}"'))
        except ValueError:
            return False
        return True

    def _up_to(self, *marks: str) -> Step[tuple[str, str | None]]:
        """The text before the first mark, and that mark, which is not passed."""
        start = self._scanner.position
        mark = yield from self._scanner.until(marks)
        self._scanner.position -= len(mark or "")
        return self._scanner.since(start), mark

    def _write(self, text: str) -> None:
        self._add("arguments", text)
