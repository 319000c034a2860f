"""Images, audio and files. One that the model cannot read must not strand a conversation."""

import re
from typing import Any

from pydantic import BeforeValidator

from pflash.prompt.chat import ATTACHMENTS, Message, placeholder, text_part

TEXT_AS_PARTS = BeforeValidator(lambda value: [text_part(value)] if isinstance(value, str) else value)

# What OpenCode and Open WebUI write above a tool's images, which they send in a user message.
_CAPTION = re.compile(
    r"Attached [\w()]+ from tool result:|Here are the images from the tool results above\.( Please analyze them\.)?"
)


def attachment(kind: str, **fields: Any) -> dict[str, Any]:
    """A part as Chat Completions has it."""
    return {"type": kind, kind: {key: value for key, value in fields.items() if value is not None}}


def split_attachments(message: Any) -> tuple[Any, dict[int, dict[str, Any]]]:
    """A message of text alone, and by place the parts that became placeholders. `parse_chat` names its faults."""
    if isinstance(message, dict) and isinstance(images := message.get("images"), list):  # as Ollama's own API has them
        shown = [attachment("image_url", url=f"data:image/png;base64,{it}") for it in images if isinstance(it, str)]
        if shown and isinstance(text := message.get("content"), str):
            message = message | {"content": [*shown, text_part(text)], "images": None}
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message, {}
    kinds = [part["type"] if isinstance(part, dict) and isinstance(part.get("type"), str) else "text" for part in parts]
    texts = [part if kind == "text" else _as_text(kind, part) for kind, part in zip(kinds, parts, strict=True)]
    return message | {"content": texts}, {at: parts[at] for at, kind in enumerate(kinds) if kind in ATTACHMENTS}


def _as_text(kind: str, part: dict[str, Any]) -> dict[str, str]:
    said = part.get("refusal", part.get("text"))
    return text_part(said if isinstance(said, str) and kind not in ATTACHMENTS else placeholder(kind))


def with_tool_images_in_results(messages: list[Message]) -> list[Message]:
    """A user message that only carries a tool's images is no new question, and joins the result before it."""
    joined: list[Message] = []
    for index, message in enumerate(messages):
        if index and messages[index - 1].role == "tool" and _only_carries(message):
            result = joined.pop()
            joined.append(result.with_parts([*result.parts(), *message.attachments]))
        else:
            joined.append(message)
    return joined


def _only_carries(message: Message) -> bool:
    if message.role != "user" or not message.attachments:
        return False
    return all(_CAPTION.fullmatch(part["text"].strip()) for part in message.parts() if part["type"] == "text")


def just_shown(messages: tuple[Message, ...]) -> Message | None:
    """The newest message, if it has attachments that come from the user and not from a tool."""
    spoken = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    if not spoken or (newest := messages[spoken[-1]]).role != "user" or not newest.attachments:
        return None
    return None if (spoken[-1] and messages[spoken[-1] - 1].role == "tool") or _CAPTION.match(newest.text) else newest


def unread_attachment(messages: tuple[Message, ...]) -> str | None:
    """Why a model that reads only text must not answer."""
    if not (newest := just_shown(messages)):
        return None
    name = ATTACHMENTS[newest.attachments[0]["type"]]
    other_way = ", or serve a vision model with its projector (--mmproj)" * (name == "image")
    return f"the newest user message has {name} content, but only text is supported; remove it{other_way}"
