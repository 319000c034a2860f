"""A body that is read in blocks, against the standard library's parser."""

import json
import random

import pytest

from luce_server.protocols import large_json
from luce_server.protocols.large_json import has_more_values, parse_in_blocks

PARTS = ["a", "digits 123", "\\", '"', "\n", "é", "中", "😀", "\\u0041", "\x01", ",[{", "\ud83d ", " \ude00"]


@pytest.fixture(params=[20, 23, 64])
def small_blocks(request, monkeypatch):
    monkeypatch.setattr(large_json, "_BLOCK_BYTES", request.param)


def bodies():
    seeded = random.Random(0)
    for _ in range(150):
        parts = seeded.sample(PARTS, seeded.randint(1, 4))
        key, first, second = ("".join(seeded.choices(parts, k=seeded.randrange(90))) for _ in range(3))
        body = {"k" + key: [first, 1.5, None], "": {"text": second}}
        yield json.dumps(body, ensure_ascii=seeded.random() < 0.5).encode(errors="surrogatepass")


def test_wherever_the_blocks_end_the_body_is_the_same(small_blocks):
    for data in bodies():
        wanted = json.dumps(json.loads(data), ensure_ascii=False)
        mended = wanted.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert parse_in_blocks(bytearray(data)) == json.loads(mended)


def test_only_values_are_counted(small_blocks):
    for data in bodies():
        assert has_more_values(bytearray(data), 5) and not has_more_values(bytearray(data), 6)


def test_the_parser_never_gets_a_long_string_whole(monkeypatch):
    sizes, parse = [], large_json.parse_json
    monkeypatch.setattr(large_json, "parse_json", lambda text: sizes.append(len(text)) or parse(text))
    assert parse_in_blocks(bytearray(json.dumps(["中\n" * 500_000]).encode())) == ["中\n" * 500_000]
    assert max(sizes) < 600_000


@pytest.mark.parametrize("fault", [b"\xff", b"\\x", b"\n", b'"', b"\x80" * 99])
def test_a_fault_within_a_long_string_is_found(small_blocks, fault):
    with pytest.raises(ValueError):
        parse_in_blocks(bytearray(b'["' + b"a" * 200 + fault + b"a" * 200 + b'"]'))
