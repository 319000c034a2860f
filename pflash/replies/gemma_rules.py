"""Grammar rules for Gemma 4's calls. The library knows only JSON, so only numbers and words are left to it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pflash.prompt.chat import as_json
from pflash.replies.alternatives import Alternative
from pflash.replies.call_rules import Rules, either, quoted, search
from pflash.replies.closed_objects import lists_every_key
from pflash.replies.schemas import Schema, as_list

_ANY_KIND = {"object", "array", "string", "number", "boolean", "null"}
_KEY_CHARACTER = r"""[^\x00-\x20:,{}\[\]<"']"""
_BARE_KEY = f"{_KEY_CHARACTER}+( {_KEY_CHARACTER}+)*"


def gemma_rules(tools: Mapping[str, Schema | None], mark: str) -> list[str]:
    """The rule `body` is a tool's name and its arguments. `mark` is the token on both sides of a string."""
    rules = _GemmaRules(mark)
    options = [f"{quoted(name)} {rules.arguments(name, schema, in_xml=False)}" for name, schema in tools.items()]
    rules.finish()
    return [f"body: {' | '.join(options)}", *rules.lines]


class _GemmaRules(Rules):
    _comma = '"," '

    def __init__(self, mark: str) -> None:
        super().__init__()
        self._mark = mark

    def _needs_the_library(self, shape: Alternative) -> bool:
        return False

    def _heading(self, key: str, in_xml: bool) -> str:
        return quoted(f"{key}:") if re.fullmatch(_BARE_KEY, key) else f'{self._constant(key)} ":"'

    def _unlisted(self, root: Schema, shape: Alternative, in_xml: bool) -> list[str]:
        any_key = f"/{_BARE_KEY}/" + (f" & ~({either(shape.members)})" if shape.members else "")
        kinds: list[tuple[str | None, list[object]]] = [
            (search(pattern), [schema])
            for patterns in shape.stated("patternProperties")
            if isinstance(patterns, dict)
            for pattern, schema in patterns.items()
        ]
        others = " & ".join(f"~{pattern}" for pattern, _ in kinds if pattern)
        kinds.append((others, shape.stated("additionalProperties")))
        keys = ((" & ".join(filter(None, [any_key, limit])), own) for limit, own in kinds if False not in own)
        return [f"""{self._terminal(f'({key}) ":"')} {self._value(root, own, in_xml)}""" for key, own in keys]

    def _options(self, root: Schema, shape: Alternative) -> Iterable[str]:
        if shape.listed:
            texts = [value for value in shape.listed if isinstance(value, str)]
            others = [self._constant(value) for value in shape.listed if not isinstance(value, str)]
            return [*others, self._string(self._terminal(either(texts)))] if texts else others
        kinds, options = shape.types or ({"object"} if shape.members else _ANY_KIND), []
        if "object" in kinds:
            options.append(self._object(root, shape, in_xml=False, is_open=not lists_every_key(*shape.parts)))
        if "array" in kinds:
            options.append(self._sequence(root, shape))
        if "string" in kinds:
            options.append(self._string(self._text(shape)))
        if words := kinds - {"object", "array", "string"}:
            options.append(self._leaf(root, shape, words))
        return options

    def _sequence(self, root: Schema, shape: Alternative) -> str:
        """An array, whose first items may each have a schema of their own."""
        least, most = shape.bounds("minItems", "maxItems")
        listed = [items for items in shape.stated("items") if isinstance(items, list)]
        first = as_list(next(iter(shape.stated("prefixItems") + listed), None))[:most]
        rest = shape.stated("additionalItems" if listed else "items")
        most = len(first) if False in rest else most
        if not first:
            return self._array("" if most == 0 else self._value(root, rest, in_xml=False), least, most)
        tail = ""
        if most != len(first):
            counts = f"{max(0, least - len(first))},{'' if most is None else most - len(first)}"
            tail = f"({self._comma}{self._value(root, rest, in_xml=False)}){{{counts}}}"
        for index, schema in reversed(list(enumerate(first))):
            item = self._comma * bool(index) + self._value(root, [schema], in_xml=False)
            tail = self._rule(f"{item} {tail}") + "?" * (index >= least)
        return self._rule(f'"[" {tail} "]"')

    def _string(self, text: str) -> str:
        return f"{self._mark} {text} {self._mark}"

    def _constant(self, value: Any) -> str:
        self._walk.count(1)
        if isinstance(value, str):
            return self._string(quoted(value))
        if isinstance(value, dict):
            members = (f"{self._heading(key, False)} {self._constant(item)}" for key, item in value.items())
            return f'"{{" {f" {self._comma}".join(members)} "}}"'
        if isinstance(value, list):
            return f'"[" {f" {self._comma}".join(map(self._constant, value))} "]"'
        return quoted(as_json(value))
