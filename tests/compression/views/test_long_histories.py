"""Histories whose bulk is reasoning, call arguments or the number of their turns."""

import cProfile
import json
import pstats
import re

import pytest

from pflash.compression.views.store import ViewStore
from pflash.errors import ContextOverflowError
from pflash.runtime.disk import Disk, Shelf
from support.prompts import built_in, real_template
from support.talks import EDITING_TOOLS, Talk, document, numbered, wish

POLICIES = {
    "default": {},
    "grid": {"PFLASH_SELECT_SEGMENTS": "fixed", "PFLASH_SELECT_CHUNK_SIZE": "256"},
    "chat view": {"PFLASH_UNIFIED_VIEW": "0"},
    "built-in": {"profile": built_in},
}
every_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


def prompt_text(talk):
    return talk.latest.served.prompt.rendering.text.decode()


def reasoned(talk, number, form="field", lines=25):
    thought, answer = document(lines, f"thought{number}_"), f"Answer {number}."
    talk.add("user", f"Question {number}?")
    if form == "field":
        return talk.add("assistant", answer, reasoning_content=thought)
    return talk.add("assistant", f"{'<think>' * (form == 'inline')}\n{thought}\n</think>\n\n{answer}")


def qwen(context=10**6, **options):
    return Talk(context, template=real_template("qwen3_8_v2"), **options)


@every_policy
@pytest.mark.parametrize("form", ["field", "inline", "only closed"])
def test_old_reasoning_gives_way_and_nothing_else_does(form, policy):
    talk = qwen(2048, **policy)
    for number in range(6):
        reasoned(talk, number, form)
    talk.ask("And now?")
    text = prompt_text(talk)
    assert talk.latest.raw_tokens > 3000 and "thought" not in text
    assert text.count("[reasoning omitted]") == text.count("Question") == text.count("Answer") == 6


def test_reasoning_goes_before_a_document_does():
    talk = qwen(5000, flags={"threshold": "9999"}).add("user", document(100)).add("assistant", "Read.")
    for number in range(6):
        reasoned(talk, number)
    talk.ask("And now?")
    assert (talk.served(0), talk.report["decision"], talk.scorer.calls) == (document(100), "trim", 0)


def test_uncached_reasoning_is_left_out_once_and_later_turns_append():
    talk = qwen()
    for number in range(3):
        reasoned(talk, number)
    talk.add("user", "Go on.").send()
    assert (talk.report["decision"], talk.report["trimmed"]) == ("trim", 3)
    talk.add("assistant", "More.", reasoning_content=document(10, "fresh")).add("user", "And?").send()
    assert talk.only_appended and "fresh5;" in prompt_text(talk) and "thought" not in prompt_text(talk)


def test_reasoning_that_the_target_has_read_stays_until_the_context_is_full():
    talk, resets = qwen(4000).add("user", "Go."), []
    for number in range(16):
        talk.add_call("fetch", {"page": number}, "ok")
        talk.messages[-2]["reasoning_content"] = document(20, f"thought{number}_")
        talk.send()
        resets.append(talk.report["reason"] if talk.latest.report else None)
        assert f"thought{number}_7;" in prompt_text(talk)
        assert not number or resets[-1] or talk.only_appended
    assert set(resets) == {None, "old_steps"} and resets.count("old_steps") <= 3


def test_an_answer_that_only_quotes_the_closing_tag_is_no_reasoning():
    answer = document(8, "answer") + " so write </think> there."
    talk = qwen(2048).add("user", "How?").add("assistant", answer)
    for number in range(6):
        reasoned(talk, number)
    talk.ask("And now?")
    assert talk.served(1) == answer


LONG_ARGUMENTS = {
    "text": {"content": document(60, 'é"\\')},
    "nested": {"edits": [{"old": document(30), "new": document(30, "new")}]},
    "list": {"rows": list(range(900))},
    "mapping": {"cells": {f"A{number}": number for number in range(400)}},
}


@pytest.mark.parametrize("long", LONG_ARGUMENTS.values(), ids=LONG_ARGUMENTS)
@pytest.mark.parametrize("tool", ["write_file", "send"])
def test_old_arguments_are_cut_and_stay_json_with_their_short_values(long, tool):
    talk = Talk(4096).add("user", "Go.")
    for number in range(4):
        talk.add_call(tool, {"path": f"src/file{number}.py", **long, "force": True}, "ok")
    talk.call("list", {}, "done")
    for number in range(4):
        (call,) = talk.latest.served.chat.messages[1 + 2 * number].original["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        assert (list(arguments), arguments["path"]) == (["path", *long, "force"], f"src/file{number}.py")
        assert re.search(r"\[\d+ (characters|items) omitted by the server", call["function"]["arguments"])


@pytest.mark.parametrize(("tool", "is_cut"), [("write_file", True), ("send", False)])
def test_while_there_is_room_only_arguments_that_went_into_a_file_are_cut(tool, is_cut):
    talk = Talk().add("user", "Go.").add_call(tool, {"path": "a.py", "content": document(60)}, "ok")
    talk.call(tool, {"path": "b.py", "content": document(60, "latest")}, "ok")
    assert ("item30;" not in prompt_text(talk), "latest30;" in prompt_text(talk)) == (is_cut, True)


def test_the_latest_step_gives_way_too_if_it_must():
    talk = Talk(2048).add("user", "Go.").add_call("fetch", {}, "first")
    assert talk.call("write_file", {"path": "a.py", "content": document(200)}, "written") == "written"
    assert talk.served(2) == "first"


def chatter(talk, turns):
    for number in range(turns):
        talk.add("user", f"Locker {number} holds item{number}; as of this morning.").add("assistant", "Noted.")
    return talk


@every_policy
@pytest.mark.parametrize("turns", [100, 1000])
def test_many_one_line_turns_are_served(turns, policy):
    talk = chatter(Talk(4096, **policy).add("system", "Be brief."), turns)
    assert talk.ask(wish("item40")) == wish("item40")
    assert len(talk.latest.served.prompt) <= 4096 - 512 and talk.served(0) == "Be brief."
    assert "holds item40;" in prompt_text(talk)
    gaps = [int(count) for count in re.findall(r"\[(\d+) messages omitted\]", prompt_text(talk))]
    served = talk.latest.served.chat.messages
    assert sum(gaps) + len(served) == len(talk.messages)
    assert [message.role for message in served[1:-1]] == ["user", "assistant"] * (len(served) // 2 - 1)


def test_a_removed_turn_is_recalled_and_the_cache_holds():
    talk = chatter(Talk(4096), 300)
    talk.ask("Hello.")
    assert "holds item150;" not in prompt_text(talk)
    assert "Locker 150 holds item150;" in talk.ask(wish("item150")) and talk.only_appended
    assert talk.ask("Thanks!") == "Thanks!" and talk.only_appended


def test_a_removed_turn_that_stands_out_is_recalled_though_the_gate_is_closed():
    talk = chatter(Talk(2048, PFLASH_RECALL_GATE="0.99"), 100)
    talk.ask("Hello.")
    assert "Locker 30 holds item30;" in talk.ask(wish("item30"))
    assert talk.report["recall_gate"]["decision"] == "closed"


def test_a_chat_that_keeps_growing_is_seldom_paged_afresh():
    talk, resets = chatter(Talk(1024), 30), 0
    for number in range(20):
        talk.ask(f"Question {number}?")
        resets += bool(talk.report["reset"])
        assert not number or talk.report["reset"] or talk.only_appended
        assert len(talk.latest.served.prompt) <= 1024 - 128
    assert 1 <= resets <= 4


@every_policy
def test_many_tiny_calls_are_served_with_their_results_and_the_task(policy):
    talk = Talk(4096, **policy).add("user", "Setting.").add("assistant", "Yes.").add("user", "Rename the module.")
    for number in range(400):
        talk.add_call("touch", {"n": number}, "ok")
        if number == 200:
            talk.add("user", "Carry on.")
    talk.send()
    served = [message.original for message in talk.latest.served.chat.messages]
    calls = [call["id"] for message in served for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in served if message["role"] == "tool"]
    assert calls[-1] == talk.messages[-1]["tool_call_id"]
    assert "Rename the module." in prompt_text(talk) and "Carry on." in prompt_text(talk)


@every_policy
@pytest.mark.parametrize("lines", [1, 20])
def test_one_step_of_hundreds_of_calls_is_served(policy, lines):
    talk = Talk(4096, **policy).add("user", f"Read them all, and {wish('f150_1')}")
    calls = [{"id": f"c{n}", "function": {"name": "read", "arguments": f'{{"path": "f{n}"}}'}} for n in range(300)]
    talk.add("assistant", "", tool_calls=calls)
    for n in range(300):
        talk.add("tool", document(lines, f"f{n}_"), tool_call_id=f"c{n}")
    for send in (talk.send, lambda: talk.call("read", {"path": "more"}, "ok"), lambda: talk.ask(wish("f200_1"))):
        send()
        served = [message.original for message in talk.latest.served.chat.messages]
        shown = [call["id"] for message in served for call in message.get("tool_calls", ())]
        assert shown == [message["tool_call_id"] for message in served if message["role"] == "tool"]
        assert "Read them all" in prompt_text(talk) and "messages omitted]" in prompt_text(talk)
        assert send != talk.send or (len(shown) > 3 and shown[-1] == "c299")
    assert "f200_1;" in prompt_text(talk) or policy


def test_user_messages_without_replies_give_way_too():
    talk = Talk(2048)
    for number in range(500):
        talk.add("user", f"item{number};")
    assert talk.ask("Well?") == "Well?"


def test_a_document_and_many_turns_share_the_room():
    talk = chatter(Talk(4096).add("user", document(300, "fact")).add("assistant", "Read."), 300)
    talk.ask(wish("fact150", "item20"))
    assert "of fact150;" in talk.served(0) and "holds item20;" in prompt_text(talk)


def test_what_cannot_fit_is_still_refused():
    with pytest.raises(ContextOverflowError, match="cannot drop"):
        chatter(Talk(2048).add("system", document(120)), 50).ask("Well?")


def test_a_saved_view_keeps_its_trims_and_removals(tmp_path):
    talk = chatter(reasoned(qwen(2048, store=ViewStore(Shelf(disk := Disk(tmp_path, 10**9, 0), "view", ""))), 0), 100)
    talk.add("user", "Well?").send()
    disk.close(10)
    restarted = qwen(2048, store=ViewStore(Shelf(Disk(tmp_path, 10**9, 0), "view", "")))
    restarted.messages = talk.messages
    restarted.send()
    assert (restarted.report["decision"], prompt_text(restarted)) == ("repeat", prompt_text(talk))
    assert restarted.latest.served.view == talk.latest.served.view and talk.report["removed"]


HISTORIES = {
    "reads": lambda talk, n: talk.add_call("read_file", {"path": f"{n}.py"}, numbered(document(45, f"f{n:03}_"))),
    "one file": lambda talk, n: talk.add_call("read_file", {"path": "a.py"}, numbered(document(45))),
    "reads and edits": lambda talk, n: HISTORIES["reads"](talk, n).add_call("edit_file", {"path": f"{n}x.py"}, "ok"),
}


@pytest.mark.parametrize("grow", HISTORIES.values(), ids=HISTORIES)
def test_the_work_grows_no_faster_than_the_history(grow):
    def function_calls(count):
        talk, counts = Talk(tools=EDITING_TOOLS).add("user", "Go."), []
        for number in range(count):
            grow(talk, number)
        for _ in ("cold", "warm"):
            grow(talk, count)
            with cProfile.Profile() as profile:
                talk.send()
            counts.append(pstats.Stats(profile).total_calls)
        return counts

    assert all(many <= 12 * few for few, many in zip(function_calls(5), function_calls(50), strict=True))
