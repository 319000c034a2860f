"""A file as a request carries it: a data URL, or bare base64."""

import base64
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pflash.errors import RequestError

_IMAGE_OPENINGS = {"iVBORw0KGg": "png", "/9j/": "jpeg", "_9j_": "jpeg", "UklGR": "webp", "R0lGOD": "gif"}
_DATA_URL = re.compile(r"(?:\s{0,8}data:([^,;]{0,100})[^,]{0,300},)*\s*", re.IGNORECASE)
_PIECE_CHARACTERS = 1 << 17  # base64 is never copied whole, and a short request waits for one piece many times
_URL_SAFE, _FILLERS = bytes.maketrans(b"-_", b"+/"), b" \t\r\n="


@dataclass(frozen=True)
class SentFile:
    text: str
    begin: int  # of its base64
    label: str  # the type that the client named, such as image/png, if any

    @classmethod
    def of(cls, given: object) -> "SentFile":
        text = given if isinstance(given, str) else ""
        head = _DATA_URL.match(text, endpos=1000)
        assert head
        return cls(text, head.end(), (head[1] or "").lower())

    @property
    def image_type(self) -> str | None:
        """By its first bytes."""
        kinds = (kind for opening, kind in _IMAGE_OPENINGS.items() if self.text.startswith(opening, self.begin))
        return next((f"image/{kind}" for kind in kinds), None)

    def pieces(self) -> Iterator[bytes]:
        """Of its base64, in the usual alphabet, without white space and padding."""
        for start in range(self.begin, len(self.text), _PIECE_CHARACTERS):
            piece = self.text[start : start + _PIECE_CHARACTERS].encode(errors="replace").rstrip(b"=")
            is_plain = not any(byte in piece for byte in b"-_" + _FILLERS)  # ten times quicker than translating
            yield piece if is_plain else piece.translate(_URL_SAFE, _FILLERS)

    def data(self) -> bytes:
        """An error leaves it to the caller to name the file."""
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
