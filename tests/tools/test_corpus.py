import gzip
import json
import random

import pytest

from pflash.errors import RequestError
from pflash_tools.corpus.composing import ALL_STYLES, Composer
from pflash_tools.corpus.pasting import pasted_requests
from pflash_tools.corpus.records import DataSet, Passage, Question, RequestRecord, read_data_sets
from pflash_tools.corpus.structure import json_units, markdown_units, python_units
from support.prompts import renderer
from support.talks import tokens_in

RECORD = {"question": "Where?", "answers": [1984], "passages": [{"text": "Café"}], "gold": [0]}


def openings(structured, length=5):
    return [structured.text[start : start + length].decode() for start in structured.starts]


def test_units_come_from_structure():
    python = "import a\nimport b\n\n# é why\n@cached\ndef f():\n\n    x = 1\nY = 2\nclass C:\n    def m(self): ...\n"
    assert openings(python_units(python)) == ["impor", "# é ", "Y = 2", "class", "    d"]
    markdown = "# Title\n\nFirst\nline\n\n```\ncode\n\n# more\n```\n\nLast one\n## Next\ntext"
    assert openings(markdown_units(markdown)) == ["# Tit", "```\nc", "Last ", "## Ne"]
    array = json_units([{"é": 1}, {"b": [{"c": 2}]}], None, as_lines=False)
    assert openings(array) == ['{"é"', '{"b":'] and len(json.loads(array.text)) == 2


@pytest.mark.parametrize("titles", ["Story", "Title {}"])
def test_each_question_is_asked_once_in_a_document_that_has_its_evidence(titles):
    def passages(text):
        return tuple(Passage(title=titles.format(n), text=f"text {text} part {n} " + "word " * 20) for n in range(text))

    questions = [
        Question(question=f"text {size} part {part} ", passages=passages(size), gold=(part,))
        for size in (2, 3, 5, 60)
        for part in range(0, size, 2)
    ]
    documents = list(Composer(renderer().tokenizer, 1500, ALL_STYLES, "seed").documents(questions, 4))
    assert sorted(ask.question for text in documents for ask in text.asks) == sorted(q.question for q in questions)
    for text in documents:
        assert 1300 < tokens_in(text.text.decode()) < 1550 and len(text.asks) <= 4
        for ask in text.asks:
            assert [text.text[slice(*text.bodies[at])].startswith(f"{ask.question} ".encode()) for at in ask.gold] == [
                True
            ]


def test_requests_stand_first_last_and_amid_with_and_without_marks_and_separators():
    context = "\n\n".join(f"Paragraph {number} says much. It goes on for a while longer." for number in range(12))
    data = DataSet("own", requests=[RequestRecord(request="Where is the key?", context=context)])
    made = list(pasted_requests([data], [markdown_units(context)], 200, random.Random(0)))
    assert all(b"here is the key" in item.text[slice(*item.request)] for item in made)
    places = {(item.request.begin == 0, item.request.end == len(item.text)) for item in made}
    assert places == {(True, False), (False, True), (False, False)}
    assert {b"?" in item.text for item in made} == {b"\n" in item.text for item in made} == {True, False}


def test_sets_are_named_after_their_files_and_may_be_gzipped(tmp_path):
    (tmp_path / "own.dev.jsonl.gz").write_bytes(gzip.compress(json.dumps(RECORD).encode("utf-16")))
    (tmp_path / "own.more.jsonl").write_text('{"request": " Why? "}')
    (data,) = read_data_sets([str(path) for path in tmp_path.iterdir()])
    assert (data.name, data.questions[0].answers, data.requests[0].request) == ("own", ("1984",), "Why?")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (json.dumps(RECORD | {"gold": [1]}).encode(), "line 1: .*gold must count from 0"),
        (json.dumps(RECORD | {"question": " "}).encode(), "line 1: question"),
        (b'\n{"messages": []}', "line 2: each line must be an object"),
        (b"\n", "has no records"),
        (gzip.compress(b"{}" * 99)[:-9], "damaged or cut short"),
    ],
    ids=range(5),
)
def test_bad_data_is_refused(tmp_path, data, message):
    (tmp_path / "set.jsonl").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_data_sets([str(tmp_path / "set.jsonl")])
