"""Half of a character, as JavaScript leaves it when it cuts an emoji, becomes U+FFFD."""

import re
from itertools import islice
from typing import Any

_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
# Each begins with a literal, which lets the search skip plain text quickly.
_ESCAPED = re.compile(rb"\\u[dD](?:%b(?!\\u[dD]%b)|%b(?<!\\u[dD]%b.{6}))" % (_HIGH, _LOW, _LOW, _HIGH))
_ENCODED = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_MOST_IN_JSON, _BLOCK = 500_000, 1 << 20


def mended_json(data: bytes) -> bytes:
    """Any beyond the limit stay, for the parser to refuse."""
    mended, masked = bytearray(data), data.replace(b"\\\\", b"__")  # an escaped backslash opens no escape
    for pattern, replacement in ((_ESCAPED, rb"\ufffd"), (_ENCODED, "\ufffd".encode())):
        for match in islice(pattern.finditer(masked), _MOST_IN_JSON):
            mended[match.start() : match.end()] = replacement
    return bytes(mended)


def mended(value: Any) -> Any:
    """A copy of JSON data."""
    if isinstance(value, str):
        is_whole = value.isascii() or _encodes(value)
        return value if is_whole else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return [mended(item) for item in value] if isinstance(value, list | tuple) else value


def _encodes(text: str) -> bool:
    """Several times quicker than a search for the halves."""
    try:
        return all(text[start : start + _BLOCK].encode() for start in range(0, len(text), _BLOCK))
    except UnicodeEncodeError:
        return False
