"""Reads plain text as editors and shells save it."""

import codecs
import sys
from pathlib import Path

from pflash.errors import RequestError

# UTF-32's marks come first, because one of them begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_OPENINGS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b")


def read_bytes(file: str) -> bytes:
    """`-` is standard input."""
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise RequestError(f"{file}: {error.strerror}") from None


def read_document(file: str) -> str:
    """Its lines end in a line feed, however they were saved."""
    data = read_bytes(file)
    for encoding in () if data.startswith(_BINARY_OPENINGS) else _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise RequestError(f"{file} is not plain text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text")


def _likely_encodings(data: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    if b"\0" not in data:
        return ["utf-8", "cp1252"]
    # Without a mark, UTF-16 shows in the zero halves of its ASCII characters, which are all on one side.
    even, odd = data[::2].count(0), data[1::2].count(0)
    return ["utf-16-le"] if odd > 8 * even + 1 else ["utf-16-be"] if even > 8 * odd + 1 else []
