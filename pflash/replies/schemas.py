"""The XML call format writes every value as bare text. A tool's schema says what it means."""

from collections.abc import Mapping
from typing import Any

from pflash.prompt.chat import parse_json

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates show them to the model
_MOST_BRANCHES = 256


def parameters_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def branches(schema: Mapping[str, Any], parameter: str) -> list[dict[str, Any]]:
    """A parameter's schema, and all that it refers to or offers as alternatives."""
    found: list[dict[str, Any]] = []
    waiting = [parameters_of(schema).get(parameter)]
    while waiting and len(found) < _MOST_BRANCHES:
        if not isinstance(branch := waiting.pop(), dict):
            continue
        found.append(branch)
        waiting += [item for key in ("anyOf", "oneOf", "allOf") for item in _as_list(branch.get(key))]
        target: Any = schema
        for name in str(branch.get("$ref", "#/")).split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        waiting += [target] if target is not schema else []
    return found


def allowed_types(schema: Mapping[str, Any], parameter: str) -> set[str]:
    """Empty if the schema does not say."""
    types = set()
    for branch in branches(schema, parameter):
        types |= {name for name in _as_list(branch.get("type")) if isinstance(name, str)}
        types |= set(map(_type_name, listed_values(branch)))
    return types


def listed_values(branch: Mapping[str, Any]) -> list[Any]:
    return [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))


def typed_value(text: str, types: set[str]) -> Any:
    """Text that is not of an allowed type stays text, so that the tool can say what is wrong with it."""
    try:
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    kinds = {_type_name(value), *["number"] * (type(value) is int)}
    return text if "string" in types and (isinstance(value, str) or not kinds & types) else value


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
