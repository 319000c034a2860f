"""The XML call format writes every value as bare text. A tool's schema says what it means."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pflash.prompt.chat import parse_json
from pflash.replies.schemas import Declared, type_name

ABSENT: Any = object()

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # some templates show the model Python's
_SWITCHES = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_INTEGER = re.compile(r"([+-]?\d[\d_]*)(?:\.0*)?", re.ASCII)
_LONGEST_LITERAL = 1 << 18  # Python's own parser takes hundreds of bytes for each


def typed_value(text: str, declared: Declared) -> Any:
    """ABSENT leaves the parameter out. Text that is of no allowed type stays text, so that the tool can say why."""
    types, word = declared.types, text.strip()
    if text in declared.listed:
        return text
    if not types or (declared.takes_any_text and "string" in types):
        value = {"True": True, "False": False, "None": None}.get(word, _json(text))
        return value if value is not ABSENT and (not types or (_fits(value, types - {"string"}))) else text
    for value in _readings(word):
        if value in declared.listed if isinstance(value, str) else _fits(value, types):
            return value
    if _WORDS.get(word.lower(), word) in ("", None):
        return ABSENT if not declared.is_required else None if "null" in types else text
    return text


def _fits(value: object, types: set[str]) -> bool:
    return value is not ABSENT and (type_name(value) in types or (type(value) is int and "number" in types))


def _readings(word: str) -> Iterator[Any]:
    """From the strictest to the loosest."""
    yield word
    value = _json(word)
    value = _literal(word) if value is ABSENT else value
    yield value
    if isinstance(value, str):  # it was in quotes
        word = value.strip()
        yield (value := _json(word))
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        yield int(value)
    with suppress(ValueError):
        yield int(found[1]) if (found := _INTEGER.fullmatch(word)) else _json(repr(float(word)))
    yield _WORDS.get(word.lower(), _SWITCHES.get(word.lower(), ABSENT))


def _json(text: str) -> Any:
    try:
        value = parse_json(text)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except ValueError:
        return ABSENT
    return value


def _literal(text: str) -> Any:
    """Python's spelling of a JSON value, which also has single quotes and trailing commas."""
    if len(text) > _LONGEST_LITERAL:
        return ABSENT
    try:
        tree = ast.parse(text, mode="eval")
        if isinstance(tree.body, ast.Tuple) and not text.startswith("("):
            return ABSENT
        return _json(json.dumps(ast.literal_eval(_JsonWords().visit(tree))))
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
        return ABSENT


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS[node.id.lower()])
