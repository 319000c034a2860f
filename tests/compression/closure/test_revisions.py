"""Text that bears on the evidence without sharing a name with it."""

import pytest

from support.closure import FORMS, closed

FILLER = "The harbour was quiet, and the boats lay still in the water of the bay.\n\n" * 12


def mail(sender, subject, body):
    return f"From: {sender}\nDate: 3 May\nSubject: {subject}\n\n{FILLER}{body}\n\n{FILLER}"


MAILBOX = "".join(
    [
        mail("Ann", "Party", "It starts at eight."),
        mail("Bob", "Invoices", "Please pay them."),
        mail("Cyd", "RE: Fwd: party", "An hour later suits everybody."),
    ]
)


@pytest.mark.parametrize("form", FORMS)
def test_a_mail_brings_its_header_and_its_thread_but_no_other(form):
    kept = closed(FORMS[form](MAILBOX), "It starts at eight.")
    assert "From: Ann" in kept and "From: Cyd" in kept and "An hour later" in kept
    assert "Bob" not in kept and "Please pay" not in kept


def test_a_lone_mail_brings_only_its_header():
    kept = closed(MAILBOX, "Please pay them.")
    assert "From: Bob" in kept and kept.count("harbour") < 12


def test_replies_without_headers_are_a_thread():
    text = f"On 4 May 2025, Bob wrote:\n\nLet us say nine.\n\n{FILLER}On 3 May 2025, Ann wrote:\n\n{FILLER}At eight.\n"
    assert "Let us say nine." in closed(text, "At eight.")


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        ("SECOND ADDENDUM, signed in May\n\nBiscuit may stay.", True),
        ("## Nachtrag\n\nBiscuit may stay.", True),
        ("UPDATE (3 May 2024): That was hasty. Biscuit may stay.", True),
        ("更正：Biscuit may stay.", True),
        ("## Update the firmware\n\nBiscuit may stay.", False),
        ("An amendment takes two votes. Biscuit may stay.", False),
    ],
)
def test_an_amendment_is_kept_whatever_its_words(later, is_kept):
    text = f"## Animals\n\nNone are allowed.\n\n## Views\n\n{FILLER}{later}\n\n## Noise\n\n{FILLER}"
    assert ("Biscuit" in closed(text, "None are allowed.")) == is_kept


def talk(first, second):
    idle = f"{first}: lovely weather today\n{second}: it is indeed\n"
    return "".join(
        [
            f"{idle}{second}: good morning\n{idle * 100}{first}: we leave on Monday\n",
            f"{idle * 20}{second}: Tuesday suits me\n",
            f"{idle * 400}{second}: sorry, make that Friday\n{idle * 20}{first}: goodbye\n",
        ]
    )


@pytest.mark.parametrize("time", ["", "[10:32] ", "[03/05/2025, 10:32:07] ", "3/5/25, 10:32 PM - "])
def test_what_is_said_brings_what_is_said_next_and_distant_corrections(time):
    kept = closed(talk(f"{time}Ann", f"{time}Bob"), "we leave on Monday")
    assert "Tuesday suits me" in kept and "make that Friday" in kept
    assert "good morning" not in kept and "goodbye" not in kept


@pytest.mark.parametrize(
    "opening",
    ["00:01:02,500 --> 00:01:04,000", "ann-lee commented on Mar 3", "Ann Lee  10:32 AM", "ann_lee • 3 days ago"],
)
def test_subtitles_and_comments_are_talk_too(opening):
    said = ["lovely weather"] * 200 + ["we leave on Monday", *["lovely weather"] * 20, "Tuesday suits me", "fine"]
    kept = closed("".join(f"{opening}\n{words}\n\n" for words in ["good morning", *said]), "we leave on Monday")
    assert "Tuesday suits me" in kept and "good morning" not in kept


def test_the_fields_of_records_are_no_speakers():
    assert "Tuesday" not in closed(talk("Title", "Content"), "we leave on Monday")


def test_a_quotation_brings_who_said_it():
    assert "Ann Lee" in closed(f'{FILLER}"It was fine."\n\n—Ann Lee, a keeper.\n\n{FILLER}', "It was fine.")


def test_the_request_s_rare_words_are_kept_in_any_inflection():
    text = f"{FILLER}He left in May.\n\n{FILLER}They sailed north.\n\n{FILLER}Sailing east was slow.\n\n{FILLER}"
    kept = closed(text, "He left in May.", request="Where did he sail?")
    assert "sailed north" in kept and "Sailing east" in kept


@pytest.mark.parametrize(("asked", "is_whole"), [("Who founded it?", False), ("What of the beginnings?", True)])
def test_a_heading_that_only_stands_above_the_evidence_does_not_bring_a_long_section(asked, is_whole):
    opening = f"## Beginnings\n\n{FILLER[:292]}Ann founded it."
    text = f"{opening}\n\n{FILLER * 2}The end came.\n\n## Later\n\n{FILLER * 5}"
    assert ("The end came." in closed(text, opening, request=asked)) == is_whole
