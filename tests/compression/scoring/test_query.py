import pytest

from pflash.compression.scoring.prose import prose_blocks
from pflash.compression.scoring.query import find_query
from support.prompts import built_in, by_default, prompt_of, text_at
from support.texts import numbered_lines

DOCUMENT = numbered_lines(60)
CODE = "def f():\n    return 1\n" * 40
REQUEST = "Please find the function that returns the wrong value here."


def windows_of(settings, *turns):
    prompt = prompt_of(*turns)
    return [(text_at(prompt, window.rows), window.weight) for window in find_query(prompt, settings).windows]


@pytest.mark.setting("query_tokens")
def test_the_main_window_is_the_last_token_beside_the_turns_tail():
    assert windows_of(built_in(), "user", "0123456789") == [("\n", 1), ("23456789", 1)]
    assert windows_of(built_in(PFLASH_SELECT_QUERY_TOKENS="3"), "user", "0123456789") == [("\n", 1), ("789", 1)]


@pytest.mark.setting("query_parser")
def test_latest_user_opens_the_suffix_when_turns_follow():
    settings = built_in(PFLASH_SELECT_QUERY_PARSER="latest_user")
    assert windows_of(settings, "user", "0123456789", "tool", "result") == [("23456789", 1)]
    assert find_query(prompt_of("user", "1", "tool", "result"), settings).open_suffix
    assert not find_query(prompt_of("user", "1"), settings).open_suffix


@pytest.mark.setting("history_queries")
def test_earlier_questions_count_half_as_much_each():
    turns = [text for number in "1234" for text in ("user", number, "assistant", "ok")] + ["user", "5"]
    by_turn_ends = built_in(PFLASH_SELECT_QUERY_PARSER="latest_user")
    assert windows_of(by_turn_ends, *turns) == [("5", 1), ("4", 0.5), ("3", 0.25), ("2", 0.125)]

    prompt = prompt_of(*turns)
    (*_, earlier) = windows = find_query(prompt, built_in(PFLASH_CHAT_HISTORY_QUERIES="1")).windows
    assert (len(windows), earlier.rows.size) == (3, 1)
    assert prompt.rendering.text[: prompt.byte_span(earlier.rows).end].endswith(b"4<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    "pasted",
    [
        "    indented",
        "\tx",
        "```py",
        "## Title",
        "=====",
        '{"a": 1',
        "| a |",
        "<p>",
        "// c",
        "$ ls",
        "#include <a>",
        "File: a",
        "import os",
        "class A:",
        "Passage 3:",
        "x = 1;",
    ],
)
def test_prose_around_pasted_lines(pasted):
    text = f"Before.\n{pasted}\nmore words that belong to neither end\n\nAfter.".encode()
    assert [text[slice(*block)] for block in prose_blocks(text)] == [b"Before.", b"After."]


def test_without_pasted_lines_only_a_short_opening_question_is_a_block():
    assert prose_blocks(b"Why?\n\n" + b"words " * 9) == ((0, 4), None)
    assert prose_blocks(b"Why.\n\n" + b"words " * 9) == prose_blocks(b"Why?\n\nwords") == (None, None)


@pytest.mark.setting("query_head", "query_head_tokens", "query_tail_tokens")
def test_prose_blocks_are_windows_if_long_enough_and_are_split_above_their_cap():
    message = f"{REQUEST}\n{CODE}\n{'1234567890' * 2}"
    assert windows_of(by_default(), "user", message)[1:] == [("1234567890" * 2, 1), (REQUEST, 1)]
    assert REQUEST not in dict(windows_of(by_default(PFLASH_SELECT_QUERY_HEAD="0"), "user", message))
    assert "Fix." not in dict(windows_of(by_default(), "user", f"Fix.\n{CODE}"))

    capped = by_default(PFLASH_SELECT_QUERY_HEAD_TOKENS="2", PFLASH_SELECT_QUERY_TAIL_TOKENS="6")
    assert [text for text, _ in windows_of(capped, "user", message)[1:]] == ["890", "123", "P", "."]


@pytest.mark.parametrize(
    ("message", "asked"),
    [
        (f"{DOCUMENT}\n\nWho came?", ["Who came?"]),
        (f"{DOCUMENT}\nWho came?", ["Who came?"]),
        (f"A title\n\n{DOCUMENT}\n\nWho came?\n\nBe brief.", ["Who came?\n\nBe brief."]),
        ("Words go on. " * 90 + "It rained. Who came?", [" It rained. Who came?"]),
        (f"Say who came.\n\n{DOCUMENT}\nThe end.", ["The end.", "Say who came."]),
    ],
)
def test_queries_are_the_request_alone(message, asked):
    assert [text for text, _ in windows_of(by_default(), "user", message)[1:]] == asked
