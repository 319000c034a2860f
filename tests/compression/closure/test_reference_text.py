"""Manuals, recipes and other text that is made of many like parts."""

import pytest

from pflash.compression.closure.dependencies import closure
from support.closure import FORMS, closed, layout_of, pointed, shown, span_of

MAN_PAGE = (
    """OPTIONS
       -o, --non-unique
           Allows a second account with an existing number.

           Both can then read the same files.

           It is valid only together with the next one.

       -O FILE, --output FILE
           Writes a report.

       -r  Makes an account for a service.
           No home is made for it.

ERRORS
       EBUSY  The directory is a mount point,
              or the root of a process.

       EROFS  The disk cannot be written.
"""
    + "\n" * 20
)


@pytest.mark.parametrize("form", FORMS)
def test_evidence_brings_its_entry_and_the_terms_above_it(form):
    kept = closed(FORMS[form](MAN_PAGE), "Both can then read")
    assert all(words in kept for words in ("OPTIONS", "--non-unique", "existing number", "valid only"))
    assert "report" not in kept


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        ("What does -o do?", ["valid only"]),
        ("and -O?", ["report"]),
        ("explain --output", ["report"]),
        ("-rは何ですか", ["No home"]),
        ("I get EBUSY", ["root of a process"]),
        ("Is the co-op open, or e-mail down?", []),
    ],
)
def test_a_term_points_at_its_entry(asked, wanted):
    kept = pointed(asked, MAN_PAGE)
    assert [it for it in ("valid only", "report", "No home", "root of a process", "disk") if it in kept] == wanted


def test_a_title_that_recurs_heads_a_part_of_the_section_above_it():
    part = "{0}\n\nWhat is covered\n\nWe pay up to {1} pounds.\n\nWhat is not covered\n\n{2} are left out.\n\n"
    rows = ("Baggage", 900, "Phones"), ("Delay", 100, "Strikes"), ("Dentists", 300, "Crowns")
    policy = "".join(part.format(*row) for row in rows)
    kept = closed(policy, "up to 100 pounds")
    assert "Delay" in kept and "Strikes" in kept and "Phones" not in kept and "Crowns" not in kept
    assert "Phones" in pointed("What of Baggage?", policy)


def test_a_step_brings_the_others_across_a_page_s_footer():
    steps = "1. Open the flap.\n2. Pull out the hose.\n3. Let it drain.\n\nModel W8 - 3 of 5\n\n4. Screw it tight.\n"
    assert "Screw it tight" in closed(f"{steps}\n{'It hums. ' * 40}", "Open the flap")


def test_a_heading_may_stand_right_under_a_rule():
    text = "".join(f"{'~' * 70}\n   Lesson 1.{at}: KEYS\n\nPress key <{at}> now.\n\n" for at in range(1, 5))
    kept = pointed("What is in lesson 1.3?", text)
    assert "<3>" in kept and "<2>" not in kept and "<4>" not in kept


def test_a_constant_that_a_docstring_names_and_a_constructor_s_defaults_are_kept():
    arguments = "".join(f"        option{at}=None,\n" for at in range(30))
    source = f'''class Retry:
    """Only some verbs are tried again, see SAFE_VERBS."""

    SAFE_VERBS = ["GET"]
    LONGEST_WAIT = 120
    OTHER_LIMIT = 7

    def __init__(
        self,
{arguments}        longest=LONGEST_WAIT,
    ):
        self.longest = longest

    def wait(self):
        return min(self.longest, 2)
'''
    kept = closed(source, "return min(")
    assert '["GET"]' in kept and "= 120" in kept and "OTHER_LIMIT" not in kept


def test_a_script_s_long_loop_is_kept_in_one_piece():
    steps = "".join(f"    touch part{at}\n" for at in range(90))
    loop = f"while [ $# -gt 0 ]; do\n    test -f $1 || continue\n{steps}done\n"
    assert loop in closed(f"{loop}\necho finished\n", "touch part70")


@pytest.mark.parametrize("release", ["## Version 2.{}\n\n", "tool (2.{}) stable; urgency=low\n\n"])
def test_a_second_answer_brings_its_heading_and_no_more(release):
    changes = ["Mended the cache.", "Tidied.", "Mended the cache again.", "Tidied.", "Stored less.", *["Tidied."] * 90]
    text = "".join(f"{release.format(at)}  * Team upload.\n  * {it}\n\n" for at, it in enumerate(changes))
    layout = layout_of(text)
    seeds, hits = [[span_of(layout, "Mended the cache.")]], [[span_of(layout, "Stored less.")]]
    kept = shown(layout, closure([layout], seeds, "Which release fixed the cache?", hits))
    assert [at for at in range(6) if f"2.{at}" in kept] == [0, 2, 4]


def test_a_note_on_the_units_is_kept_with_any_evidence():
    filler = "The harbour was quiet, and the boats lay still.\n\n" * 40
    assert "millions" in closed(
        f"Amounts are in millions of euros.\n\n{filler}Net debt was 488.\n\n{filler}", "Net debt"
    )


def test_a_row_that_the_request_names_brings_its_footnote():
    filler = "The harbour was quiet, and the boats lay still.\n\n" * 40
    rows = "| System | Tier |\n|---|---|\n| Plan9 | 2[^a] |\n| Haiku | 1[^b] |\n\n"
    text = f"Tiers say what we test.\n\n{filler}{rows}{filler}[^a]: Only on paper.\n\n[^b]: Not for servers.\n"
    kept = closed(text, "Tiers say", request="Is Haiku supported?")
    assert "Not for servers" in kept and "Only on paper" not in kept


def test_a_second_answer_brings_the_example_that_it_announces():
    layout = layout_of(
        "It can be undone.\n\n" + "Boats lay still.\n\n" * 40 + "Use this:\n\n```\nundo --all\n```\n\nDone.\n"
    )
    seeds, hits = [[span_of(layout, "It can be undone.")]], [[span_of(layout, "Use this:")]]
    assert "undo --all" in shown(layout, closure([layout], seeds, "", hits))
