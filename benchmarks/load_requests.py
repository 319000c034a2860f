"""The requests that load.py sends. Each differs from all before it, so that none is found in a cache."""

import base64
import io
import json
import random
from itertools import count
from typing import Any

from PIL import Image

CHAT, COUNT, MB = "/v1/chat/completions", "/v1/messages/count_tokens", 10**6
_numbers = count()


def greeting() -> dict[str, Any]:
    return asking(CHAT, f"hi {next(_numbers)}")


def one_piece(kind: str, size: int) -> str:
    """About `size` bytes."""
    seeded = random.Random(next(_numbers))
    if size > 2 * MB:
        return one_piece(kind, size // 20) * 20
    if kind == "base64":
        return base64.b64encode(seeded.randbytes(size * 3 // 4)).decode()
    if kind == "Chinese":
        return "".join(map(chr, seeded.choices(range(0x4E00, 0x5600), k=size // 3)))
    return "".join(seeded.choices("0123456789", k=size))


def prose(lines: int) -> str:
    number = next(_numbers)
    return "\n".join(f"Note {number}-{line} says that the north gate opens at dawn." for line in range(lines))


def asking(route: str, text: str) -> dict[str, Any]:
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(route)
    return {field: text} if field else {"messages": [{"role": "user", "content": text}]}


def message_of(kind: str, size: int) -> dict[str, Any]:
    return asking(CHAT, one_piece(kind, size))


def turns(messages: int) -> dict[str, Any]:
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": prose(1)} for n in range(messages + 1)]}


def reads(files: int) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Find the bug, number {next(_numbers)}."}]
    for n in range(files):
        function = {"name": "read", "arguments": json.dumps({"path": f"src/file{n}.py"})}
        messages += [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": f"c{n}", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": f"c{n}", "content": prose(2)},
        ]
    return {"messages": messages}


def tools(number: int) -> dict[str, Any]:
    schema, first = {"type": "object", "properties": {"path": {"type": "string"}}}, next(_numbers)
    declared = [{"name": f"tool{first}_{n}", "description": prose(2), "input_schema": schema} for n in range(number)]
    return asking(COUNT, "Hello.") | {"tools": declared}


def image_file(picture: Image.Image, kind: str = "PNG") -> bytes:
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def noise(side: int) -> Image.Image:
    return Image.frombytes("RGB", (side, side), random.Random(next(_numbers)).randbytes(3 * side * side))


def showing(*files: bytes) -> dict[str, Any]:
    """For Messages. Each is labelled as a PNG."""
    sources = ({"type": "base64", "media_type": "image/png", "data": base64.b64encode(it).decode()} for it in files)
    return {"messages": [{"role": "user", "content": [{"type": "image", "source": source} for source in sources]}]}


def encoded(body: dict[str, Any]) -> bytes:
    return json.dumps({"max_tokens": 1} | body, ensure_ascii=False).encode()
