import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from pflash.prompt.chat import parse_chat
from pflash.prompt.dialect import Dialect
from pflash.replies.parser import ReplyParser
from pflash.replies.stops import Stops
from support.prompts import conversation, real_template, renderer
from support.scripted import xml_call

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "names": {"type": "array", "items": {"type": "string"}},
        "nested": {"type": "object", "properties": {"x": {"type": "null"}}, "additionalProperties": False},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    },
    "additionalProperties": False,
}
FORMATS = {"qwen2_5": "json", "qwen3": "json", "qwen3_8": "xml", "qwen3_coder": "xml", "llama3_1": "bare_json"}
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
    *('{"name": "run", "arguments": ', '{"name": "run", "parameters": ', "<function=run>\n", "<parameter=text>\n"),
    *("run", "count", ">", "<", "\n", " ", "{", "}", '"', "\\", ",", ";", "5", "語", '{"a": 1}'),
]
JSON_CALL = '<tool_call>\n{"name": "run", "arguments": {"count": 1}}\n</tool_call>'
CALLED = [("call", "run"), ("arguments", '{"count": 1}')]


def parsed(text, form="xml", step=10**6, opened=False, truncated=False):
    parser = ReplyParser(Dialect(call_format=form, thinks=True), {"run": SCHEMA}, opened)
    pieces = [piece for start in range(0, len(text), step) for piece in parser.feed(text[start : start + step])]
    runs = groupby(pieces + parser.finish(truncated), key=lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs]


@pytest.mark.parametrize(("name", "form"), FORMATS.items())
@settings(max_examples=25)
@given(calls=st.lists(from_schema(SCHEMA, codec="utf-8"), min_size=1, max_size=2), step=st.integers(1, 9))
def test_what_a_published_template_writes_is_read_back(name, form, calls, step):
    shown, calls = renderer(real_template(name)), calls[: 1 if form == "bare_json" else None]
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "run", "arguments": call}} for call in calls]}
    text = shown.template.render(
        [m.for_template() for m in parse_chat([*conversation("user", "Go"), turn]).messages], None, {}, False
    )
    reply = text.rpartition("assistant<|end_header_id|>\n\n" if form == "bare_json" else "<|im_start|>assistant\n")[2]
    pieces = parsed(reply.rstrip().removesuffix("<|im_end|>").removesuffix("<|eot_id|>"), form, step)

    assert shown.template.dialect.call_format == form
    assert pieces[::2] == [("call", "run")] * len(calls)
    assert [json.loads(text) for _, text in pieces[1::2]] == calls


@pytest.mark.parametrize("form", ["json", "xml", "bare_json"])
@settings(max_examples=400)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join), st.integers(1, 7), st.booleans(), st.booleans())
def test_no_reply_fails_or_depends_on_where_it_was_cut(form, text, step, opened, truncated):
    assert parsed(text, form, step, opened, truncated) == parsed(text, form, opened=opened, truncated=truncated)


@pytest.mark.parametrize(
    ("text", "form", "wanted"),
    [
        ("<think>\nHm.\n</think>\n\nSo.\n\n" + JSON_CALL, "json", [("reasoning", "Hm."), ("text", "So."), *CALLED]),
        ("<think>Hm.\n" + JSON_CALL, "json", [("reasoning", "Hm."), *CALLED]),
        ("<think>Hm.\n" + xml_call("run", count=1), "xml", [("reasoning", "Hm."), *CALLED]),
        (f"<think>{JSON_CALL}?</think>No.", "json", [("reasoning", JSON_CALL + "?"), ("text", "No.")]),
        ('<tool_call>{"arguments": "{\\"count\\": 1}", "name": "run"}</tool_call>', "json", CALLED),
        ("<function=run><parameter=count>1</parameter></function>", "xml", CALLED),
        ("Write <tool_call> to call.", "xml", [("text", "Write <tool_call> to call.")]),
        ('{"name": "Ann", "parameters": {}}', "bare_json", [("text", '{"name": "Ann", "parameters": {}}')]),
    ],
)
def test_examples(text, form, wanted):
    assert parsed(text, form, 1) == wanted


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "  a\n</parameter> b\n", "  a\n</parameter> b\n"),
        ("count", "seven", "seven"),
        ("flag", "True", True),
        ("undeclared", "[1]", [1]),
    ],
)
def test_xml_values_are_typed_by_the_schema(key, written, value):
    assert json.loads(parsed(xml_call("run", **{key: written}), step=1)[1][1]) == {key: value}


def test_arguments_flow_before_the_call_ends_and_a_cut_call_stays_invalid():
    begun = "<tool_call>\n<function=run>\n<parameter=text>\nhalf of a"
    assert ReplyParser(Dialect(call_format="xml"), {"run": SCHEMA}).feed(begun)[-1].text == "half of a"
    assert parsed(begun, truncated=True)[1] == ("arguments", '{"text": "half of a')


@given(st.text("ab語", max_size=20), st.text("ab語", min_size=1, max_size=3), st.integers(1, 5))
def test_text_ends_before_the_stop_string_whatever_the_pieces(text, stop, step):
    stops, sent = Stops([stop]), ""
    for start in range(0, len(text), step):
        sent += "" if stops.found else stops.add(text[start : start + step], final=start + step >= len(text))
    assert (sent, stops.found) == (text.partition(stop)[0], stop if stop in text else None)
