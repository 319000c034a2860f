"""The closure tries its patterns only where they may match. They must match nowhere else."""

from pathlib import Path

import numpy as np
import pytest

from pflash.compression.closure import definitions
from pflash.compression.closure.document import Document
from pflash.compression.closure.marks import marked, may_be_marked
from pflash.compression.closure.syntax import HEAD_LENGTH, kind_of, may_be_code
from pflash.compression.views.layout import Layout
from pflash_tools.evaluation.suite.cases import materials

NAMES = ["Apache-2.0.txt", "history.ru.txt", "faq.zh.txt", "playwright-cli.md", "range.js", "reading.cpp", "shlex.py"]
RARE = "iv. Fees\n\nfees\n====\n\nFee means 1\nRate – 2\nMTU stands for 3\n"
RARE += "(SLA) **Term**\nCreate Table t\nfn f\nall: a\n\tb\n"


@pytest.fixture(scope="module")
def document():
    texts = [Path(__file__).with_name("sources.txt").read_text(), RARE, *(materials()[name].text for name in NAMES)]
    return Document([Layout(text.encode()) for text in texts])


def test_no_code_is_passed_over(document):
    passed = [line for line in np.flatnonzero(~may_be_code(document)).tolist() if document.line(line)]
    assert len(passed) > 300
    assert not [line for line in passed if kind_of(document, line, document.line(line)[:HEAD_LENGTH], False)]


def test_no_heading_or_item_is_passed_over(document):
    passed = [line for line in np.flatnonzero(~may_be_marked(document)).tolist() if document.line(line)]
    assert len(passed) > 300
    assert not [line for line in passed if marked(document, line, "", False, ())]


def test_no_marked_term_is_passed_over(document):
    wanted = [(it.span(it.lastgroup), it.lastgroup) for it in definitions._MARKED.finditer(document.text)]
    assert {how for _, how in wanted} == {"quoted", "bold", "short", "opening"}
    assert list(definitions._marks(document)) == wanted
