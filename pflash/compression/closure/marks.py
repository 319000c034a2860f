"""Recognises the lines that open a heading, a numbered division or an item of a list."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from string import ascii_lowercase

import numpy as np

from pflash.compression.closure import numbering
from pflash.compression.closure.document import Document, among
from pflash.compression.closure.numbering import DECIMAL, FOOTNOTE, HAN_NUMBER, NAMED, ROMAN, Label
from pflash.prompt.pins import Mask

Awaited = Container[tuple[str, Label]]  # the styles and labels that would go on with a list

TITLE_RANK = 7  # of a plain line, below Markdown's six

# No mark opens with two letters, but for a Roman number. Saying so spares most lines the rest.
_MARK = re.compile(
    r"(?P<hashes>#{1,6} +|={2,6} *(?=[^=]+=+$))?(?:\*\*|__)?(?:(?![A-Za-z][a-hj-uwyz])(?:"
    rf"(?P<decimal>{DECIMAL}(?:[.)、．](?!\d)|(?=\s+[^\sa-z\d]))|[A-Z](?:\.\d{{1,3}})+\.?(?=\s))"
    rf"|(?P<capital>(?:{ROMAN}|[A-Z])[.)](?=\s)|{HAN_NUMBER}、)"
    rf"|(?P<letter>[(（](?:[a-zA-Z]|[ivx]{{2,4}}|\d{{1,2}}|{HAN_NUMBER})[)）]|(?:[a-zа-я]|[ivx]{{2,4}})[.)](?=\s))"
    rf"|(?P<footnote>(?:\.\. )?(?:{FOOTNOTE})|\[[\w -]{{1,30}}\]:)"
    r"|(?P<bullet>[-*+•‣◦–](?=\s)|[・•])))?"
)
# Most lines of a paragraph start so, and no mark does.
_RUNNING = re.compile(r"[a-zа-я]{2,}[ ,]|[^\W\d]+[:,] |[A-Z][a-z]+ [a-z]+ [a-z]|[^\W\d第제\0-\u2fff]{9}")
_RULE_SIGNS = "-=~^*#_"
_RULE = re.compile(rf"([{_RULE_SIGNS}])\1{{2,}}")
_RUN_IN = re.compile(r"\W{0,4}([^\Wa-z][^.:\n]{2,40})[.:](?:\*\*)? \S")  # as in "6. Trademarks. You may not"
_TITLE_LENGTH = 70
_SHORT_LINE, _LONG_LINE = 45, 130  # characters, between which a line may be one of a wrapped paragraph
_ENDS = tuple(".:;!?。：；！？")
_NO_TITLE_ENDS = (*_ENDS[:4], *"。：；！,，、\"”’'{}[]|>`\\")


@dataclass(eq=False)
class Division:
    first: int  # lines
    end: int
    style: str  # siblings share it
    kind: str = ""  # the word before its number, if there is one
    label: Label = ()
    rank: int = 0  # of a heading
    is_titled: bool = False  # its first line is a title, and no sentence
    title: str = ""
    recurs: bool = False  # its title heads a part of many like sections, as "Method" and "Returns" do
    parent: "Division | None" = None
    children: list["Division"] = field(default_factory=list)
    run: list["Division"] = field(default_factory=list)  # the list that it is an item of

    def ancestry(self) -> Iterator["Division"]:
        division: Division | None = self
        while division:
            yield division
            division = division.parent


def may_be_marked(document: Document) -> Mask:
    """Per line. For no other does `marked` find anything: one that opens with a small word must be underlined."""
    first, second = document.openings(), document.openings(1)
    may_be_label = among(second, ".)") | among(first, "ivx") & among(second, "ivx")
    is_underlined = np.roll(among(first, _RULE_SIGNS) & (first == second), -1)
    return np.asarray(
        (document.firsts < document.lasts) & (~among(first, ascii_lowercase) | may_be_label | is_underlined)
    )


def marked(document: Document, line: int, previous: str, follows_mark: bool, awaited: Awaited) -> Division | None:
    """The division that a line opens. Inside a wrapped paragraph, a number counts only if a list awaits it."""
    previous = "" if _RULE.fullmatch(previous) else previous
    text, opens_paragraph = document.line(line), not previous
    if not opens_paragraph and _RUNNING.match(text):
        return None
    if text[0].isdecimal() and previous[-1:].isalpha() and numbering.kind_named(previous.split()[-1]):
        return None
    is_apart = follows_mark or len(previous) < _SHORT_LINE or previous.endswith(_ENDS)
    mark = _MARK.match(text)
    assert mark is not None
    style = mark.lastgroup if mark.lastgroup != "hashes" else None
    if not (is_apart or style or mark["hashes"]):
        return None
    division = Division(line, line + 1, style or "")
    title_begins = mark.end()
    if style and style != "bullet":
        division.label = (numbering.footnote_label if style == "footnote" else numbering.label_of)(mark[style])
        division.style = _style(style, mark[style], division.label, awaited)
        if not is_apart and style != "footnote" and (division.style, division.label) not in awaited:
            return None
    elif text[0] == "*" and opens_paragraph and text.count("*") == 1 and not has_mark(document.line(line + 1)):
        division.style, division.label, style = "footnote", ("*",), "footnote"
    elif not style and (named := NAMED.match(text, mark.end())) and _is_heading(text, named):
        division.kind, division.label = numbering.named(named)
        division.style, title_begins = f"{division.kind} {len(division.label)}", named.end()
    following = document.line(line + 1) if len(text) <= 2 * _TITLE_LENGTH else "."
    if mark["hashes"]:
        division.rank = len(mark["hashes"].rstrip())
    elif opens_paragraph and style != "bullet" and _RULE.fullmatch(following) and not _RULE.match(text):
        division.rank = {"=": 1, "-": 2}.get(following[0], 3)
    is_alone = not following or _RULE.fullmatch(following) is not None
    is_wrapped = not is_alone and len(text) > _SHORT_LINE and len(following) <= _LONG_LINE
    is_short = len(text) <= _TITLE_LENGTH and not is_wrapped and not text.endswith(_NO_TITLE_ENDS)
    if not division.style and not division.rank:
        is_start = text[0].isupper() or text.startswith("**") or (text[0].isalpha() and not text[0].islower())
        if not (opens_paragraph and is_short and is_start and not following[:1].islower()):
            return None
        division.style, division.rank = "title", TITLE_RANK
    division.style = division.style or "heading"
    division.is_titled = bool(division.rank) or (
        not division.style.startswith(("letter", "footnote", "bullet"))
        and len(text) <= _TITLE_LENGTH
        and (is_short or is_alone)
    )
    rest = text[title_begins : title_begins + 2 * _TITLE_LENGTH]
    run_in = _RUN_IN.match(rest) if division.label else None
    division.title = run_in[1] if run_in else rest if division.is_titled else ""
    return division


def has_mark(text: str) -> bool:
    mark = _MARK.match(text)
    return mark is not None and mark.lastgroup is not None


def _is_heading(text: str, named: re.Match[str]) -> bool:
    """ "Section 3. Fees" is one, and "Section 3 applies" is not."""
    rest = text[named.end() : named.end() + 8]
    if named["number"]:
        return not text[named.start()].islower() and not rest.lstrip()[:1].islower() and not rest.startswith(",")
    return not rest[:1].isalpha() or len(text) < 30


def _style(group: str, mark: str, label: Label, awaited: Awaited) -> str:
    if group == "decimal":
        return f"decimal {len(label)}{')' * mark.endswith(')')}"
    if group == "capital":
        return "capital" if isinstance(label[0], str) else "roman"
    if group == "footnote":
        return group
    if isinstance(label[0], int):
        return "letter number"
    is_roman = not label[0].strip("ivx") and ("letter", label) not in awaited
    return "letter roman" if is_roman else "letter"
