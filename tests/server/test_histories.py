"""Histories as real clients send them, through each protocol, with Qwen3.8's current template."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce_server.protocols.clock import without_clock
from luce_server.protocols.history import read_history
from pflash.prompt.chat import parse_chat, parse_json, text_part
from support.prompts import conversation
from support.talks import document

PICTURE = "data:image/png;base64,AAAA"
IMAGE = {"type": "image_url", "image_url": {"url": PICTURE}}
TASK = conversation("system", "Be brief.", "user", "Compare them.")
OPEN_CODE = "Attached image(s) from tool result:"
OPEN_WEBUI = "Here are the images from the tool results above. Please analyze them."


def calling(*ids, **fields):
    calls = [
        {"id": id, "type": "function", "function": {"name": "read", "arguments": f'{{"path": "{id}"}}'}} for id in ids
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def result(id, content=None):
    return {"role": "tool", "tool_call_id": id, "content": content or f"text of {id}"}


def parts_of(message):
    return [text_part(content)] * bool(content) if isinstance(content := message["content"], str) else content


def as_messages(history):
    def blocks(message):
        source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
        parts = [{"type": "image", "source": source} if part == IMAGE else part for part in parts_of(message)]
        if message["role"] == "tool":
            return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": parts}]
        for call in message.get("tool_calls", ()):
            arguments = json.loads(call["function"]["arguments"])
            parts.append({"type": "tool_use", "id": call["id"], "name": "read", "input": arguments})
        thought = message.get("reasoning_content")
        return [{"type": "thinking", "thinking": thought, "signature": "x"}] * bool(thought) + parts

    turns = [{"role": message["role"].replace("tool", "user"), "content": blocks(message)} for message in history]
    return {"system": turns[0]["content"], "messages": turns[1:]}


def as_responses(history):
    def items(message):
        parts = [
            {"type": "input_image", "image_url": PICTURE} if part == IMAGE else part | {"type": "input_text"}
            for part in parts_of(message)
        ]
        if thought := message.get("reasoning_content"):
            yield {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": parts}
        elif parts:
            yield {"role": message["role"], "content": parts}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}

    return {"input": [item for message in history for item in items(message)]}


FORMS = {"chat/completions": lambda history: {"messages": history}, "messages": as_messages, "responses": as_responses}


@pytest.fixture
def server(scripted):
    return scripted("qwen3_8_v2", compresses=True, threshold=1000).says("Hm.\n</think>\n\nok")


@pytest.fixture(params=FORMS)
def send(request, server):
    """Gives the served prompt, and leaves the timings in `send.timings`."""

    def send(history, **fields):
        status, reply = server.send(f"/v1/{request.param}", FORMS[request.param](history) | {"max_tokens": 2} | fields)
        assert status == 200, reply
        send.timings = reply["usage"]["timings"]
        return server.prompts[-1]

    return send


def test_reasoning_reaches_the_template(send):
    prompt = send([*TASK, calling("a", reasoning_content="First a."), result("a"), *conversation("user", "Go on.")])
    assert "assistant\n<think>\nFirst a.\n</think>\n\n<tool_call>" in prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "First a."},
        {"reasoning_content": "", "thinking": "First a."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "First"}, {"type": "reasoning.text", "text": " a."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "First a."}], "reasoning_content": "First a."},
        {"content": [{"type": "thinking", "thinking": [text_part("First a.")]}]},
    ],
)
def test_reasoning_under_other_names(fields):
    (message,) = read_history([calling("a", **fields)], None, {}).messages
    assert message.for_template() == parse_chat([calling("a", reasoning_content="First a.")]).messages[0].for_template()


@pytest.mark.parametrize(
    ("effort", "taken"), [("minimal", "low"), ("low", "low"), ("medium", None), ("high", "xhigh"), ("max", "xhigh")]
)
def test_efforts_become_those_that_the_template_takes(server, effort, taken):
    for path, fields in [
        ("chat/completions", {"reasoning_effort": effort}),
        ("chat/completions", {"chat_template_kwargs": {"reasoning_effort": effort}}),
        ("messages", {"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}}),
        ("responses", {"reasoning": {"effort": effort}}),
    ]:
        assert server.send(f"/v1/{path}", FORMS[path](TASK) | fields | {"max_tokens": 1})[0] == 200
        assert (f"effort is set to {taken}." in server.prompts[-1]) if taken else ("effort" not in server.prompts[-1])


def test_results_stand_in_the_order_of_their_calls(send):
    a, b, c, aside = result("a"), result("b"), result("c"), conversation("user", "Hurry.")
    wanted = send([*TASK, calling("a", "b", "c"), a, b, c, *aside])
    assert wanted.index("text of a") < wanted.index("text of b") < wanted.index("text of c")
    assert send([*TASK, calling("a", "b", "c"), c, a, b, *aside]) == wanted
    assert send([*TASK, calling("a", "b", "c"), b, *aside, c, a]) == wanted
    lacking = send([*TASK, calling("a", "b"), b])
    assert lacking.index("has no result") < lacking.index("text of b")


@pytest.mark.parametrize(
    "history",
    [
        [calling("0", "0"), result("0", "first"), result("0", "second")],
        [calling("0", "1"), result("0"), result("1"), calling("0", "1"), result("0", "x"), result("1", "y")],
        [calling("a", "b"), result("other"), result("b")],
        [calling("a"), *conversation("user", "Well?", "assistant", "Waiting."), result("a")],
    ],
)
def test_results_whose_ids_say_nothing_more_stay_where_they_are(history):
    assert [message.original for message in read_history(history, None, {}).messages] == history


def test_counters_in_system_text_cost_neither_the_cache_nor_the_view(send):
    history, rules, before = [*TASK[1:], calling("a"), result("a", document(150))], document(9, "rule"), None
    for turn in range(3):
        rules += f"\n\n<total_tokens>{9000 - turn} tokens left</total_tokens>"
        system = conversation("system", f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn}a;\n{rules}")
        prompt = send([*system, *history, *conversation("system", f"<total_tokens>{turn} tokens left</total_tokens>")])
        assert "total_tokens" not in prompt and "billing" not in prompt
        if before:
            assert send.timings["cached_prefix_tokens"] >= before["effective_prompt_tokens"] - 12
            assert send.timings["pflash"]["unified"]["lineage"] == before["pflash"]["unified"]["lineage"]
        before, history = send.timings, [*history, calling(str(turn)), result(str(turn))]


def test_a_clock_in_system_text_is_read_last_and_costs_neither(send):
    line = "Current date and time: Monday, March 9, 2026 at 06:00:3{} PM PDT"
    history, before = [*TASK[1:], calling("a"), result("a", document(150, "clock"))], None
    for turn, more in enumerate([[], [calling("b"), result("b")], conversation("assistant", "Ok.", "user", "Now?")]):
        history += more
        prompt = send([*conversation("system", f"Be brief.\n{line.format(turn)}\nBe kind."), *history])
        assert prompt.count("06:00") == 1 and f"<system>\n{line.format(turn)}\n</system>" in prompt[-150:]
        if before:
            assert send.timings["cached_prefix_tokens"] >= before["effective_prompt_tokens"] - 100
            assert send.timings["pflash"]["unified"]["lineage"] == before["pflash"]["unified"]["lineage"]
        before = send.timings


@pytest.mark.parametrize(
    ("text", "is_clock"),
    [
        ("- **Current time**: 2026-03-09T18:00:31Z", True),
        ("The current date is 9 March, 18:00.", True),
        ("Today's date: 2026-03-09", False),
        ("If the current time is after 17:00, refuse.", False),
        ("```\nCurrent time: 18:00\n```", False),
        ('<source id="1">\nCurrent time: 18:00\n</source>', False),
        ("Current time: 18:00\nCurrent time: 18:05", False),
    ],
)
def test_only_a_line_that_tells_the_time_is_a_clock(text, is_clock):
    chat, clock = without_clock(parse_chat(conversation("system", text, "user", text, "system", text)))
    assert [message.text == text for message in chat.messages] == [not is_clock, True, True]
    assert (clock and clock.text) == (text if is_clock else None)


COUNTERS = [
    "<total_tokens>14,999 tokens left</total_tokens>",
    "<system-reminder>\nToken usage: 5/200; 195 remaining\n</system-reminder>",
    "Output tokens — turn: 1.2k / 50k · session: 3,400",
    "USD budget: $0.5/$2; $1.5 remaining",
    "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;",
]


@given(st.lists(st.lists(st.sampled_from(COUNTERS), max_size=3), min_size=3, max_size=3), st.sampled_from([1, 2]))
def test_what_is_left_is_the_text_without_them(counters, gap):
    head, middle, tail = counters
    text = ("\n" * gap).join([*head, "Be brief.", *middle, "Be kind.", *tail])
    first, _ = read_history(conversation("developer", text, "user", "Hi"), None, {}).messages
    assert first.text == "Be brief." + "\n" * gap + "Be kind."


def test_text_beside_a_counter_and_text_about_one_stay():
    about = "Parse the <total_tokens>N tokens left</total_tokens> tag."
    messages = conversation("system", COUNTERS[-1] + about, "user", COUNTERS[0])
    assert [message.text for message in read_history(messages, None, {}).messages] == [about, COUNTERS[0]]


@pytest.mark.parametrize("content", [None, document(150)], ids=["short", "compressed"])
def test_a_history_without_a_user_message(send, content):
    history = [TASK[0], calling("a"), result("a", content)]
    first = send(history)
    assert "Be brief." in first and ("pflash" in send.timings) == bool(content)
    later = send([*history, *conversation("assistant", "Read.", "user", "Thanks.")])
    assert later.startswith(first.removesuffix("<think>\n"))
    assert "text of a" in send([TASK[0], result("a")])


def test_half_an_emoji_anywhere(send):
    call = calling("\ud83d", reasoning_content="half \udc4d")
    call["tool_calls"][0]["function"]["arguments"] = json.dumps({"path": "odd \ud83d"})
    history = [*conversation("system", "\ud83d!", "user", r"Is \ud83d 👍?"), call, result("\ud83d", "cut \ud83d")]
    prompt = send(history, stop=["\ud83d"], pflash_required=["cut \ud83d"])
    for text in ("\ufffd!", r"Is \ud83d 👍?", "half \ufffd", "=path>\nodd \ufffd\n", "cut \ufffd"):
        assert text in prompt


@given(st.lists(st.sampled_from(["\ud83d", "\udc4d", "\\", "ud83d", "udc4d", '"', "é"])).map("".join))
def test_halves_are_mended_as_utf_16_has_it(text):
    wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps({text: text})) == {wanted: wanted}
    assert parse_chat(conversation("user", text)).messages[0].text == wanted


@pytest.mark.parametrize("caption", [[text_part(OPEN_CODE)], [text_part(OPEN_WEBUI)], []])
def test_a_tools_image_in_a_user_message_is_part_of_its_result(send, caption):
    inside = send([*TASK, calling("a"), result("a", [text_part("Seen."), IMAGE])])
    assert "Seen.\n[image omitted" in inside
    assert send([*TASK, calling("a"), result("a", "Seen."), *conversation("user", [*caption, IMAGE])]) == inside


def test_the_users_own_words_beside_such_an_image_stay_theirs(send):
    prompt = send([*TASK, calling("a"), result("a"), *conversation("user", [text_part("No, this:"), IMAGE])])
    assert "|user\nNo, this:\n[image omitted" in prompt


def test_attachments_keep_their_places_for_an_upstream():
    parts = [IMAGE, text_part("Then\nthis:"), IMAGE, IMAGE, text_part("Same?")]
    (message,) = read_history(conversation("user", parts), None, {}).messages
    assert message.parts() == parts
    assert message.with_text("Same?").parts() == [text_part("Same?"), IMAGE, IMAGE, IMAGE]


def test_documents_and_search_results_of_text_are_read(server):
    found = {"type": "search_result", "source": "a.org", "title": "Tides", "content": [text_part("High at six.")]}
    given = {"type": "document", "title": "Log", "source": {"type": "content", "content": [text_part("Calm.")]}}
    assert server.send("/v1/messages", {"messages": conversation("user", [found, given]), "max_tokens": 1})[0] == 200
    assert "user\nTides\na.org\nHigh at six.\nLog\nCalm.|" in server.prompts[-1]
