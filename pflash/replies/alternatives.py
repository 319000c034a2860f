"""Takes a schema apart into its alternatives, so that a grammar can be written for each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pflash.errors import RequestError
from pflash.replies.schemas import Schema, as_list, names, properties, referred_to, type_name

MOST_ALTERNATIVES = 1024  # of one value
_MOST_STEPS = 200_000  # for all the tools of a request
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_UNENFORCED = ("$defs", "definitions", "$schema", "$id", "title", "description", "default", "examples", "x-guidance")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # or back, which llguidance's patterns cannot


def unenforceable(cause: str) -> RequestError:
    return RequestError(f"the schema cannot be enforced: {cause}")


@dataclass(frozen=True)
class Alternative:
    parts: tuple[Schema, ...]  # a value must fit them all, leaving aside what they combine or refer to

    def stated(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, least: str, most: str) -> tuple[int, int | None]:
        low, high = ([value for value in self.stated(key) if type(value) is int] for key in (least, most))
        return max([0, *low]), min(high, default=None)

    @cached_property
    def types(self) -> set[str] | None:
        """None if any will do."""
        named = [
            {*names(part["type"]), *["null"] * (part.get("nullable") is True)} for part in self.parts if "type" in part
        ]
        widened = [kinds | {"integer"} if "number" in kinds else kinds for kinds in named]
        return set.intersection(*widened) if widened else None

    @cached_property
    def listed(self) -> list[Any] | None:
        """None unless `enum` or `const` limits the values."""
        lists = [[value] for value in self.stated("const")] + [as_list(values) for values in self.stated("enum")]
        if not lists:
            return None
        shared = set.intersection(*(set(map(repr, values)) for values in lists))
        return [value for value in lists[0] if repr(value) in shared and self.allows(type_name(value))]

    @cached_property
    def members(self) -> dict[str, list[object]]:
        """The schemas of each property. The required ones come first."""
        found: dict[str, list[object]] = {key: [] for key in self.required}
        for part in self.parts:
            for key, schema in properties(part).items():
                found.setdefault(key, []).append(schema)
        return {key: schemas for key, schemas in found.items() if False not in schemas or key in self.required}

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.stated("required") for key in names(keys))

    def allows(self, kind: str) -> bool:
        return self.types is None or kind in self.types


class Walk:
    """Counts its steps, since a few lines of schema can stand for any number of alternatives."""

    def __init__(self) -> None:
        self._steps = 0

    def count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise unenforceable(f"the tools' schemas unfold into more than {_MOST_STEPS:,} parts")

    def alternatives(self, root: Schema, schemas: Iterable[object]) -> list[Alternative]:
        found: list[Alternative] = []
        waiting = [(dict[int, Schema](), [[schema] for schema in schemas])]  # what is chosen, and the choices ahead
        while waiting:
            chosen, choices = waiting.pop()
            while choices and (options := choices.pop()):
                self.count(len(options) + (len(options) - 1) * (len(chosen) + len(choices)))
                if len(found) + len(waiting) + len(options) > MOST_ALTERNATIVES:
                    raise unenforceable(f"anyOf and oneOf give one value more than {MOST_ALTERNATIVES:,} alternatives")
                waiting += [(chosen.copy(), [*choices, [option]]) for option in reversed(options[1:])]
                if (part := options[0]) is False:
                    break
                if isinstance(part, Mapping) and id(part) not in chosen:
                    chosen[id(part)] = part
                    choices += [[item] for item in as_list(part.get("allOf"))]
                    choices += [items for key in ("anyOf", "oneOf") if (items := as_list(part.get(key)))]
                    choices += [[_target(root, part)]] if "$ref" in part else []
                    self.count(len(properties(part)) + len(as_list(part.get("enum"))) // 2)
            else:
                found.append(Alternative(tuple(chosen.values())))
        return [each for each in found if each.types != set() and each.listed != []]

    def standalone(self, root: Schema, alternative: Alternative, types: set[str] | None) -> dict[str, Any]:
        """A schema of its own, with copies of just what it refers to."""
        targets, places = list[object](), dict[int, int]()

        def copy(schema: Any) -> Any:
            self.count(1)
            if not isinstance(schema, Mapping):
                return list(map(copy, schema)) if isinstance(schema, list) else schema
            skipped = (*_UNENFORCED, *["pattern"] * bool(_LOOKS_AROUND.search(str(schema.get("pattern")))))
            return {key: copy_keyword(schema, key, value) for key, value in schema.items() if key not in skipped}

        def copy_keyword(schema: Schema, key: str, value: Any) -> Any:
            if key == "$ref":
                if places.setdefault(id(target := _target(root, schema)), len(targets)) == len(targets):
                    targets.append(target)
                return f"#/$defs/{places[id(target)]}"
            if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                return {name: copy(item) for name, item in value.items()}
            return value if key in ("const", "enum") else copy(value)

        left_out = (*_COMBINATORS, "type")
        parts = [copy({key: part[key] for key in part if key not in left_out}) for part in alternative.parts]
        parts = [part for part in (*parts, {"type": sorted(types)} if types else {}) if part]
        return {"allOf": parts or [{}], "$defs": {str(place): copy(target) for place, target in enumerate(targets)}}


def _target(root: Schema, schema: Schema) -> object:
    if (target := referred_to(root, schema)) is None:
        raise unenforceable(f"$ref {str(schema['$ref'])[:80]!r} points to nothing in it")
    return target
