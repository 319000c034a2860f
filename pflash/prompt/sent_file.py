"""A file as a request carries it: a data URL, or bare base64."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pflash.errors import RequestError

_IMAGE_OPENINGS = {"iVBORw0KGg": "png", "/9j/": "jpeg", "_9j_": "jpeg", "UklGR": "webp", "R0lGOD": "gif"}
_DATA_URL = re.compile(r"(?:\s{0,8}data:([^,;]{0,100})([^,]{0,300}),)*\s*", re.IGNORECASE)
# Not UTF-8, which some clients say of any file, nor those of Python's codecs that are no character sets.
_CHARSET = re.compile(r';\s*charset="?((?:utf-?(?:16|32)|windows|iso|cp|latin|gb|big5|euc|shift|koi8)[\w-]*)', re.A)
_PIECE_CHARACTERS = 1 << 17  # base64 is never copied whole, and a short request waits for one piece many times
_URL_SAFE, _SPACES = bytes.maketrans(b"-_", b"+/"), b" \t\r\n"


@dataclass(frozen=True)
class SentFile:
    text: str
    begin: int  # of its base64
    end: int  # before the padding
    label: str  # the type that the client named, such as image/png, if any
    parameters: str  # what follows that, such as ;base64

    @classmethod
    def of(cls, given: object) -> "SentFile":
        text = given if isinstance(given, str) else ""
        head = _DATA_URL.match(text, endpos=1000)
        assert head
        end = len(text) - len(tail := text[-1000:]) + len(tail.rstrip("=" + _SPACES.decode()))
        return cls(text, head.end(), end, (head[1] or "").lower(), (head[2] or "").lower())

    @property
    def charset(self) -> str | None:
        return found[1] if (found := _CHARSET.search(self.parameters)) else None

    @property
    def image_type(self) -> str | None:
        """By its first bytes."""
        kinds = (kind for opening, kind in _IMAGE_OPENINGS.items() if self.text.startswith(opening, self.begin))
        return next((f"image/{kind}" for kind in kinds), None)

    def pieces(self) -> Iterator[bytes]:
        """Of its base64, in the usual alphabet, without white space."""
        for start in range(self.begin, self.end, _PIECE_CHARACTERS):
            piece = self.text[start : min(start + _PIECE_CHARACTERS, self.end)].encode(errors="replace")
            is_plain = not any(byte in piece for byte in b"-_" + _SPACES)  # ten times quicker than translating
            yield piece if is_plain else piece.translate(_URL_SAFE, _SPACES)

    def data(self) -> bytes:
        """An error leaves it to the caller to name the file."""
        if self.label.startswith("text/") and "base64" not in self.parameters:
            raise RequestError("is a data: URL without ;base64, and only base64 is read")
        file, left = io.BytesIO(), b""
        try:
            for piece in self.pieces():
                whole = len(piece := left + piece) // 4 * 4
                file.write(base64.b64decode(piece[:whole], validate=True))
                left = piece[whole:]
            file.write(base64.b64decode(left + b"=" * (-len(left) % 4), validate=True))
        except ValueError:
            raise RequestError("is cut short, or is not base64 throughout") from None
        return file.getvalue()
