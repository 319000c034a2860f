import pytest

from pflash.prompt.chat import parse_chat
from pflash.prompt.prompt import Span
from pflash.views.view import View
from pflash.views.whole_prompt import joined
from support.prompts import conversation


@pytest.mark.parametrize(
    ("text", "spans", "plain", "with_join"),
    [
        ("12 345 67", [(0, 2), (7, 9)], "12 67", "12\n\n67"),
        ("ab\ncd\nef", [(0, 3), (6, 8)], "ab\nef", "ab\n\nef"),
        ("ab\n\ncd\n\nef", [(0, 4), (8, 10)], "ab\n\nef", "ab\n\nef"),
        ("ab\ncd\nef", [(0, 3), (5, 8)], "ab\n\nef", "ab\n\nef"),
        ("abcdef", [(0, 2), (4, 6)], "abef", "ab\n\nef"),
    ],
)
def test_seams(text, spans, plain, with_join):
    chat, runs = parse_chat(conversation("user", text)), [Span(*span) for span in spans]
    views = (View({0: joined(0, text.encode(), runs, join)}) for join in (False, True))
    assert [view.apply(chat).messages[0].text for view in views] == [plain, with_join]
