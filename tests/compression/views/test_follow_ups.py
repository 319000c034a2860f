"""Under the safeguards, a later turn is shown what it would have been shown as the first."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from pflash.compression.views.calls import PastCall
from support import materials
from support.judging import scripted_judgement
from support.materials import prose, pytest_log
from support.talks import Talk, numbered, safeguarded_talk, wish

SECTIONS = materials.sections()
LATE = "The last ferry leaves from quay; at dusk.\nNo other follows it."  # a lone line would stay, as a remark
TEXT = "\n\n".join([*SECTIONS.values(), LATE, *materials.paragraphs(3, 5)]).replace(
    "\n\n", "\n\nAsk at wharf; first.\n\n", 1
)
FIRST = f"{TEXT}\n\n{wish('wharf')}"


def begun(**options):
    talk = safeguarded_talk(**options)
    served = talk.ask(FIRST)
    assert LATE not in served and SECTIONS[9] not in served
    return talk


def shown(talk):
    return talk.latest.served.prompt.rendering.text.decode()


def test_evidence_comes_back_and_little_else():
    talk = begun()
    served = talk.ask(wish("quay"))
    assert LATE in served and 4 * len(served) < len(TEXT) and talk.only_appended
    assert "evidence" in talk.report["reasons"]["recalled"]


@pytest.mark.parametrize(("wanted_share", "rank"), [(0, 0.1), (0.6, 0.5)])
def test_what_a_first_question_would_be_sure_to_see_comes_back_though_it_has_little_mass(wanted_share, rank):
    talk = begun()
    first, score = talk.served(0), talk.scorer.score

    def rising_to_the_end(task, cancellation):
        mass = np.geomspace(1, 1.2, len(task.prompt))
        return replace(score(task, cancellation), mass=mass / mass.sum(), wanted_share=wanted_share)

    talk.scorer.score = rising_to_the_end
    served, lines = talk.ask(wish("wharf")), TEXT.split("\n")
    ending = lines[-int(rank * len(lines)) :]
    assert [line for line in ending if line not in first + served] == [] and talk.only_appended
    assert talk.report["recall_gate"]["decision"] == "closed" and len(served) < (0.2 + wanted_share) * len(TEXT)


def test_small_talk_recalls_nothing_and_needs_no_drafter():
    talk = begun()
    assert (talk.ask("Thanks!"), talk.scorer.calls, talk.only_appended) == ("Thanks!", 1, True)


def test_a_lone_word_that_is_asked_recalls_its_place_although_it_passes_for_small_talk():
    talk = safeguarded_talk()
    assert "stopcock" not in talk.ask(FIRST.replace("last ferry", "stopcock"))
    talk.judge = lambda chat: scripted_judgement(chat, "nothing")
    assert "The stopcock leaves" in talk.ask("Stopcock??")


@pytest.mark.parametrize(
    ("question", "need"),
    [("Please read the rest.", "everything"), ("Fix the typos.", "work"), ("When is the last boat?", "passages")],
)
def test_a_follow_up_that_needs_the_rest_or_finds_no_evidence_gets_it_in_its_place(question, need):
    talk = begun()
    talk.judge = lambda chat: scripted_judgement(chat, need)
    assert (talk.ask(question), talk.served(0)) == (question, FIRST)
    talk.judge = scripted_judgement
    talk.ask(wish("quay"))
    assert talk.only_appended


def test_a_section_that_is_pointed_at_comes_in_one_piece():
    talk = begun()
    assert SECTIONS[9] in talk.ask(f"Quote section 9 word for word. {wish('wharf')}") and talk.only_appended


def test_lines_that_are_pointed_at_come_back_exactly():
    talk = begun()
    served = talk.ask(f"Show me lines 200-230. {wish('wharf')}")
    lines = FIRST.split("\n")
    assert "\n".join(lines[199:230]) in served and lines[150] not in served and lines[281] not in served


@pytest.mark.parametrize("need", ["passages", "nothing"])
def test_a_place_is_recalled_alone_although_nothing_stands_out(need):
    talk, lines = begun(), FIRST.split("\n")
    talk.judge = lambda chat: scripted_judgement(chat, need)
    served = talk.ask("Lines 200-230?")
    assert "\n".join(lines[199:230]) in served and 3 * len(served) < len(TEXT) and talk.only_appended


def test_a_pointer_holds_under_a_ratio_that_was_set():
    talk = begun(flags={"keep_ratio": "0.05"})
    assert SECTIONS[9] in talk.ask("Quote section 9.") and talk.only_appended and talk.served(0) != FIRST


def test_a_folded_line_comes_back_when_it_is_asked_for():
    log, _ = pytest_log((7,))
    line = log.split("\n")[130]
    talk = safeguarded_talk().add("user", "Fix the tests.")
    assert line not in talk.call("bash", {"command": "pytest -v"}, log)
    assert talk.call("bash", {"command": "ls"}, "a.py") == "a.py"
    assert line in talk.ask(f"Did {line.split()[0].partition('::')[2]} pass?")
    assert (talk.scorer.calls, talk.only_appended) == (0, True)


def test_other_rows_come_back_when_they_are_asked_for():
    rows = sorted(materials.table(300).split("\n")[1:], key=lambda row: row.split(",")[2])
    talk, theirs = safeguarded_talk(), [row for row in rows if "Initech" in row]
    talk.ask("\n".join(["id,date,customer,amount", *rows, "", "What did Globex pay?"]))
    assert theirs[30] not in shown(talk)
    talk.ask("What did Initech pay?")
    assert all(row in shown(talk) for row in theirs) and talk.scorer.calls == 0


def test_an_agent_whose_history_does_not_fit_is_not_paged_afresh_on_each_step():
    talk, resets = safeguarded_talk(9000).add("user", "Fix it."), 0
    for seed in range(4):
        talk.add_call("fetch", {"page": seed}, prose(count=30, seed=seed))
    for step in range(6):
        talk.call("list", {"step": step}, "ok")
        resets += bool(talk.report["reset"])
    assert talk.latest.raw_tokens > 9000 and resets == 0 and talk.only_appended


def test_text_that_a_repeat_names_follows_the_words_that_were_read_and_joins_one_block():
    talk = begun()
    asked = talk.ask(wish("quay"))
    for section in (9, 10):
        talk.hints, before = (None, [line := SECTIONS[section].split("\n")[9]]), talk.served(-1)
        assert line not in shown(talk)
        served = talk.send()
        assert served.startswith(before.removesuffix("[End of recalled text]")) and line in served
    assert served.startswith(asked) and served.count("[Recalled from") == 2 and talk.report["reset"] is None


def agent_with_two_results():
    talk = safeguarded_talk().add("user", "Look around.")
    talk.add_call("fetch", {"page": 1}, prose("The key is in box1; now.", "A ring is in box3; too.", seed=1))
    talk.add_call("fetch", {"page": 2}, prose("The map is in box2; now.", "A coin is in box4; too.", seed=2))
    talk.call("list", {}, "ok", thought=wish("box1", "box2"))
    return talk


def test_a_client_that_prunes_a_result_keeps_what_was_served_before_it():
    talk = agent_with_two_results()
    first = talk.served(2)
    talk.ask(wish("box3", "box4"))
    talk.messages[4] = talk.messages[4] | {"content": "[Old tool result content cleared]"}
    talk.ask(wish("box3", "box4"))
    assert talk.served(2) == first and "A ring is in box3;" in shown(talk)
    assert "A coin" not in shown(talk) and "The map" not in shown(talk)


def test_a_history_that_is_compacted_brings_nothing_back():
    talk = agent_with_two_results()
    talk.messages[1:] = [{"role": "assistant", "content": "Summary: two pages were read."}]
    talk.add("user", wish("box3")).send()
    assert "A ring" not in shown(talk)


@pytest.mark.parametrize(
    ("command", "is_doubtful"),
    [
        *((it, True) for it in ("git checkout .", "ruff format", "patch -p1 < fix.diff", "make fmt", "git stash pop")),
        *((it, True) for it in ("python tidy.py", "ls | xargs sed -i s/a/b/", "find . -exec black {} +")),
        *((it, False) for it in ("git status", "ls -R | grep x", "pytest -q 2>&1 | tail", "git diff > out.txt")),
    ],
)
def test_a_command_that_may_change_files_without_naming_them(command, is_doubtful):
    assert PastCall("id", "bash", {"command": command}).may_change_any_file == is_doubtful


@pytest.mark.parametrize(("command", "is_doubtful"), [("git checkout .", True), ("git status", False)])
def test_recalled_text_says_that_it_may_be_outdated(command, is_doubtful):
    talk = Talk().add("user", "Go.")
    talk.call("read_file", {"path": "notes.txt"}, numbered(TEXT))
    talk.call("bash", {"command": command}, json.dumps({"code": 0}))
    labels = re.findall(r"\[From read_file.*", talk.ask(wish("quay")))
    assert labels and all(("may have changed" in label) == is_doubtful for label in labels)
