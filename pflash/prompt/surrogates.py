"""Half of a character, as JavaScript leaves it when it cuts an emoji, becomes U+FFFD."""

import re
from itertools import islice
from typing import Any

_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
# Each begins with a literal, which lets the search skip plain text quickly.
_ESCAPED = re.compile(rb"\\u[dD](?:%b(?!\\u[dD]%b)|%b(?<!\\u[dD]%b.{6}))" % (_HIGH, _LOW, _LOW, _HIGH))
_ENCODED = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_IN_TEXT = re.compile("[\ud800-\udfff]")
_MOST_IN_JSON = 500_000


def mended_json(data: bytes) -> bytes:
    """Any beyond the limit stay, for the parser to refuse."""
    mended, masked = bytearray(data), data.replace(b"\\\\", b"__")  # an escaped backslash opens no escape
    for pattern, replacement in ((_ESCAPED, rb"\ufffd"), (_ENCODED, "\ufffd".encode())):
        for match in islice(pattern.finditer(masked), _MOST_IN_JSON):
            mended[match.start() : match.end()] = replacement
    return bytes(mended)


def mended(value: Any) -> Any:
    """A copy of JSON data."""
    if isinstance(value, str) and not value.isascii() and _IN_TEXT.search(value):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return [mended(item) for item in value] if isinstance(value, list | tuple) else value
