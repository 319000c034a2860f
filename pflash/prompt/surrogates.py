"""Half of a character, as JavaScript leaves it when it cuts an emoji, becomes U+FFFD."""

import re
from typing import Any

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_IN_JSON = re.compile(rb"%b(?!%b)|%b(?<!%b%b)|\xed[\xa0-\xbf][\x80-\xbf]" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_REPLACEMENTS = {6: rb"\ufffd", 3: "\ufffd".encode()}  # by length: an escape, or the bytes themselves
_IN_TEXT = re.compile("[\ud800-\udfff]")


def mended_json(data: bytes | bytearray) -> bytearray:
    mended = bytearray(data)
    for match in _IN_JSON.finditer(data.replace(b"\\\\", b"__")):  # an escaped backslash opens no escape
        mended[match.start() : match.end()] = _REPLACEMENTS[len(match[0])]
    return mended


def mended(value: Any) -> Any:
    """A copy of JSON data."""
    if isinstance(value, str) and not value.isascii() and _IN_TEXT.search(value):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return [mended(item) for item in value] if isinstance(value, list | tuple) else value
