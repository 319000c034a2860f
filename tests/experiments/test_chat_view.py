"""The policies beside the unified view: the chat view with its variants, and FlowKV."""

import pytest

from support.prompts import built_in
from support.talks import EDITING_TOOLS, Talk, document, tokens_in, wish

FIRST = f"{document()}\n\n{wish('item100')}"
SECOND = f"{document(word='thing')}\n\n{wish('thing100')}"


def chatting(**options):
    return Talk(**{"PFLASH_UNIFIED_VIEW": "0", "PFLASH_ADMISSION": "length"} | options)


def begun(**options):
    talk = chatting(**options)
    assert "of item200;" not in talk.ask(FIRST)
    assert talk.report["mode"] == "fresh"
    return talk


@pytest.mark.parametrize("recall", ["1", "0"])
@pytest.mark.setting("unified_view", "chat_recall")
def test_a_follow_up_appends_and_quotes_what_a_fresh_selection_adds(recall):
    talk = begun(PFLASH_CHAT_RECALL=recall)
    served = talk.ask(wish("item200"))
    assert (talk.report["mode"], talk.only_appended, "[From" in served) == ("continue", True, False)
    assert ("of item200;" in served, talk.scorer.calls) == ((True, 2) if recall == "1" else (False, 1))
    assert (talk.send(), talk.report["mode"]) == (served, "repeat")


@pytest.mark.setting("chat_view")
def test_without_a_view_every_turn_is_fresh():
    talk = begun(PFLASH_CHAT_VIEW="0")
    talk.ask(wish("item200"))
    assert (talk.report["mode"], talk.only_appended, "of item200;" in talk.served(0)) == ("fresh", False, True)


@pytest.mark.parametrize(("extra", "mode"), [(0, "continue-compressed"), (1, "continue")])
@pytest.mark.setting("compress_new_tokens")
def test_new_material_is_compressed_from_a_size_on(extra, mode):
    talk = begun(PFLASH_CHAT_COMPRESS_NEW_TOKENS=str(tokens_in(SECOND) + extra), PFLASH_CHAT_RECALL="0")
    assert (talk.ask(SECOND) == SECOND) == (mode == "continue")
    assert (talk.report["mode"], talk.only_appended) == (mode, True)


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"PFLASH_CHAT_REBUILD_MIN_TOKENS": "0"}, "rebuild"),
        ({"PFLASH_CHAT_REBUILD_MIN_TOKENS": "0", "PFLASH_CHAT_REBUILD_RATIO": "0"}, "continue"),
        ({"PFLASH_CHAT_REBUILD_MIN_TOKENS": "0", "PFLASH_CHAT_REBUILD_RATIO": "5"}, "continue"),
        ({}, "continue"),
        ({"context": 6000}, "rebuild"),
    ],
)
@pytest.mark.setting("rebuild_ratio", "rebuild_tokens")
def test_a_view_is_rebuilt_when_it_has_grown_too_far(options, mode):
    talk = begun(**options)
    talk.ask(SECOND)
    assert talk.report["mode"] == mode


@pytest.mark.parametrize(("arrive", "mode"), [("1", "arrive"), ("0", "continue")])
@pytest.mark.setting("arrive")
def test_arrival_selects_only_the_new_tail(arrive, mode):
    talk = begun(PFLASH_ADMISSION="cache", PFLASH_ARRIVE=arrive)
    served = talk.ask(SECOND)
    assert (talk.report["mode"], talk.only_appended, "of thing100;" in served) == (mode, True, True)
    assert (tokens_in(served) < 0.25 * tokens_in(SECOND)) == (mode == "arrive")


@pytest.mark.parametrize(
    ("environment", "question", "decision", "history_stays", "question_stays"),
    [
        ({}, "And?", "under_threshold", True, True),
        ({}, SECOND, "warm_cache", True, False),
        ({"PFLASH_ARRIVE": "0"}, SECOND, "warm_cache", True, True),
        ({"PFLASH_ADMISSION": "length"}, "And?", "compress", False, True),
        ({"context": 9000}, SECOND, "compress", False, False),
    ],
    ids=range(5),
)
@pytest.mark.setting("admission")
def test_admission_of_a_conversation_that_was_prefilled_raw(
    environment, question, decision, history_stays, question_stays
):
    talk = chatting(flags={"threshold": "999999"})
    talk.ask(FIRST)
    later = chatting(**{"PFLASH_ADMISSION": "cache"} | environment)
    talk.settings, talk.room = later.settings, later.room
    assert (talk.ask(question) == question) == question_stays
    assert (talk.latest.report["admission"]["decision"], talk.served(0) == FIRST) == (decision, history_stays)


@pytest.mark.parametrize("paste", ["0", "1"])
@pytest.mark.setting("agent_paste")
def test_a_tool_session_keeps_its_history_and_may_compress_a_paste(paste):
    talk = chatting(tools=EDITING_TOOLS, PFLASH_ADMISSION="cache", PFLASH_AGENT_PASTE=paste).add("user", "Go.")
    assert talk.call("fetch", {}, document()) == document()
    assert talk.latest.report["pflash_fallback"]["reason"] == "keep_history"
    assert (talk.ask(SECOND) == SECOND) == (paste == "0")
    assert ("of thing200;" in talk.ask(wish("thing200"))) == (paste == "1")
    assert (talk.served(2), talk.only_appended) == (document(), True)


def test_a_failure_serves_the_raw_prompt_and_forgets_the_view():
    talk = begun()
    talk.scorer.fails = True
    talk.ask("And?")
    assert (talk.served(0), talk.latest.report["pflash_fallback"]["reason"]) == (FIRST, "compress_failed")
    talk.scorer.fails = False
    talk.ask("And?")
    assert talk.report["mode"] == "fresh"


@pytest.mark.parametrize(("question", "is_spread"), [("What?", True), (wish("item100"), False)])
@pytest.mark.setting("fallback_spread")
def test_scores_that_single_nothing_out_serve_the_raw_prompt(question, is_spread):
    talk = chatting(PFLASH_FALLBACK_SPREAD="3", PFLASH_FAIL_CLOSED="1")
    assert (talk.ask(f"{document()}\n\n{question}") == f"{document()}\n\n{question}") == is_spread


@pytest.mark.parametrize(("window", "shortened"), [("2", [1, 2]), ("-1", [1, 2]), ("3", [1]), ("1", [1, 2, 3])])
@pytest.mark.setting("hot_messages")
def test_flow_kv_compresses_the_middle_once(window, shortened):
    talk = Talk(profile=built_in, PFLASH_FREEZE_HOT_WINDOW=window)
    texts = [document(100, f"m{number}_") for number in range(5)]
    for number, text in enumerate(texts):
        talk.add(("user", "assistant")[number % 2], text)
    talk.send()
    before = [talk.served(number) for number in range(5)]
    assert [number for number in range(5) if before[number] != texts[number]] == shortened
    assert talk.scorer.calls == len(shortened)
    talk.ask(wish("m1_50"))
    assert (talk.served(1), talk.scorer.calls) == (before[1], min(4, len(shortened) + 2))


def test_without_a_mode_a_first_turn_is_selected_whole_and_a_short_question_stays():
    talk, question = Talk(profile=built_in).add("user", document()), document(20, "ask")
    assert talk.ask(question) == question
    assert tokens_in(talk.served(0)) < 0.3 * tokens_in(document())


@pytest.mark.setting("paragraph_join")
@pytest.mark.parametrize(("join", "blank_lines"), [("0", 0), ("1", 2)])
def test_a_blank_line_can_stand_for_each_gap(join, blank_lines):
    """The start, the wanted line and the question are kept, so there are two gaps."""
    served = chatting(PFLASH_SELECT_PARAGRAPH_JOIN=join, PFLASH_SELECT_MODE="top_k", PFLASH_SELECT_TOPK="3").ask(FIRST)
    assert served.count("\n\n") == blank_lines
