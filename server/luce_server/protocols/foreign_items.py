"""Items of Responses that another service made, as a session which was begun there still has them."""

from typing import Any

from luce_server.protocols.protocol import Json
from pflash.prompt.chat import as_json, placeholder

_OWN = (
    *("message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("additional_tools", "current_time_reminder", "item_reference", "compaction_trigger", "configuration_update"),
)
_BOOKKEEPING = ("type", "id", "call_id", "status", "encrypted_content")
_LOST = "[Earlier messages are missing here. Another service summarised them in a form that only it can read.]"


def in_own_terms(given: Any) -> Any:
    """The field `input`, with each foreign item as a call, a result or a message. Faults are left for validation."""
    if not isinstance(given, list):
        return given
    answered = {str(item.get("call_id")) for item in given if _foreign_kind(item).endswith("_output")}
    return [_translated(item, kind, answered) if (kind := _foreign_kind(item)) else item for item in given]


def _foreign_kind(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    return kind if isinstance(kind, str) and kind not in _OWN else ""


def _translated(item: Json, kind: str, answered: set[str]) -> Json:
    if "compaction" in kind:
        return {"role": "user", "content": _LOST}
    said = {key: value for key, value in item.items() if key not in _BOOKKEEPING and value is not None}
    if kind == "image_generation_call" and "result" in said:
        said["result"] = placeholder("image_url")
    call_id = item.get("call_id")
    if kind == "computer_call_output":
        screenshot = output if isinstance(output := said.get("output"), dict) else {}
        shown = [{"type": "input_image", "image_url": screenshot.get("image_url")}]
        return (
            {"type": "function_call_output", "call_id": call_id, "output": shown}
            if call_id
            else {"role": "user", "content": shown}
        )
    if call_id and kind.endswith("_output"):
        found = {"tools": said["tools"]} if kind == "tool_search_output" and "tools" in said else {}
        return {"type": "function_call_output", "call_id": call_id, "output": as_json(said)} | found
    if call_id and kind.endswith("_call") and (str(call_id) in answered or kind == "local_shell_call"):
        return {"type": "function_call", "call_id": call_id, "name": kind.removesuffix("_call"), "arguments": said}
    return {"role": "assistant" if kind.endswith("_call") else "user", "content": f"[{kind}: {as_json(said)}]"}
