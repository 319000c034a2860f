"""What a tool's schema declares. No walk recurses, and each has a bound, whatever a client sends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_BRANCHES = 4096


@dataclass(frozen=True)
class Declared:
    types: set[str] = field(default_factory=set)  # empty if the schema does not say
    listed: list[Any] = field(default_factory=list)  # by `enum` and `const`
    takes_any_text: bool = True
    is_required: bool = False

    @property
    def is_free_text(self) -> bool:
        return self.types == {"string"} and self.takes_any_text


class Parameters:
    """Of one tool, wherever its schema declares them: at the top, or under `$ref`, `allOf`, `anyOf` or `oneOf`."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._known = schema, dict[tuple[int, str], Declared]()

    def __contains__(self, key: str) -> bool:
        return key in self._owners

    def declared(self, key: str, written: Mapping[str, object]) -> Declared:
        """Where alternatives differ on a parameter, the values written before it choose among them."""
        owners = self._owners.get(key) or [self._schema]
        if len(owners) > 1:
            owners = [owner for owner in owners if self._admits(owner, written)] or owners
        found = [self._declared_by(owner, key) for owner in owners]
        return Declared(
            set().union(*(each.types for each in found)),
            [value for each in found for value in each.listed],
            any(each.takes_any_text for each in found),
            key in self._required,
        )

    def _admits(self, owner: Schema, written: Mapping[str, object]) -> bool:
        listed = ((written[key], self._declared_by(owner, key).listed) for key in properties(owner) if key in written)
        return all(value in values for value, values in listed if values)

    def _declared_by(self, owner: Schema, key: str) -> Declared:
        if (id(owner), key) not in self._known:
            own = properties(owner).get(key, owner.get("additionalProperties"))
            self._known[id(owner), key] = declared_by(self._schema, [own])
        return self._known[id(owner), key]

    @cached_property
    def _parts(self) -> list[Schema]:
        return branches(self._schema, [self._schema])

    @cached_property
    def _owners(self) -> dict[str, list[Schema]]:
        owners: dict[str, list[Schema]] = {}
        for part in self._parts:
            for key in properties(part):
                owners.setdefault(key, []).append(part)
        return owners

    @cached_property
    def _required(self) -> set[str]:
        return {key for part in self._parts for key in names(part.get("required"))}


def declared_by(root: Schema, schemas: Iterable[object]) -> Declared:
    types, listed, takes_any_text = set[str](), list[Any](), False
    for branch in branches(root, schemas):
        values = [branch["const"]] if "const" in branch else as_list(branch.get("enum"))
        named = {*names(branch.get("type")), *["null"] * (branch.get("nullable") is True)}
        types |= named | set(map(type_name, values))
        listed += values
        takes_any_text |= "string" in named and not values
    return Declared(types, listed, takes_any_text or not types)


def branches(root: Schema, schemas: Iterable[object]) -> list[Schema]:
    """These schemas, and all that they refer to, combine or offer as alternatives."""
    found, waiting = dict[int, Schema](), list(schemas)
    for branch in waiting:
        if isinstance(branch, Mapping) and id(branch) not in found:
            found[id(branch)] = branch
            for more in (
                [referred_to(root, branch)],
                *(as_list(branch.get(key)) for key in ("allOf", "anyOf", "oneOf")),
            ):
                waiting += [item for item in more[: _MOST_BRANCHES - len(waiting)] if item is not None]
    return list(found.values())


def referred_to(root: Schema, schema: Schema) -> object:
    """None unless its `$ref` points to a place in `root`."""
    if not isinstance(pointer := schema.get("$ref"), str) or pointer.partition("/")[0] != "#":
        return None
    target: object = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def properties(schema: Schema) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def names(value: object) -> list[str]:
    return [name for name in as_list(value) if isinstance(name, str)]


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
