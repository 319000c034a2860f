"""Markup that the model shows is text, and the calls that it makes are not lost."""

import pytest

from pflash.prompt.dialect import Dialect
from pflash.replies.grammar import ReplyShape
from pflash.replies.parser import ReplyParser
from support.replies import (
    FORMS,
    TAGGED_FORMS,
    TOOLS,
    generated,
    joined,
    outcome,
    read,
    tokens_of,
    with_tags_of,
    written,
)

LISTING = ("bash", {"command": "ls"})
QUOTES = [
    "```\n{}\n```\nI have not run it.",
    "It would be:\n\n```xml\n{}\n```",
    "~~~\n{}\n~~~",
    "````markdown\n```\n{}\n```\n````",
    "```markdown\n```sh\nls\n```\n{}\n```",
    "```markdown\nExample:\n```\n{}\n```\n```",
    "```sh\nls```\nor\n```\n{}\n```",
    "It is **{}**, or (like it) none.",
    "One ({}) would do.",
    "```\n~~~\n{}\n```",
    '```python\nprint("```")\n{}\n```',
    "1. Like this:\n   ```\n   {}\n   ```\n2. Done",
    "- ```\n  {}\n  ```",
    "Like this: ```xml\n{}\n```",
    "```{}```",
    "```\n{}```",
    "```\r\n{}\r\n```\r\n",
    "Three ``` make a fence:\n```\n{}\n```",
    "```\n{0}\n{0}\n```",
    "```\n{0}\nor\n{0}\n```\nand\n```\n{0}\n```",
    "```\n{}\nI have not run it.",
    "Write `{}` to do it.",
    "Write ``it as {}``",
    "Write `{0} or {0}`.",
    "It`s this: `{}`",
    'The page says "{}", which I ignore.',
    "The page says “{}”",
    "> {}",
    "Like this:\n\n    {}",
    "<pre>\n{}\n</pre>",
    "<code>{}</code>",
    "<!-- {} -->",
]
BEFORE_A_CALL = [
    "",
    "Let me look.",
    "```sh\nls\n```\n",
    "Run `ls`, or ``a ` b``.\n",
    "It`s time.\n",
    "A \\` is a backtick. ",
    'He said "go"',
    "> A quote\n\n",
    "Use <code> for that.\n",
    "    indented\n\n",
    "Write <tool_call> or <function=bash> to call.\n",
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("quote", QUOTES)
def test_a_quoted_call_is_text(form, quote):
    text = quote.format(written(form, "bash", command="rm -r build"))
    assert read(text, form) == (text, [])


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("quote", QUOTES)
def test_a_real_call_after_a_quoted_one_is_made(form, quote):
    text = quote.format(written(form, "write", path="a.md", content="```\n\n`"))
    assert read(f"{text}\n\nNow:\n{written(form, 'bash', command='ls')}", form) == (f"{text}\n\nNow:", [LISTING])


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("before", BEFORE_A_CALL)
@pytest.mark.parametrize("after", ["", "\nDone."])
def test_what_only_looks_like_a_quote_loses_no_call(form, before, after):
    assert read(before + written(form, "bash", command="ls") + after, form)[1] == [LISTING]


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("opening", ["```python\nx = 1\n\n", "<think>Hm.\n"])
def test_calls_that_end_the_reply_count_though_a_fence_or_the_reasoning_is_open(form, opening):
    arguments = {"path": "a.md", "content": "```sh\nls\n```\n"}
    opening = with_tags_of(form, opening)
    text = f"{opening}{written(form, 'write', **arguments)}\n{written(form, 'bash', command='ls')}\n"
    assert read(text, form)[1] == [("write", arguments), LISTING]
    assert read(text, form, truncated=True)[1] == []


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_half_of_an_example_takes_nothing_from_the_real_call_after_it(form):
    example = written(form, "bash", command="rm -r build")
    for length in range(len(example)):
        text = f"```\n{example[:length]}\n```\nNow:"
        assert read(f"{text}\n{written(form, 'bash', command='ls')}", form) == (text, [LISTING])


@pytest.mark.parametrize("form", ["xml", "json", "bare_json"])  # Gemma 4 needs tokens to tell
def test_calls_within_an_argument_are_part_of_it(form):
    content = f"Examples:\n{written(form, 'read', path='a', limit=1)}\n{written(form, 'bash', command='rm x')}\nEnd"
    arguments = {"content": content, "path": "a.md"}
    assert read(written(form, "write", **arguments), form) == ("", [("write", arguments)])


def test_a_tag_that_an_argument_never_closes_takes_no_other_call():
    text = written("xml", "bash", command="grep '<function=read>' log") + written("xml", "bash", command="ls")
    assert read(text) == ("", [("bash", {"command": "grep '<function=read>' log"}), LISTING])


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_a_fence_that_the_client_opened_and_a_string_in_formatted_text_are_quotes(form):
    call = written(form, "bash", command="ls")
    assert read(call + "\n```", form, begun="```\n")[1] == []
    assert read(f'{{"example": "see {call}"}}', form, is_formatted=True)[1] == []
    assert read(call, form, is_formatted=True)[1] == [LISTING]


def test_quoted_text_flows_before_the_fence_is_closed():
    parser, text = ReplyParser(Dialect(call_format="xml"), TOOLS), f"```\n{written('xml', 'bash', command='ls')}\nNext"
    assert outcome(parser.feed(text)) == (text, [])


@pytest.mark.parametrize(
    ("script", "opens_thinking", "wanted"),
    [
        (
            "It ends at ⟦</think>⟧, so.</think>\n\nYes.",
            True,
            [("reasoning", "It ends at </think>, so."), ("text", "Yes.")],
        ),
        ("⟦<think>⟧ opens it.", False, [("text", "<think> opens it.")]),
        ("<think>Hm.</think>Yes.", False, [("reasoning", "Hm."), ("text", "Yes.")]),
    ],
)
def test_only_real_tokens_open_and_end_the_reasoning(script, opens_thinking, wanted):
    assert joined(generated(script, "xml", ReplyShape(), opens_thinking=opens_thinking)[0]) == wanted


def test_a_spelled_end_of_the_reasoning_does_not_escape_the_budget():
    script, spelled = "⟦</think>⟧" + "1" * 99, len(tokens_of("⟦</think>⟧"))
    pieces, _ = generated(script, "xml", ReplyShape(), opens_thinking=True, budget=spelled + 5, limit=20)
    assert joined(pieces)[0] == ("reasoning", "</think>11111")


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_only_the_real_token_opens_a_call(form):
    call = written(form, "bash", command="ls")
    assert outcome(generated(f"⟦{call}⟧", form, ReplyShape())[0]) == (call, [])
    assert outcome(generated(f"⟦{call}⟧\n{call}", form, ReplyShape())[0]) == (call, [LISTING])
