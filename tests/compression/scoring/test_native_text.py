"""The native scans of text, each against the regular expression or the formula that defines it."""

import random
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from pflash import _native
from pflash.compression.closure import terms
from pflash.compression.closure.document import characters_of
from pflash.compression.scoring.words import words_of

PARTS = [*".!?\"')] \t\r\n\n\x0b\xa0\u3000。！？।؟-_东京塔é😀", "ab", "Cd", "1", "2.5", ". ", "\n \n"]
DICE = random.Random(0)
TEXTS = ["".join(DICE.choices(PARTS, k=size)) for size in [*range(40)] * 10 + [9000]]


@pytest.mark.parametrize("at_any_line", [False, True])
def test_sentence_ends(at_any_line):
    pattern = (r"""[.!?]["')\]]?\s|\n[ \t\r]*\n|。|！|？|।|؟""" + r"|\n" * at_any_line).encode()
    for text in map(str.encode, TEXTS):
        assert _native.sentence_ends(text, at_any_line).tolist() == [it.end() for it in re.finditer(pattern, text)]


def test_only_long_lines_fall_into_sentences():
    stop = re.compile(r"""([.!?]["')\]]?(?=\s)|。|！|？)\s*""".encode())
    for text in map(str.encode, TEXTS):
        lines = (stop.sub(rb"\1\n", it) if len(it) > 12 else it for it in map(bytes.strip, text.split(b"\n")))
        found = [text[begin:end] for begin, end in zip(*_native.lines_or_sentences(text, 12), strict=True)]
        assert found == [part for line in lines for part in line.split(b"\n") if part]


def test_lines_and_their_indents():
    blanks = " \t\r\x0b\xa0\u3000"
    for text in TEXTS:
        starts, firsts, lasts, indents = _native.find_lines(characters_of(text + "\n"))
        lines = text.split("\n")
        assert [text[begin : end - 1] for begin, end in pairwise(starts)] == lines
        assert [text[begin:end] for begin, end in zip(firsts, lasts, strict=True)] == [it.strip(blanks) for it in lines]
        wide = [line.replace("\t", " " * 8) for line in lines]
        assert indents.tolist() == [len(it) - len(it.lstrip(blanks)) if it.strip(blanks) else -1 for it in wide]


def test_the_rankers_words():
    for text in TEXTS:
        runs = re.findall(r"\d+(?:\.\d+)*|[a-zé]+|[东京塔]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower())
        pairs = (re.findall("(?=(..))", run) or [run] if run[0] in "东京塔" else [run] for run in runs)
        assert words_of(text.encode()) == [word for each in pairs for word in each]


def test_the_closures_words_have_shapes_and_share_a_key_if_they_share_a_stem():
    text = "keys Key, KEY 12 AB-12 x_1 camelCase книга книги 东京 tables tablet"
    words = terms.Words(characters_of(text))
    found = [text[begin:end] for begin, end in zip(words.begins, words.ends, strict=True)]
    shapes, keys = dict(zip(found, words.shapes, strict=True)), dict(zip(found, words.keys, strict=True))
    assert found[-5:-2] == ["东", "东京", "京"] and shapes["东京"] == terms.UNSPACED_PAIR
    assert words.shapes[:4].tolist() == [terms.PLAIN, terms.CAPITALISED, terms.CAPITALS, terms.NUMBER]
    assert words.shapes[5:8].tolist() == [terms.CODE] * 3
    assert keys["Key"] == keys["KEY"] and keys["книга"] == keys["книги"] and keys["tables"] != keys["tablet"]


def test_ranges_are_numbered_by_first_use_and_counted_by_segment():
    dice = np.random.default_rng(0)
    data, begins = dice.integers(0, 3, 500), dice.integers(0, 495, 9000)
    ends, seen = begins + dice.integers(0, 6, len(begins)), {}
    wanted = [seen.setdefault(tuple(data[begin:end]), len(seen)) for begin, end in zip(begins, ends, strict=True)]
    numbers, firsts = _native.number_ranges(data, begins, ends)
    assert numbers.tolist() == wanted and firsts.tolist() == [wanted.index(number) for number in range(len(seen))]

    cuts = [0, 0, 700, 701, 8000]
    counted = Counter((term, at) for at, span in enumerate(pairwise(cuts)) for term in wanted[slice(*span)])
    starts, segments, counts = _native.count_postings(numbers, cuts, len(seen))
    postings = zip(np.repeat(np.arange(len(seen)), np.diff(starts)), segments, strict=True)
    assert list(zip(postings, counts, strict=True)) == sorted(counted.items())


def test_places_outside_the_data_are_refused():
    with pytest.raises(_native.NativeError, match="outside the data"):
        _native.number_ranges(np.zeros(3, np.int64), [0], [4])
    with pytest.raises(_native.NativeError, match="a term is out of range"):
        _native.count_postings([2], [0, 1], 2)
    with pytest.raises(_native.NativeError, match="a segment is out of range"):
        _native.count_postings([1], [0, 2], 2)
