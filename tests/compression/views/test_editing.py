"""An agent that edits files must never work from a partial or an outdated copy."""

import pytest

from support.prompts import built_in
from support.talks import EDITING_TOOLS, Talk, document, numbered, recalled_versions, scripted_agent, wish

READ = ("read_file", {"path": "/repo/src/app.py"})
UNCHANGED = "File unchanged since last read."


def after_a_paged_read(**options):
    talk = Talk(**options).add("user", "Go.")
    assert "item200;" not in talk.call(*READ, numbered(document()))
    return talk


@pytest.mark.parametrize(
    ("options", "whole"),
    [
        ({}, True),
        ({"tools": EDITING_TOOLS[:1]}, False),
        ({"profile": built_in, "PFLASH_SELECT_MODE": "budget_only"}, True),
        ({"context": 4000}, False),
    ],
)
@pytest.mark.parametrize("call", [READ, ("shell", {"command": ["bash", "-lc", "cat src/app.py"]})])
def test_a_fresh_read_is_whole_for_an_agent_that_can_write_while_it_fits(options, whole, call):
    talk = Talk(**{"tools": EDITING_TOOLS} | options).add("user", "Go.")
    assert (talk.call(*call, document()) == document()) == whole


def test_other_results_are_still_paged_for_it():
    assert Talk(tools=EDITING_TOOLS).add("user", "Go.").call("shell", {"command": "pytest"}, document()) != document()


def test_older_results_make_room_for_a_fresh_read():
    talk = Talk(context=12000, tools=EDITING_TOOLS).add("user", "Go.")
    talk.call(*READ, document())
    assert talk.call("read_file", {"path": "b.py"}, document(word="thing")) == document(word="thing")
    assert (talk.report["reason"], talk.served(2) == document()) == ("context", False)


@pytest.mark.parametrize(
    ("name", "arguments", "result", "is_stale"),
    [
        ("edit_file", {"file_path": "src/app.py", "old": "a", "new": "b"}, "ok", True),
        ("apply_patch", {"input": "*** Update File: src/app.py\n-a\n+b"}, "ok", True),
        ("str_replace_editor", {"command": "insert", "path": "C:\\repo\\app.py"}, "ok", True),
        ("bash", {"command": "cd src && sed -i s/a/b/ app.py"}, "ok", True),
        ("bash", {"command": "cat > app.py <<EOF\nx\nEOF"}, "ok", True),
        (*READ, "somebody else rewrote it", True),
        ("str_replace_editor", {"command": "view", "path": "app.py", "range": [1, 1]}, "ok", False),
        ("bash", {"command": "grep -n x app.py | head"}, "ok", False),
        ("edit_file", {"path": "src/other.py", "new": "import app.py"}, "ok", False),
    ],
)
def test_nothing_is_recalled_from_a_file_that_changed(name, arguments, result, is_stale):
    talk = after_a_paged_read()
    talk.call(name, arguments, result)
    assert ("of item200;" in talk.ask(wish("item200"))) != is_stale


def test_nor_from_a_pasted_file():
    talk = Talk()
    talk.ask(f"Here is app.py:\n{document()}\n\nWhat now?")
    talk.call("edit_file", {"path": "src/app.py"}, "ok")
    assert talk.ask(wish("item200")) == wish("item200")


@pytest.mark.parametrize("layout", ["{:6}\t{}\r", "{}: {}"])
def test_a_reread_is_whole_and_its_lines_are_not_recalled_again(layout):
    talk, again = after_a_paged_read(), numbered(document(), layout)
    assert talk.call("fetch", {}, again) == again
    assert (talk.verdicts, talk.ask(wish("item200")), talk.scorer.calls) == (["reread"], wish("item200"), 1)


def test_repeating_the_call_gets_a_one_line_result_whole():
    talk, line = Talk().add("user", "Go."), document().replace("\n", " ")
    assert talk.call("fetch", {}, line) != line == talk.call("fetch", {}, line)


def test_a_ranged_read_holds_only_its_lines():
    talk = after_a_paged_read()
    talk.call("read_file", READ[1] | {"offset": 190}, "\n".join(numbered(document()).split("\n")[190:215]))
    served = talk.ask(wish("item200", "item250"))
    assert "of item250;" in served and "of item200;" not in served


def test_file_unchanged_brings_every_omitted_line_back():
    talk = after_a_paged_read()
    seen = talk.served(2) + "\n" + talk.call(*READ, UNCHANGED)
    assert all(seen.count(line + "\n") == 1 for line in numbered(document()).split("\n"))
    assert talk.only_appended


@pytest.mark.parametrize("context", [10**6, 12000])
def test_sixty_turns_of_reading_and_editing(context):
    """No writing tool is declared, so reads are paged, and there is much to recall."""
    talk, recalled, stale = Talk(context).add("user", "Go."), 0, 0
    for versions in scripted_agent(lambda step: talk.ask(step) if isinstance(step, str) else talk.call(*step)):
        found = recalled_versions(talk.served(-1))
        recalled, stale = recalled + len(found), stale + sum(number != versions[file] for file, number in found)
    assert recalled and not stale
