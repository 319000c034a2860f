"""Looks at a large JSON text a block at a time, so that the other threads never wait long for the interpreter."""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from pflash.prompt.chat import parse_json

_BLOCK_BYTES = 1 << 18
_LONGEST_ESCAPE = 6
_FIRST_HALF = re.compile(rb"\\u[dD][89abAB]..")  # of a character that takes two escapes


def has_more_values(data: bytearray, limit: int) -> bool:
    """Counts commas and opening brackets outside strings."""
    count = 0
    for _, masked, in_string in _blocks(data) if len(data) > limit else ():
        if in_string and b'"' not in masked:
            continue
        codes = np.frombuffer(masked, np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        count += int(np.count_nonzero(((codes == ord(",")) | (codes == ord("[")) | (codes == ord("{"))) & ~inside))
        if count > limit:
            return True
    return False


def parse_in_blocks(data: bytearray) -> Any:
    """As `parse_json`, but a block that lies within a string is read by itself. Empties `data`."""
    marker, outline, pieces = secrets.token_hex(16), bytearray(), list[str]()
    for block, masked, in_string in _blocks(data):
        if in_string and b'"' not in masked:
            outline += f"{marker}{len(pieces)}{marker}".encode()
            pieces.append(parse_json(b'"' + block + b'"'))
        else:
            outline += block
    data.clear()
    text = bytes(outline)
    outline.clear()
    return _filled(parse_json(text), marker, pieces) if pieces else parse_json(text)


def _filled(value: Any, marker: str, pieces: list[str]) -> Any:
    """As a closure it would refer to itself, and keep the pieces until the collector runs."""
    if isinstance(value, str) and marker in value:
        return "".join(pieces[int(part)] if index % 2 else part for index, part in enumerate(value.split(marker)))
    if isinstance(value, dict):
        return {_filled(key, marker, pieces): _filled(item, marker, pieces) for key, item in value.items()}
    return [_filled(item, marker, pieces) for item in value] if isinstance(value, list) else value


def _blocks(data: bytearray) -> Iterator[tuple[bytearray, bytearray, bool]]:
    """Each of whole characters; with a copy in which no backslash or quote is escaped, and whether a string is open."""
    start, in_string = 0, False
    while block := data[start : start + _BLOCK_BYTES]:
        masked = block.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_") if b"\\" in block else block
        end = _last_cut(masked) if start + len(block) < len(data) else len(block)
        yield block[:end], masked[:end], in_string
        start, in_string = start + end, in_string ^ bool(masked.count(b'"', 0, end) % 2)


def _last_cut(masked: bytearray) -> int:
    if (escape := masked.rfind(b"\\", -2 * _LONGEST_ESCAPE)) >= 0:
        before = escape - _LONGEST_ESCAPE
        return before if _FIRST_HALF.match(masked, before) else escape
    starts = (at for at in range(len(masked) - 4, len(masked)) if masked[at] & 0xC0 != 0x80)
    return next(starts, len(masked))
