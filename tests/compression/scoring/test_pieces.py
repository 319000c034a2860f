"""The sentences that the encoder reads, and the parts of a question."""

import random

import numpy as np
import pytest

from pflash.compression.scoring.pieces import CutBack, Pieces, as_read, clauses_of, pieces_of, sentences_of
from pflash.prompt.prompt import Span

WRAPPED = "The ferry leaves the harbour\nat a quarter past six. Yes. It returns before the night falls.\n\n"


def cut(text):
    data = text.encode()
    return as_read(data, pieces_of(data, [Span(0, len(data))]))


def lengths(texts):
    return np.array([[len(text)] for text in texts], np.float32).reshape(-1, 1)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_wrapped_sentence_is_one_piece_and_a_short_one_joins_the_next(newline):
    pieces = cut((WRAPPED + "A title of its own\nand some more").replace("\n", newline))
    assert [" ".join(piece.split()) for piece in pieces] == [
        "The ferry leaves the harbour at a quarter past six.",
        "Yes. It returns before the night falls.",
        "A title of its own and some more",
    ]


def test_sentences_end_without_spaces_too():
    assert cut("渡轮在六点一刻离开港口。它在天黑之前返回码头。") == [
        "渡轮在六点一刻离开港口。",
        "它在天黑之前返回码头。",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_any_runs_and_are_short(seed):
    chance = random.Random(seed)
    text = "".join(chance.choices(["word ", "x" * 90, ". ", "\n", "\n\n", "。", "字" * 30], k=300)).encode()
    edges = sorted(chance.sample(range(len(text) + 1), 8))
    runs, inner = (
        [Span(*edges[at : at + 2]) for at in range(0, 8, 2)],
        [Span(edges[0] + 1, edges[1]), Span(*edges[4:6])],
    )
    read = Pieces(spans := pieces_of(text, runs), lengths(as_read(text, spans)))
    cut = CutBack(text, spans, inner)
    for wanted, pieces in ((runs, read), (inner, cut.pieces(read.vectors, lengths(cut.new_texts)))):
        assert [at for piece in pieces.spans for at in range(*piece)] == [at for run in wanted for at in range(*run)]
        assert np.diff(pieces.spans).max() <= 320
        assert np.array_equal(pieces.vectors, lengths(as_read(text, pieces.spans)))


def test_only_the_pieces_that_touch_the_question_are_read_again():
    text = b"The ferry leaves at a quarter past six. Tickets are sold on board\nwhen does it leave\nand cost two euros."
    begin, pieces = text.index(b"when"), pieces_of(text, [Span(0, len(text))])
    cut = CutBack(text, pieces, [Span(0, begin), Span(begin + 18, len(text))])
    assert cut.new_texts == ["Tickets are sold on board", "and cost two euros."]


def test_a_question_falls_into_sentences_and_clauses_but_a_list_of_names_does_not():
    text = b"Who wrote the book, and when was it filmed? Where is Pontotoc County, Oklahoma?"
    first, second = sentences_of(text, Span(0, len(text)))
    assert [text[slice(*it)] for it in clauses_of(text, first)] == [
        b"Who wrote the book, ",
        b"and when was it filmed? ",
    ]
    assert clauses_of(text, second) == [second]
