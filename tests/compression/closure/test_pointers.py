import re

import pytest

from pflash.compression.closure.pointers import pointed_at
from support.closure import FORMS, layout_of, pointed, shown

ROWS = "".join(f"row <{number}> of the text\n" for number in range(1, 301))


def rows_in(text):
    return [int(number) for number in re.findall(r"<(\d+)>", text)]


@pytest.mark.parametrize(
    ("asked", "rows"),
    [
        ("Show me lines 200-230", range(200, 231)),
        ("lines 7 to 9, please", range(7, 10)),
        ("What is on L40?", [40]),
        ("L40-L42", range(40, 43)),
        ("lines 3, 5 and 10–11", [3, 5, 10, 11]),
        ("between lines 20 and 23", range(20, 24)),
        ("from line 298 to the end", range(298, 301)),
        ("It fails at src/meter.py:88", [88]),
        ("It fails at other.py:88", []),
        ("line 5 of other.py", []),
        ("the last 20 lines", range(281, 301)),
        ("the first three lines", range(1, 4)),
        ("the last line", [300]),
        ("Zeig mir die Zeilen 12 bis 14", range(12, 15)),
        ("les 2 dernières lignes", [299, 300]),
        ("Muestra las líneas 4 a 6", range(4, 7)),
        ("Покажи строки с 4 по 6", range(4, 7)),
        ("请显示第20到22行", range(20, 23)),
        ("最后3行", range(298, 301)),
        ("15行目から17行目を見せて", range(15, 18)),
        ("print 200-203", range(200, 204)),
        ("sed -n '20,22p'", range(20, 23)),
        ("lines 3,5", [3, 5]),
        ("What is on the twelfth line?", [12]),
        ("the 2 lines after line 50", range(48, 53)),
        ("everything from line 298", range(298, 301)),
        ("Why does line 5 fail after the upgrade?", [5]),
        ("up to line 3", range(1, 4)),
        ("the end of the file", range(281, 301)),
        ("die letzten drei Zeilen", range(298, 301)),
        ("de la ligne 20 à la ligne 22", range(20, 23)),
        ("с 20-й по 22-ю строки", range(20, 23)),
        ("20-22. satırları göster", range(20, 23)),
        ("الأسطر من 20 إلى 22", range(20, 23)),
        ("20번 줄부터 22번 줄까지", range(20, 23)),
        ("第二十行到第二十二行", range(20, 23)),
        ("Thanks, that is 100 times better.", []),
    ],
)
def test_lines_are_found(asked, rows):
    assert rows_in(pointed(asked, ROWS, 'read {"path": "src/meter.py"}')) == list(rows)


@pytest.mark.parametrize("form", FORMS)
def test_lines_are_found_in_every_form(form):
    assert rows_in(pointed("lines 200-202", FORMS[form](ROWS))) == [200, 201, 202]


def test_lines_go_by_the_tool_s_numbers():
    listing = "".join(FORMS["cat -n"](ROWS).splitlines(keepends=True)[100:])
    assert rows_in(pointed("lines 150-151", listing)) == [150, 151]


@pytest.mark.parametrize("paste", ["Here is the file:\n\n{}\nWhat is it?", "See\nthis\n```\n{}```\nWhat is it?"])
def test_lines_of_a_paste_count_from_its_start_too(paste):
    assert {20, 21} <= set(rows_in(pointed("lines 20-21", paste.format(ROWS))))
    assert {299, 300} <= set(rows_in(pointed("the last 2 lines", paste.format(ROWS))))


LICENCE = """Licence

  6. You may copy the work <1> as often as you like, and on any medium that
you like. See section
7. It has <2> more.

  7. If a court rules otherwise <3>, you may not copy the work at all, for
any purpose:

    a) in print <4>; or

    b) on a disk <5>.

This paragraph <6> is of the same section, and says "so be
it" twice.

  8. The end <7> comes when the work is no longer copied by anyone at all,
anywhere.
"""
MANUAL = """# Manual

## Getting started

Unpack it <1>.

### On Windows

Run it <2>.

## Limits

Step 1: Open <3>.

Step 2: Close <4>.

## Chapter IV: Care

Oil it <5>.
"""


@pytest.mark.parametrize(
    ("text", "asked", "marks"),
    [
        (LICENCE, "Quote section 7 word for word.", [3, 4, 5, 6]),
        (LICENCE, "Zitiere Abschnitt 7.", [3, 4, 5, 6]),
        (LICENCE, "第七条说了什么？", [3, 4, 5, 6]),
        (LICENCE, "What does § 7(b) say?", [5]),
        (LICENCE, "sections 6 and 8", [1, 2, 7]),
        (LICENCE, "clauses 7-8", [3, 4, 5, 6, 7]),
        (LICENCE, "Zitiere den siebten Abschnitt.", [3, 4, 5, 6]),
        (LICENCE, "Cita la sección siete.", [3, 4, 5, 6]),
        (LICENCE, "Mitä kohta 7 sanoo?", [3, 4, 5, 6]),
        (LICENCE, "7(a) and (b)", [4, 5]),
        (LICENCE, "Find the bit that goes when the work is no longer copied", [7]),
        (LICENCE, "the last section", [7]),
        (LICENCE, "Where does it say “So be it”?", [6]),
        (LICENCE, "Thanks, that's all I need. It's fine.", []),
        (MANUAL, "What is under getting started?", [1, 2]),
        (MANUAL, "Read me the Limits section", [3, 4]),
        (MANUAL, "Explain step two", [4]),
        (MANUAL, "Summarise chapter 4", [5]),
        ("第一条 总则<1>。\n第十二条 期限<2>。\n另有规定<3>。\n第十三条 附则<4>。\n", "请引用第12条", [2, 3]),
        ("One <1>.\n\fTwo <2>.\n\nMore <3>.\n\fThree <4>.\n", "What is on page 2?", [2, 3]),
        ("--- Page 1 ---\nOne <1>.\n--- Page 2 ---\nTwo <2>.\n--- Page 3 ---\nThree <3>.\n", "page 2", [2]),
    ],
)
def test_a_division_comes_with_its_whole_extent(text, asked, marks):
    assert rows_in(pointed(asked, text)) == marks


SOURCE = """def dedent(text):
    <1>

    <2>

class Reader:
    def close(self):
        <3>

class Writer:
    def close(self):
        <4>

    def write_all(self):
        <5>
"""


@pytest.mark.parametrize(
    ("asked", "marks"),
    [
        ("What does dedent do?", [1, 2]),
        ("Show Dedent", [1, 2]),
        ("Show Writer.close", [4]),
        ("write_all是什么", [5]),
        ("the Writer class", [4, 5]),
    ],
)
def test_an_identifier_means_its_definition(asked, marks):
    assert rows_in(pointed(asked, SOURCE)) == marks


@pytest.mark.parametrize(
    "report",
    [
        "________ {name} ________\n\n    def {name}():\n>       check()\n_ _ _ _ _ _ _\nE   wrong <{n}>\n\n",
        "=" * 70 + "\nFAIL: {name} (t.Case.{name})\n" + "-" * 70 + "\nTraceback:\n  File x\nError: <{n}>\n\n",
        "--- FAIL: {name} (0.00s)\n    t.go:3: wrong\n\n    t.go:4: <{n}>\n",
        "---- tests::{name} stdout ----\nthread panicked\n  left: 1\n\nnote <{n}>\n\n",
        "  ● parser › {name}\n\n    expect(received)\n\n    at <{n}>\n\n",
        "[ RUN      ] Suite.{name}\nt.cc:3: Failure\n\nwrong <{n}>\n[  FAILED  ] Suite.{name}\n",
    ],
)
def test_a_test_means_its_own_report(report):
    names = ["test_parse", "test_parse_dates", "test_print"]
    log = "".join(report.format(name=name, n=n) for n, name in enumerate(names))
    for n, name in enumerate(names):
        assert rows_in(pointed(f"What was the error in {name}?", log)) == [n]


@pytest.mark.parametrize(
    ("asked", "marks"), [("section 2", [[2], [4], [6]]), ("the last section", [[2], [4], [6]]), ("", [[], [], []])]
)
def test_each_message_is_numbered_in_its_own_way(asked, marks):
    texts = [
        "Section 1. A\nOne <1>.\n\nSection 2. B\nTwo <2>.\n",
        "1. One <3>.\n\n2. Two <4>.\n",
        "# A\n<5>\n# B\n<6>\n",
    ]
    layouts = [layout_of(text) for text in texts]
    needed = pointed_at(asked, layouts, [""] * 3)
    assert [rows_in(shown(layout, needed, index)) for index, layout in enumerate(layouts)] == marks


@pytest.mark.parametrize(
    "asked",
    ["Say it in 3 lines.", "A two-line answer, please", "3行で要約して", "Is it 7?", "Try 10-12", "The bottom line?"],
)
def test_a_number_that_may_mean_something_else_is_no_place(asked):
    needed = pointed_at(asked, [layout_of(LICENCE)], [""])
    assert [each.reason for each in needed if each.reason.startswith("named")] == []


PAGED = (
    "[Page 1]\n1. Fees <1>\n\n[Page 2]\nare due <2>.\n\n2. End <3>.\n\n[Page 3]\nSigned <4>.\n\n[Page 1]\nOther <5>.\n"
)


@pytest.mark.parametrize("form", ["plain", "crlf", "json"])
@pytest.mark.parametrize(
    ("asked", "marks"), [("page 1", [1, 5]), ("pages 2-3", [2, 3, 4]), ("the last page", [4, 5]), ("section 1", [1, 2])]
)
def test_pages_lie_across_sections(asked, marks, form):
    assert rows_in(pointed(asked, FORMS[form](PAGED + "\n" * 200))) == marks


def test_a_question_amid_the_text_is_not_its_own_heading():
    text = "Birds\n\n" + "They sing.\n\n" * 20 + "Why did the sparrow leave?\n\nCats hunt.\n\nDogs\n\nThey bark.\n"
    assert "Cats hunt" not in pointed("Why did the sparrow leave?", text)
