import pytest

from pflash.prompt.chat import parse_chat
from pflash.prompt.prompt import Span
from pflash.views.view import View
from support.prompts import conversation, renderer


@pytest.mark.parametrize(
    ("text", "spans", "plain", "joined"),
    [
        ("12 345 67", [(0, 2), (7, 9)], "12 67", "12\n\n67"),
        ("ab\ncd\nef", [(0, 3), (6, 8)], "ab\nef", "ab\n\nef"),
        ("ab\n\ncd\n\nef", [(0, 4), (8, 10)], "ab\n\nef", "ab\n\nef"),
        ("ab\ncd\nef", [(0, 3), (5, 8)], "ab\n\nef", "ab\n\nef"),
        ("abcdef", [(0, 2), (4, 6)], "abef", "ab\n\nef"),
    ],
)
def test_seams(text, spans, plain, joined):
    view, chat = View({0: tuple(Span(*span) for span in spans)}), parse_chat(conversation("user", text))
    assert [view.apply(chat, join).messages[0].text for join in (False, True)] == [plain, joined]


def test_a_cut_inside_a_character_keeps_the_character():
    chat = parse_chat(conversation("user", "  一二三四五"))
    prompt = renderer().prompt(chat)
    first = prompt.token_span(prompt.rendering.turns[0].content).begin  # from here on, one token per byte
    view = View.of(chat, prompt, prompt.rendering.turns, [Span(first, first + 1), Span(first + 8, first + 10)])
    assert view.apply(chat, False).messages[0].text == "  一三四"
