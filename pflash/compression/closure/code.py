"""The functions, types and statements of source code, in any language that is indented as people indent it."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pflash.compression.closure.document import Document, among
from pflash.compression.closure.syntax import (
    CLOSES,
    CONTROL,
    FUNCTION,
    GROUP,
    HEAD_LENGTH,
    LABEL,
    NAME,
    OPENS,
    SQL,
    Kind,
    imported,
    kind_of,
    may_be_code,
)
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Span

_GOES_ON = re.compile(
    r"[)\]{}>]|: \w|(?:else|elif|elsif|except|finally|catch|rescue|ensure|where|then|do|end|fi|done|esac)\b(?![ ]*=)"
)
_DECORATOR = re.compile(r"@[\w.]+(?:\(|$)|#!?\[|\[[A-Z][\w.]*(?:\(.*\))?\]$|template ?<.*>$")
_RETURN_TYPE = re.compile(r"[\w:<>]+(?:[ *&]+[\w:<>]+){0,4}[ *&]*$")
_LONG_TEXT = re.compile(
    r"\"\"\"|'''|/\*|<<[-~]?[ \\]?['\"]?([A-Z_]{2,20})\b|`(?<=[(=,]`)|`(?<=[=,:n] `)(?![^`\n]{0,300}`)"
)
_DIRECTIVE = re.compile(r"#define\b|# *(?:define [A-Za-z_]\w*(?:\(|$| +\W|\s+\w+$)|include *[<\"])")
_COMMENTS = ("//", "#", "/*", "-- ")
_STATEMENTS = ("CREATE", "ALTER", "INSERT", "--")  # of SQL
_LONG_BLOCK = 80  # lines, from which a block without a name is taken apart as a class is
_LONGEST_TEXT = 40_000  # characters of a string or a comment
_LONGEST_TYPE = 50  # characters of a return type that has a line to itself
_NEAR = 3  # lines, within which a statement beside code is code
_DEEPEST = 8


@dataclass(eq=False)
class Piece:
    """Lines that are kept together. Of a container, such as a class, those are only its head."""

    first: int  # with its comment and decorators
    head: int
    end: int
    kind: Kind
    names: list[str]
    container: "Piece | None"
    block_end: int
    file: int = 0  # several files may be pasted into one message
    members: list["Piece"] = field(default_factory=list)


class Code:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.pieces: list[Piece] = []
        self.is_code = bytearray(len(document.indents))  # per line. A lone statement, such as "x = 3", may be prose too
        self._file, self._has_definitions = 0, False
        self._in_text = self._lines_in_long_text()
        self._is_prose: list[bool] = self._prose_lines().tolist()
        for begin, end in pairwise(document.part_starts):
            self._file, self._has_definitions = self._file + 1, False
            self._read(document.line_at(begin), document.line_at(end - 1), None, 0)
        for pieces in (self.pieces, self.pieces[::-1]):
            for known, piece in pairwise(pieces):
                if self.is_code[known.head] and max(piece.first - known.block_end, known.first - piece.end) <= _NEAR:
                    self.is_code[piece.first : piece.end] = b"\1" * (piece.end - piece.first)
        self._firsts = [piece.first for piece in self.pieces]
        self.definitions: dict[str, list[Piece]] = defaultdict(list)
        for piece in self.pieces:
            for name in dict.fromkeys(piece.names):
                self.definitions[name].append(piece)

    def overlapping(self, span: Span) -> Iterator[Piece]:
        first, last = self._document.line_at(span.begin), self._document.line_at(span.end - 1)
        begin, end = max(0, bisect_right(self._firsts, first) - 1), bisect_right(self._firsts, last)
        return (piece for piece in self.pieces[begin:end] if piece.end > first)

    def at(self, position: int) -> Piece | None:
        return next(self.overlapping(Span(position, position + 1)), None)

    def span(self, piece: Piece) -> Span:
        return self._document.lines(piece.first, piece.end)

    def block_end(self, head: int, limit: int) -> int:
        """After the lines that are indented under a line, and those that close it or go on with it."""
        document, in_text = self._document, self._in_text
        indents, end = document.indents, head + 1
        own = indents[head]
        for line in range(head + 1, limit):
            indent = indents[line]
            if indent > own or in_text[line] == 1:
                end = line + 1
            elif indent >= 0 and not in_text[line]:
                text = document.line(line)
                if indent == own and _GOES_ON.match(text):
                    end = line + 1
                    if CLOSES.match(text[:HEAD_LENGTH]) and not _GOES_ON.match(document.line(end)):
                        break
                elif not (text.startswith(_COMMENTS) or LABEL.match(text)) or text.startswith("#define"):
                    break
        return end

    def _read(self, line: int, limit: int, container: Piece | None, depth: int) -> None:
        document, indents = self._document, self._document.indents
        preamble = None  # the first line of the comments and decorators just passed
        gap = 0
        while line < limit:
            if indents[line] < 0:
                gap += 1
                line += 1
                continue
            if self._is_prose[line] and not container:
                line, preamble, gap = line + 1, None, 0
                continue
            text = document.line(line)[:HEAD_LENGTH]
            is_remark = self._is_remark(line, text)
            if gap > 1 or (gap and (is_remark or text[0] == "#" or document.line(line - 2)[:1] == "#")):
                preamble = None
            gap = 0
            if is_remark or _DECORATOR.match(text):
                preamble = line if preamble is None else preamble
                line = self.block_end(line, limit) if text[0] == "@" and text[-1] in "({[," else line + 1
            elif piece := self._piece(line, text, limit, container, preamble):
                self._add(piece, depth)
                line, preamble = piece.block_end, None
            else:
                is_type = len(text) < _LONGEST_TYPE and _RETURN_TYPE.match(text) and "(" in document.line(line + 1)
                line, preamble = line + 1, (line if preamble is None else preamble) if is_type else None

    def _prose_lines(self) -> Mask:
        """Those that are plainly no code, remark, decorator or return type, so that `_read` need try no pattern."""
        document = self._document
        before_bracket = np.roll(document.lines_at(document.places_of("(")), -1)
        may_lead = before_bracket & (document.lasts - document.firsts < _LONGEST_TYPE)
        may_lead |= among(document.openings(), "#@[/-") | (np.frombuffer(self._in_text, np.uint8) > 0)
        return ~(may_lead | may_be_code(document))

    def _is_remark(self, line: int, text: str) -> bool:
        return bool(self._in_text[line]) or (text.startswith(_COMMENTS) and not _DIRECTIVE.match(text))

    def _add(self, piece: Piece, depth: int) -> None:
        if piece.kind == "import" and not piece.container and self._has_definitions:
            self._file, self._has_definitions = self._file + 1, False
        self._has_definitions |= piece.kind == "function"
        piece.file = self._file
        self.pieces.append(piece)
        if piece.container:
            piece.container.members.append(piece)
        if piece.container or piece.kind != "statement" or piece.end - piece.head > 1:
            self.is_code[piece.first : piece.block_end] = b"\1" * (piece.block_end - piece.first)
        if piece.kind == "container" and depth < _DEEPEST:
            piece.end = self._head_end(piece)
            self._read(piece.end, piece.block_end, piece, depth + 1)

    def _head_end(self, piece: Piece) -> int:
        document = self._document
        lines = range(piece.head, min(piece.block_end, piece.head + 12))
        ends = (line + 1 for line in lines if document.line(line).partition(" #")[0].rstrip().endswith(("{", ":")))
        end = (
            piece.head + 1
            if OPENS.search(document.line(piece.head)[-80:].replace("(", "")) or ": &" in document.line(piece.head)
            else next(ends, piece.head + 1)
        )
        if end < piece.block_end and document.line(end).lstrip("r").startswith(('"""', "'''")):
            end += 1
            while end < piece.block_end and self._in_text[end]:
                end += 1
        return end

    def _piece(self, line: int, text: str, limit: int, container: Piece | None, preamble: int | None) -> Piece | None:
        if not (found := kind_of(self._document, line, text, container is not None)):
            return None
        kind, names = found
        document = self._document
        end = line + 1
        if text[0] == "#":
            while end < limit and document.line(end - 1).endswith("\\"):
                end += 1
        elif SQL.match(text):
            lines = range(line, min(limit, line + _LONG_BLOCK))
            ends = (at + 1 for at in lines if document.line(at).endswith(";") and self._ends_statement(at))
            end = next(ends, None) or self.block_end(line, limit)
        else:
            end = self.block_end(line, limit)
        last = document.line(end - 1)[:HEAD_LENGTH]
        if kind == "import" or GROUP.match(text):
            body = document.text[slice(*document.lines(line, end))]
            names = imported(body) if kind == "import" or text[-1] != "(" else re.findall(rf"(?m)^\s+({NAME})", body)
        elif kind == "statement" and not names and self._is_wrapper(line, end):
            kind = "container"
        elif kind == "statement" and (CONTROL.match(text) or "enum" in text.split()):
            for inner in range(line + 1, end):
                names += self._inner_names(inner)
            names += re.findall(NAME, text.partition("{")[2])
        if "typedef" in text:
            names += re.findall(NAME, last.rpartition("}")[2])[-3:]
        names = [max(re.split(r"[-$]", name), key=len) for name in names]  # a use is sought as one word
        return Piece(line if preamble is None else preamble, line, end, kind, names, container, end)

    def _ends_statement(self, line: int) -> bool:
        return self._document.indents[line + 1] < 0 or self._document.line(line + 1).upper().startswith(_STATEMENTS)

    def _is_wrapper(self, head: int, end: int) -> bool:
        """Whether a block without a name, such as an `if` around functions, is taken apart as a class is. The steps of
        a script's loop depend on each other, however many they are."""
        if not CONTROL.match(self._document.line(head)):
            return end - head > _LONG_BLOCK
        return any(FUNCTION.match(self._document.line(n)) for n in range(head, end))

    def _inner_names(self, line: int) -> list[str]:
        text = self._document.line(line)[:HEAD_LENGTH]
        found = kind_of(self._document, line, text, True) if text and not self._is_remark(line, text) else None
        kind, names = found or ("statement", [])
        return imported(text) if kind == "import" else [] if re.match(r"[\w.]+\(.*[^{]$", text) else names

    def _lines_in_long_text(self) -> bytearray:
        """Per line: 1 if it starts inside a string, 2 inside a comment. Their indentation says nothing."""
        document, text = self._document, self._document.text
        flags, position = bytearray(len(document.indents)), 0
        unclosed: dict[str, int] = {}  # where a closer was last sought in vain
        for place in document.places_of(['"""', "'''", "/*", "<<", "`"]).tolist():
            if place < position or not (match := _LONG_TEXT.match(text, place)):
                continue
            position, line = match.end(), document.line_at(match.start())
            before = text[max(document.starts[line], match.start() - 80) : match.start()]
            closer = f"\n{match[1]}" if match[1] else "*/" if match[0] == "/*" else match[0]
            if (closer == "*/" and before[-1:] not in " \t") or before.count('"') % 2 or before.count("'") % 2:
                continue
            if before.lstrip().startswith(("#", "//")) or position < unclosed.get(closer[0], 0):
                continue
            end = text.find(closer, position, min(position + _LONGEST_TEXT, document.part_around(position).end))
            if end < 0:
                unclosed[closer[0]] = position + _LONGEST_TEXT // 10
                continue
            position = end + len(closer)
            last = document.line_at(position - 1)
            flags[line + 1 : last + 1] = (b"\2" if closer == "*/" else b"\1") * (last - line)
        return flags
