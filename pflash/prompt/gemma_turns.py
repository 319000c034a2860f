"""Gemma 4 calls tools and reads their results within one turn. Its templates need help to show that as it happened."""

import uuid
from collections import deque
from typing import Any

from pflash.prompt.tags import CALL_LABEL, GEMMA_CALLS

Fields = dict[str, Any]

_TEXT, _NO_CALL, _DISGUISE = uuid.uuid4().hex, uuid.uuid4().hex, "\0" + uuid.uuid4().hex
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_END_OF_RESULT = "<tool_response|>"


def settled(messages: list[Fields], takes_results_as_field: bool) -> list[Fields]:
    """What the template makes of them must then be `mended`."""
    return list(map(_with_text_as_a_call, _with_results_named(messages, takes_results_as_field)))


def with_names_disguised(tools: Any, are_names: bool = False) -> Any:
    """Early templates leave out a parameter that is named like a keyword of JSON Schema. `mended` undoes this."""
    if isinstance(tools, list):
        return list(map(with_names_disguised, tools))
    if not isinstance(tools, dict):
        return tools
    if are_names:
        return {name + _DISGUISE * (name in _KEYWORDS): with_names_disguised(it) for name, it in tools.items()}
    return {key: with_names_disguised(it, key == "properties") for key, it in tools.items()}


def mended(text: str) -> str:
    text = text.replace(_DISGUISE, "")
    text = text.replace(GEMMA_CALLS.opening + CALL_LABEL + _TEXT, "").replace(_TEXT + "{}" + GEMMA_CALLS.closing, "")
    return text.replace(_END_OF_RESULT + "<|turn>model\n", _END_OF_RESULT)  # the first templates open the turn again


def _with_text_as_a_call(message: Fields) -> Fields:
    """The templates put a message's text after its calls' results, and then end the turn without opening another.
    So the text goes through them as the name of a first call, which `mended` unwraps."""
    if not (message.get("tool_calls") and (text := message["content"].strip())):
        return message
    carrier = {"type": "function", "function": {"name": _TEXT + text + _TEXT, "arguments": {}}}
    return message | {"content": "", "tool_calls": [carrier, *message["tool_calls"]]}


def _with_results_named(messages: list[Fields], as_field: bool) -> list[Fields]:
    """A result is shown with its tool's name, which templates find only by an id that some clients leave out.
    The first ones know no tool role, and take results only as a field of the message that made the calls."""
    named: list[Fields] = []
    by_id, in_order = dict[str, str](), deque[str]()
    for message in messages:
        if message["role"] != "tool":
            calls, results = message.get("tool_calls", ()), list[Fields]()
            in_order = deque(call["function"]["name"] for call in calls)
            by_id = {str(call["id"]): call["function"]["name"] for call in calls if call.get("id")}
            named.append(message)
            continue
        in_its_place = in_order.popleft() if in_order else "unknown"
        name = by_id.get(str(message.get("tool_call_id"))) or str(message.get("name") or in_its_place)
        if as_field:
            named[-1] = named[-1] | {"tool_responses": results}
            results.append({"name": name, "response": message["content"]})
        else:
            named.append(message | {"name": name, "tool_call_id": _NO_CALL})
    return named
