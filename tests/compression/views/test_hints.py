"""The request fields pflash_query and pflash_required, and selection settings in the views."""

import pytest

from pflash.compression.scoring.query import query_for
from pflash.errors import RequestError
from pflash.prompt.chat import parse_chat
from support.prompts import built_in, conversation, renderer, text_at
from support.talks import Talk, document, wish

FIRST = f"{document()}\n\n{wish('item100')}"
VIEWS = [{}, {"PFLASH_UNIFIED_VIEW": "0"}]


def test_the_named_query_is_the_main_window_and_is_pinned_whole():
    chat = parse_chat(conversation("user", "0123456789 and 0123456789!!")).with_hints("0123456789", None)
    prompt = renderer().prompt(chat)
    query = query_for(chat, prompt, built_in(PFLASH_SELECT_MODE="budget_only"))
    assert [text_at(prompt, window.rows) for window in query.windows] == ["23456789"]
    assert prompt.rendering.text[prompt.byte_span(query.pins[0]).begin :].startswith(b"0123456789!!")


@pytest.mark.parametrize("view", VIEWS)
def test_required_text_is_kept_on_a_first_turn_a_repeat_and_a_follow_up(view):
    talk = Talk(**view)
    for required in ("of item200;", "of item230;"):
        talk.hints = None, [required]
        talk.messages = conversation("user", FIRST)
        assert required in talk.send()
    talk.hints = None, ["of item260;"]
    talk.ask("Thanks!")
    assert b"of item260;" in talk.latest.served.prompt.rendering.text


@pytest.mark.parametrize(
    ("hints", "name"), [(("absent", None), "pflash_query"), ((None, ["Hi", "absent"]), "pflash_required")]
)
def test_a_hint_that_quotes_nothing_is_refused(hints, name):
    with pytest.raises(RequestError, match=f"{name} must quote the messages, but 'absent'"):
        parse_chat(conversation("user", "Hi")).with_hints(*hints)


def test_a_mode_also_ends_the_paging_of_a_region():
    talk = Talk(PFLASH_SELECT_MODE="top_k", PFLASH_SELECT_TOPK="1")
    served = talk.ask(FIRST)
    assert "of item100;" in served and served.count("omitted]") == 2


def test_fold_is_served_by_the_chat_view():
    talk = Talk(PFLASH_SELECT_STRATEGY="fold", PFLASH_SELECT_FOLD_K="1")
    paragraphs = [document(10, f"p{number}_") for number in range(20)]
    assert paragraphs[7] in talk.ask("\n\n".join([*paragraphs, wish("p7_5")]))
    assert talk.report["mode"] == "fresh" and paragraphs[8] not in talk.served(0)
