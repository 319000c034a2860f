"""Images, audio and files. The model reads only text, but one of them must not strand a conversation."""

from typing import Any

from pydantic import BeforeValidator

from pflash.errors import RequestError

_NAMES = {"image_url": "image", "input_image": "image", "input_audio": "audio", "input_file": "file"}


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


TEXT_AS_PARTS = BeforeValidator(lambda value: [text_part(value)] if isinstance(value, str) else value)


def without_attachments(messages: list[Any]) -> list[Any]:
    """Takes messages in the chat form. Whatever else is wrong with them is left for `parse_chat` to name."""
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    newest = max((index for index, role in enumerate(roles) if role in ("user", "assistant")), default=None)

    def as_text(part: Any, index: int) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" or not isinstance(kind, str):
            return part
        if isinstance(part.get("refusal"), str):
            return text_part(part["refusal"])
        name = _NAMES.get(kind, kind[:40])
        if index == newest and roles[index] == "user":
            raise RequestError(f"the newest user message has {name} content, but only text is supported; remove it")
        return text_part(f"[{name} omitted: this model reads only text]")

    return [
        message | {"content": [as_text(part, index) for part in message["content"]]}
        if roles[index] and isinstance(message.get("content"), list)
        else message
        for index, message in enumerate(messages)
    ]
