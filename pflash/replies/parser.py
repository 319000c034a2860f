"""Splits a reply, as it is generated, into reasoning, text and tool calls. What is not a call stays text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from pflash.prompt.dialect import CallFormat, Dialect
from pflash.replies.formats.bare_json_calls import BareJsonCalls
from pflash.replies.formats.gemma_calls import GemmaCalls
from pflash.replies.formats.json_calls import JsonCalls
from pflash.replies.formats.reader import CallReader
from pflash.replies.formats.xml_calls import XmlCalls
from pflash.replies.quotes import Quote, Quotes
from pflash.replies.scanner import Scanner, Step
from pflash.replies.schemas import Parameters, Schema

Kind = Literal["reasoning", "text", "call", "arguments"]

_READERS: dict[CallFormat | None, type[CallReader]] = {
    "json": JsonCalls,
    "xml": XmlCalls,
    "bare_json": BareJsonCalls,
    "gemma4": GemmaCalls,
}


@dataclass(frozen=True)
class Piece:
    kind: Kind  # a call's text is its name, and the arguments after it join up to a JSON object
    text: str


class ReplyParser:
    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        opens_thinking: bool = False,
        reserved: Collection[str] = (),
        is_formatted: bool = False,
        begun: str = "",
        is_strict: bool = False,
    ) -> None:
        """`tools` has each name's schema. `opens_thinking` if the prompt ended inside the reasoning. The `reserved`
        tags count only as tokens of their own. Text that `is_formatted` follows a grammar, and has no calls in it.
        `begun` is text that the reply continues. If it `is_strict`, calls in an open quote count only at its end, which
        steering can refuse."""
        self.is_thinking, self.is_past_reasoning, self.finished_calls = opens_thinking, False, 0
        self.doubtful_calls: list[str] = []  # in a quote that is still open: they count if the reply ends now
        self._thinks, self._thinking = dialect.thinks, dialect.thinking_tags
        self._is_formatted, self._is_strict = is_formatted, is_strict
        # Gemma 4 may open its channel again after some text, or close it once too often.
        self.may_think_again = dialect.thinks and dialect.thinks_in_channel and not is_formatted
        self._tools = {name: Parameters(schema) for name, schema in tools.items()}
        self._scanner = Scanner(reserved)
        self._reader = _READERS.get(dialect.call_format, BareJsonCalls)(self._scanner, self._tools, self._add_call)
        self._reads_calls = bool(tools and dialect.call_format)
        self._openers = self._reader.openers if self._reads_calls else ()
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # held back, because white space around markup is not part of the text
        self._looked_ahead: dict[str, tuple[int, bool]] = {}  # for each closer: how far, and whether it was missing
        self._steps = self._reply(begun)

    def feed(self, text: str, is_reserved: bool = False) -> list[Piece]:
        self._scanner.extend(text, is_reserved)
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, truncated: bool) -> list[Piece]:
        """Arguments that were cut off stay invalid JSON: half of a file must not look like a whole one."""
        self._scanner.ended, self._scanner.truncated = True, truncated
        return self.feed("")

    def call_begun_after(self, place: int) -> tuple[int, str] | None:
        """The place of the latest call, if it is later, and the reply from inside that call's opening tag on."""
        body = self._reader.body
        return (body, self._reader.begun()) if body is not None and body > place else None

    def _reply(self, begun: str) -> Step[None]:
        scanner, tags = self._scanner, self._thinking
        if self._thinks and not self.is_thinking:
            self.is_thinking = bool((yield from scanner.accept(tags.opening))) and scanner.is_real(tags.opening)
            scanner.position *= self.is_thinking
            if self.is_thinking and tags.label:
                yield from scanner.take(tags.label.strip())
        if self.is_thinking:
            yield from self._reasoning()
            if not self._is_formatted:
                yield from scanner.skip_space()
            elif tags.gap:
                yield from scanner.take(tags.gap, tags.gap[0])
        self.is_past_reasoning = True
        if self._reads_calls and (self._is_formatted or not self._openers):
            yield from self._leading_calls()
            self._openers = ()
        yield from self._prose("text", begun)
        self._add("text", "".join(self._space))

    def _reasoning(self) -> Step[None]:
        self.is_thinking, held, self._space = True, self._space, []
        yield from self._scanner.skip_space()
        yield from self._prose("reasoning")
        self.is_thinking, self._space = False, held

    def _leading_calls(self) -> Step[None]:
        while True:
            start, opener = self._scanner.position, (yield from self._scanner.accept(*self._openers))
            if (self._openers and not opener) or not (yield from self._call(opener or "")):
                self._scanner.position = start
                return

    def _prose(self, kind: Kind, begun: str = "") -> Step[None]:
        scanner, quotes, start = self._scanner, Quotes(), self._scanner.position
        opening, closing = self._thinking.opening, self._thinking.closing
        tags = (closing,) if kind == "reasoning" else (opening, closing) * self.may_think_again
        while marker := (yield from scanner.until((*self._openers, *tags), lambda text: self._write(kind, text))):
            if marker == closing and kind == "reasoning":
                if scanner.is_real(marker):
                    return
                self._write(kind, marker)
                continue
            quote, begun = quotes.after(begun + scanner.since(start)[: -len(marker)]), ""
            if marker in tags:
                yield from self._late_tag(marker, is_shown=bool(quote) or not scanner.is_real(marker))
                start = scanner.position
                continue
            if not scanner.is_real(marker):
                quote = Quote(is_certain=True)
            elif kind == "reasoning" and not (quote and quote.is_certain):
                quote = Quote()
            is_call = yield from self._quoted_calls(kind, marker, quote) if quote else self._call(marker)
            if is_call:
                quotes = Quotes()
            elif not quote:
                self._write(kind, marker)
            start = scanner.position

    def _late_tag(self, tag: str, is_shown: bool) -> Step[None]:
        if not is_shown and tag == self._thinking.closing:
            return
        if not is_shown and (yield from self._scanner.take(self._thinking.label.strip())):
            yield from self._reasoning()
        else:
            self._write("text", tag)

    def _call(self, opener: str) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.position
        if (outcome := (yield from self._reader.read(opener))) == "none":
            scanner.position = start
            return False
        self.finished_calls += outcome != "cut"
        yield from self._reader.close()
        yield from scanner.skip_space()
        return True

    def _quoted_calls(self, kind: Kind, opener: str, quote: Quote) -> Step[bool]:
        """They are text, unless they are whole and the quote turns out never to have been closed."""
        scanner, calls = self._scanner, list[Piece]()
        start = end = scanner.position - len(opener)
        while True:
            pieces = yield from self._whole_call(opener)
            end = scanner.position if pieces or not calls else end
            calls += pieces
            if not pieces or quote.is_certain:
                break
            opener = (yield from scanner.accept(*self._openers)) or ""
            if not (opener and scanner.is_real(opener)):
                break
        scanner.position = end
        are_real = bool(calls) and not quote.is_certain and (yield from self._is_left_open(quote))
        self.doubtful_calls = []
        if not are_real:
            self._write(kind, scanner.since(start))
            return False
        self._space = []
        self._pieces += calls
        self.finished_calls += sum(piece.kind == "call" for piece in calls)
        yield from scanner.skip_space()
        return True

    def _whole_call(self, opener: str) -> Step[list[Piece]]:
        """Reads no further than the next opener, lest half of an example and a real call after it pass for one."""
        scanner, reader, start = self._scanner, self._reader, self._scanner.position - len(opener)
        if not (yield from reader.begins(opener)):
            return []
        begun, pieces = scanner.position, list[Piece]()
        marker = yield from scanner.until((*reader.closers, *reader.openers, self._thinking.closing))
        if marker not in reader.closers:
            scanner.position -= len(marker or "")
        alone = scanner.alone_since(start)
        alone.position = len(opener)
        trial = type(reader)(alone, self._tools, lambda kind, text: pieces.append(Piece(kind, text)))
        if (yield from trial.read(opener)) != "whole":
            scanner.position = begun
            return []
        self.doubtful_calls.append(alone.since(trial.body or 0))
        scanner.position = start + alone.position
        yield from reader.close()
        return [piece for piece in pieces if piece.text]

    def _is_left_open(self, quote: Quote) -> Step[bool]:
        scanner, start = self._scanner, self._scanner.position
        if quote.closer is None or self._is_strict:
            is_open = not (yield from scanner.skip_space()) and not scanner.truncated
        else:
            end, is_open = self._looked_ahead.get(quote.closer, (-1, False))
            if start >= end:
                ends = (quote.closer,) if quote.closer.endswith(">") else (quote.closer, "\n\n")
                found = yield from scanner.until(ends)
                is_open = found != quote.closer and not (found is None and scanner.truncated)
                self._looked_ahead[quote.closer] = scanner.position, is_open
        scanner.position = start
        return is_open

    def _write(self, kind: Kind, text: str) -> None:
        visible = text.rstrip() if self._openers or kind == "reasoning" else text
        if visible:
            self._add(kind, "".join(self._space) + visible)
            self._space = []
        self._space.append(text[len(visible) :])

    def _add_call(self, kind: Kind, text: str) -> None:
        self._space = []
        self._add(kind, text)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))
