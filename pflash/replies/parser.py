"""Splits a reply, as it is generated, into reasoning, text and tool calls. What is not a call stays text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pflash.prompt.chat import as_json, as_object, parse_json
from pflash.prompt.dialect import CallFormat, Dialect
from pflash.replies.scanner import Scanner, Step
from pflash.replies.schemas import allowed_types, typed_value

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION, _PARAMETER = "<function=", "</function>", "<parameter="
_FORGOTTEN_END = f"\n{_END_FUNCTION}\n{END_CALL}"
_VALUE_ENDS = ("\n</parameter>", "</parameter>", _FORGOTTEN_END)

Kind = Literal["reasoning", "text", "call", "arguments"]


@dataclass(frozen=True)
class Piece:
    kind: Kind  # a call's text is its name, and the arguments after it join up to a JSON object
    text: str


class ReplyParser:
    def __init__(self, dialect: Dialect, tools: Mapping[str, Mapping[str, Any]], opens_thinking: bool = False) -> None:
        """`tools` has each name's schema. `opens_thinking` if the prompt ended inside the reasoning."""
        self.is_thinking, self.finished_calls = opens_thinking, 0
        self._thinks, self._tools = dialect.thinks, tools
        self._format: CallFormat | None = dialect.call_format if tools else None
        self._openers = {"json": (CALL,), "xml": (CALL, _FUNCTION)}.get(self._format or "", ())
        self._scanner, self._truncated = Scanner(), False
        self._pieces: list[Piece] = []
        self._space = ""  # held back, because white space around markup is not part of the text
        self._steps = self._reply()

    def feed(self, text: str) -> list[Piece]:
        self._scanner.text += text
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, truncated: bool) -> list[Piece]:
        """Arguments that were cut off stay invalid JSON: half of a file must not look like a whole one."""
        self._scanner.ended, self._truncated = True, truncated
        return self.feed("")

    def _reply(self) -> Step[None]:
        scanner = self._scanner
        if self.is_thinking or (self._thinks and (yield from scanner.accept(THINK))):
            self.is_thinking = True
            yield from self._reasoning()
            self.is_thinking, self._space = False, ""
            yield from scanner.skip_space()
        while self._format == "bare_json" and (yield from self._attempt(self._json_call(must_be_declared=True))):
            yield from scanner.accept(";")
            yield from scanner.skip_space()
        while opener := (yield from scanner.until(self._openers, self._write_text)):
            if not (yield from self._attempt(self._tagged_call(opener))):
                self._write_text(opener)
        self._add("text", self._space)

    def _reasoning(self) -> Step[None]:
        scanner = self._scanner
        yield from scanner.skip_space()
        while (yield from scanner.until((END_THINK, *self._openers[:1]), self._write_reasoning)) == CALL:
            # Only if the reasoning is never closed was this a call, and not a thought about one.
            start = scanner.position
            is_call = (yield from scanner.peek(_FUNCTION, "{")) and not (yield from scanner.until((END_THINK,)))
            scanner.position = start
            if is_call and not self._truncated:
                scanner.position -= len(CALL)
                return
            self._write_reasoning(CALL)

    def _attempt(self, call: Step[bool]) -> Step[bool]:
        """A call that fails has added nothing."""
        start = self._scanner.position
        if not (yield from call):
            self._scanner.position = start
            return False
        return True

    def _tagged_call(self, opener: str) -> Step[bool]:
        scanner = self._scanner
        if opener == _FUNCTION or (yield from scanner.accept(_FUNCTION)):
            is_call = yield from self._xml_call(must_be_declared=opener == _FUNCTION)
        else:
            is_call = yield from self._json_call(must_be_declared=False)
        if is_call:
            yield from scanner.accept(END_CALL)
            yield from scanner.skip_space()
        return is_call

    def _json_call(self, must_be_declared: bool) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.position
        if not (yield from scanner.peek("{")):
            return False
        name = yield from self._json_heading()
        if self._is_name(name, must_be_declared):
            self._open_call(name)
            if (yield from scanner.json_value(lambda text: self._add("arguments", text))):
                if (yield from scanner.accept(",", "}")) == ",":
                    yield from scanner.until(("}",))
                self.finished_calls += 1
            return True

        scanner.position = start  # keys in another order, or arguments that are no object
        yield from scanner.json_value()
        call = as_object(scanner.since(start))
        if call is None or not self._is_name(call.get("name"), must_be_declared):
            return False
        if (arguments := as_object(call.get("arguments", call.get("parameters")) or {})) is None:
            return False
        self._open_call(call["name"])
        self._add("arguments", as_json(arguments))
        self.finished_calls += 1
        return True

    def _json_heading(self) -> Step[Any]:
        """The name, if the call begins in the usual way, so that its arguments can be passed on as they come."""
        scanner = self._scanner
        for literal in ("{", '"name"', ":"):
            if not (yield from scanner.accept(literal)):
                return None
        start = scanner.position
        if not (yield from scanner.peek('"')) or not (yield from scanner.json_value()):
            return None
        name = _parsed(scanner.since(start))
        for literals in ((",",), ('"arguments"', '"parameters"'), (":",)):
            if not (yield from scanner.accept(*literals)):
                return None
        return name if (yield from scanner.peek("{")) else None

    def _xml_call(self, must_be_declared: bool) -> Step[bool]:
        scanner = self._scanner
        name = yield from self._xml_name()
        if name is None or not self._is_name(name, must_be_declared):
            return False
        self._open_call(name)
        self._add("arguments", "{")
        separator = ""
        while (yield from scanner.accept(_PARAMETER)) and (key := (yield from self._xml_name())) is not None:
            self._add("arguments", f"{separator}{as_json(key)}: ")
            separator = ", "
            if not (yield from self._xml_value(allowed_types(self._tools.get(name, {}), key))):
                return True
        if (yield from scanner.accept(_END_FUNCTION)) or not self._truncated:
            self._add("arguments", "}")
            self.finished_calls += 1
        return True

    def _xml_name(self) -> Step[str | None]:
        parts: list[str] = []
        return "".join(parts).strip() if (yield from self._scanner.until((">", "\n"), parts.append)) == ">" else None

    def _xml_value(self, types: set[str]) -> Step[bool]:
        scanner, parts, is_text = self._scanner, list[str](), types == {"string"}
        sink = (lambda text: self._add("arguments", as_json(text)[1:-1])) if is_text else parts.append
        self._add("arguments", '"' * is_text)
        if (yield from scanner.has_more()) and scanner.text[scanner.position] == "\n":
            scanner.position += 1
        while (end := (yield from scanner.until(_VALUE_ENDS, sink))) not in (None, _FORGOTTEN_END):
            start = scanner.position
            yield from scanner.skip_space()
            is_last = not (yield from scanner.has_more())
            scanner.position = start
            if is_last or (yield from scanner.peek(_PARAMETER, _END_FUNCTION, END_CALL)):
                break
            sink(end or "")  # the value itself has such a tag
        if end == _FORGOTTEN_END:
            scanner.position -= len(end)
        if end:
            self._add("arguments", '"' if is_text else as_json(typed_value("".join(parts), types)))
        return end is not None

    def _is_name(self, name: object, must_be_declared: bool) -> bool:
        return isinstance(name, str) and (name in self._tools if must_be_declared else bool(name))

    def _open_call(self, name: str) -> None:
        self._space = ""
        self._add("call", name)

    def _write_text(self, text: str) -> None:
        (self._write if self._openers else self._add)("text", text)

    def _write_reasoning(self, text: str) -> None:
        self._write("reasoning", text)

    def _write(self, kind: Kind, text: str) -> None:
        text = self._space + text
        self._add(kind, visible := text.rstrip())
        self._space = text[len(visible) :]

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return None
