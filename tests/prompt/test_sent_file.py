import base64
import textwrap

import pytest

from pflash.errors import RequestError
from pflash.prompt import sent_file
from pflash.prompt.sent_file import SentFile
from support.pictures import noise, saved

DATA = saved(noise(0), "JPEG").ljust(4000, b"\0")  # of a length that needs padding
PLAIN = base64.b64encode(DATA).decode()
SPELLINGS = {
    "plain": PLAIN,
    "unpadded": PLAIN.rstrip("="),
    "URL-safe": base64.urlsafe_b64encode(DATA).decode(),
    "as the base64 command wraps it": base64.encodebytes(DATA).decode(),
    "in an indented block": "".join(f"\r\n\t          {line}" for line in textwrap.wrap(PLAIN, 64)),
}


@pytest.mark.parametrize("head", ["", "data:image/jpeg;base64,", "data:image/JPG;name=a.jpg;base64,"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_base64_gives_the_same_file(head, spelling, monkeypatch):
    monkeypatch.setattr(sent_file, "_PIECE_CHARACTERS", 1001)
    sent = SentFile.of(head + SPELLINGS[spelling])
    assert (sent.data(), sent.image_type) == (DATA, "image/jpeg")
    assert b"".join(sent.pieces()).decode() == SPELLINGS["unpadded"] != PLAIN


@pytest.mark.parametrize(
    ("given", "cause"), [("YQ==YmNkZQ==", "not base64 throughout"), ("data:text/plain,YWJj", ";base64")]
)
def test_what_only_looks_like_base64_is_not_misread(given, cause):
    with pytest.raises(RequestError, match=cause):
        SentFile.of(given).data()
