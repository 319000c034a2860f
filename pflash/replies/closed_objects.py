"""JSON Schema lets an object have keys that it does not list. A model that may invent keys often never stops, so, as in
llama-server and Ollama, it may do so only where the schema asks for that."""

import copy
from typing import Any

from pflash.replies.schemas import Schema, as_list, names, properties, referred_to

_ON_OTHER_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties")
_OF_VALUES = ("properties", "required", "items", "prefixItems", *_ON_OTHER_KEYS)


def lists_every_key(*parts: Schema) -> bool:
    """Of an object that must fit all the parts."""
    listed = {key for part in parts for key in properties(part)}
    is_silent = not any(keyword in part for part in parts for keyword in _ON_OTHER_KEYS)
    return bool(listed) and is_silent and all(listed.issuperset(names(part.get("required"))) for part in parts)


def with_objects_closed(schema: Schema) -> Schema:
    """Unless a value must fit several schemas at once, each of which would then forbid the keys of the others."""
    found: dict[int, dict[str, Any]] = {}
    waiting: list[object] = [root := copy.deepcopy(schema)]
    for part in waiting:
        if isinstance(part, dict) and id(part) not in found:
            if _combines(part):
                return schema
            found[id(part)] = part
            waiting += [referred_to(root, part), part.get("additionalProperties"), *properties(part).values()]
            waiting += [
                it for key in ("allOf", "anyOf", "oneOf", "items", "prefixItems") for it in as_list(part.get(key))
            ]
    for part in filter(lists_every_key, found.values()):
        part["additionalProperties"] = False
    return root


def _combines(part: Schema) -> bool:
    own = any(keyword in part for keyword in _OF_VALUES) + ("patternProperties" in part and "properties" in part)
    return own + len(as_list(part.get("allOf"))) + sum(key in part for key in ("$ref", "anyOf", "oneOf")) > 1
