"""The fields in which llama-server, vLLM, SGLang and Ollama take a grammar, a regular expression or a schema."""

from collections.abc import Mapping
from typing import Any

from pflash.errors import RequestError
from pflash.prompt.chat import as_object
from pflash.replies.grammar import Pattern, PatternKind

# A dot leads into an object.
PATTERN_FIELDS: dict[str, PatternKind] = {
    "grammar": "grammar",
    "json_schema": "schema",
    "format": "schema",
    "regex": "regex",
    "ebnf": "grammar",
    "guided_grammar": "grammar",
    "guided_json": "schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "structured_outputs.grammar": "grammar",
    "structured_outputs.json": "schema",
    "structured_outputs.json_object": "schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.choice": "choice",
}
_ANY_OBJECT = {"format": "json", "structured_outputs.json_object": True}
_EXPECTED = {"schema": "a JSON schema", "choice": "a list of strings", "grammar": "a string", "regex": "a string"}


def pattern_in(others: Mapping[str, Any], has_format: bool) -> Pattern | None:
    """`others` has the fields that the protocol does not declare, by their dotted names."""
    given = [name for name in PATTERN_FIELDS if others.get(name) not in (None, "", False)]
    if len(given) + has_format > 1:
        raise RequestError(f"{given[0]} cannot be combined with {given[1] if given[1:] else 'an output format'}")
    if not isinstance(others.get("structured_outputs") or {}, dict):
        raise RequestError("structured_outputs must be an object")
    if not given:
        return None
    kind, value = PATTERN_FIELDS[name := given[0]], others[given[0]]
    if (
        kind == "schema"
        and (schema := {"type": "object"} if value == _ANY_OBJECT.get(name) else as_object(value)) is not None
    ):
        return Pattern(kind, schema)
    if kind == "choice" and value and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return Pattern(kind, tuple(value))
    if kind in ("grammar", "regex") and isinstance(value, str):
        return Pattern(kind, value)
    raise RequestError(f"{name} must be {_EXPECTED[kind]}")
