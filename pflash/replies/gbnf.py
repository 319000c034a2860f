"""llama.cpp's grammar notation, GBNF, in llguidance's.

llguidance reads the longest terminal that it can, and never goes back. So that this changes nothing, a grammar becomes
either one terminal or, if it is recursive, rules over single characters. The library's own converter does neither.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from pflash.errors import RequestError

_CHARACTER = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[nrt\\"\[\]-])|[^\\]"""
_WORD = re.compile(
    r"""(?P<space>\s+|#[^\r\n]*)|(?P<rule>[\w-]+)[ \t]*::=|(?P<name>[\w-]+)|(?P<text>"(?:[^"\\]|\\.)*")"""
    r"""|(?P<set>\[(?:[^]\\]|\\.)*])|(?P<count>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?})|(?P<sign>[()|.])|(?P<other>.)""",
    re.ASCII | re.DOTALL,
)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?|\\")
_NAMED = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}

Word = tuple[str, str]  # its kind and its text


def lark_of(source: str) -> str:
    rules = _rules(source)
    used, waiting = dict[str, list[str]](), ["root"]
    for name in waiting:
        if name not in rules:
            raise RequestError(f"the grammar has no rule {name[:80]!r}")
        if name not in used:
            used[name] = [text for kind, text in rules[name] if kind == "name"]
            waiting += used[name]
    try:
        TopologicalSorter(used).prepare()
        prefix = "RULE"
    except CycleError:
        prefix = "rule"
    names = {name: f"{prefix}{place}" for place, name in enumerate(used)}
    return "\n".join([f"start: {names['root']}", *(f"{names[name]}: {_body(rules[name], names)}" for name in used)])


def _rules(source: str) -> dict[str, list[Word]]:
    rules: dict[str, list[Word]] = {}
    words: list[Word] | None = None
    for found in _WORD.finditer(source.removeprefix("\ufeff")):
        kind = found.lastgroup or ""
        if kind == "rule":
            words = rules[found[kind]] = []
        elif kind != "space" and words is not None and kind != "other":
            words.append((kind, found[0]))
        elif kind != "space":
            line, rest = found.string.count("\n", 0, found.start()) + 1, found.string[found.start() :][:30]
            hint = "; rules that name tokens are not supported" * rest.startswith(("<", "!<"))
            raise RequestError(f"the grammar is not GBNF at line {line}: {rest!r}{hint}")
    return rules


def _body(words: list[Word], names: dict[str, str]) -> str:
    written, starts = ['""'], [0]  # where the last item began, at each level of brackets. 0 if there is none
    for kind, text in words:
        if kind == "count" and starts[-1]:
            written[starts[-1]] = "(" + written[starts[-1]]  # `x+?` repeats a repetition
            written.append(re.sub(r"\s", "", text) + ")")
        elif text == "|":
            starts[-1] = 0
            written.append('| ""')
        elif text == ")" and len(starts) > 1:
            starts.pop()
            written.append(")")
        elif kind == "count" or text == ")":
            raise RequestError(f"the grammar is not GBNF: nothing comes before a {text!r} that it could belong to")
        else:
            starts[-1] = len(written)
            starts += [0] * (text == "(")
            written.append('(""' if text == "(" else names[text] if kind == "name" else _item(kind, text))
    if len(starts) > 1:
        raise RequestError("the grammar is not GBNF: a '(' is never closed")
    return " ".join(written)


def _item(kind: str, text: str) -> str:
    if kind == "text":
        characters = re.findall(rf"{_CHARACTER}|\\", text[1:-1])
        return "(" + (" ".join(f"/{_escaped(character)}/" for character in characters) or '""') + ")"
    if text in (".", "[^]"):
        return "/(?s:.)/"
    negation = "^" * text.startswith("[^")
    return f"/[{negation}{''.join(_ranges(text[1 + len(negation) : -1]))}]/"


def _ranges(text: str) -> Iterator[str]:
    for found in _RANGE.finditer(text):
        yield _escaped(found[1] or found[0]) + (f"-{_escaped(found[2])}" if found[2] else "")


def _escaped(character: str) -> str:
    if character == "\\":
        raise RequestError("the grammar is not GBNF: it has an unknown escape after a backslash")
    code = int(character[2:], 16) if len(character) > 2 else ord(_NAMED.get(character, character[-1]))
    return f"\\x{{{code:x}}}"
