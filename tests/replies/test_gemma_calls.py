"""What only Gemma 4's replies have. The tests of all formats cover the rest."""

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pflash.errors import RequestError
from pflash.prompt.chat import parse_chat
from pflash.replies.grammar import Grammars, ReplyShape
from support.prompts import real_template, renderer
from support.replies import INTEGER, STRING, dialect_of, generated, joined, object_of, outcome, read, written

FORCED = ReplyShape("required", parallel=False)
KEYS = st.sampled_from(["a", "key 3", "é", "$ref", "ids[]", "0"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    SCALARS | st.text("a \n\\\"'{}[]:,<|>語"),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


def call(arguments):
    return "<|tool_call>call:f" + arguments.replace("¦", '<|"|>') + "<tool_call|>"


@pytest.mark.parametrize("template", ["gemma4_v6", "gemma4_v10"])
@settings(max_examples=25)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_what_the_published_templates_write_is_read_back(template, arguments):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "mcp:a.b-c", "arguments": arguments}}]}
    text = renderer(real_template(template), "gemma4").render(parse_chat([message])).text.decode()
    shown = text[text.index("<|tool_call>") : text.index("<tool_call|>") + 12]
    assert read(shown, "gemma4") == ("", [("mcp:a.b-c", arguments)])


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (" { a : 1 ,\n b : [ ¦x¦ , ] , }", {"a": 1, "b": ["x"]}),
        ("{¦a¦:1,\"b\": 2,'c':3}", {"a": 1, "b": 2, "c": 3}),
        (r"""{a:"x\n\"y\" \u00e9",b:'it\'s "so"'}""", {"a": 'x\n"y" é', "b": 'it\'s "so"'}),
        ("{a:True,b:None,c:src/a.py,d:http://x:80}", {"a": True, "b": None, "c": "src/a.py", "d": "http://x:80"}),
        ("{a:¦x¦b:¦y¦}", {"a": "x", "b": "y"}),
        ("{xml:lang:¦en¦,dc:year:1999,at:12:30}", {"xml:lang": "en", "dc:year": 1999, "at": "12:30"}),
        ("{a:[{b:1", {"a": [{"b": 1}]}),
        ("{a:1}}", {"a": 1}),
        ("", {}),
    ],
)
def test_a_slip_that_can_mean_one_thing(arguments, wanted):
    assert read(call(arguments), "gemma4", {"f": object_of(**{"dc:year": INTEGER})}) == ("", [("f", wanted)])


@pytest.mark.parametrize(
    "arguments", ["{a:rm a, b}", "{a:rm x¦}", "{a:¦rm x}", "{a:[1}", "{a:}", '{a:"\\q"}', "{a:5 b:¦¦}"]
)
def test_after_any_other_the_arguments_stay_invalid(arguments):
    text, ((name, given),) = read(call(arguments), "gemma4")
    assert (text, name, type(given)) == ("", "f", str)


def test_without_its_label_only_a_tools_name_makes_a_call():
    assert read("<|tool_call>bash{}<tool_call|>", "gemma4") == ("", [("bash", {})])
    for text in ("<|tool_call>other{}", "<|tool_call>call: is how one begins"):
        assert read(text, "gemma4") == (text, [])


def test_a_string_streams_and_half_of_one_is_no_json():
    assert read('<|tool_call>call:f{a:<|"|>half of a', "gemma4", truncated=True)[1] == [("f", '{"a": "half of a')]


@pytest.mark.parametrize("shape", [ReplyShape(), ReplyShape("required"), ReplyShape(strict=frozenset({"bash"}))])
def test_only_the_marks_own_token_ends_a_string(shape):
    shown = written("gemma4", "bash", command="rm x")
    pieces, kept_to_it = generated(written("gemma4", "bash", command=f"⟦{shown}⟧,b:1"), "gemma4", shape)
    assert kept_to_it and outcome(pieces) == ("", [("bash", {"command": shown + ",b:1"})])


PAIR = {"type": "array", "prefixItems": [INTEGER, STRING], "minItems": 1, "items": False}
NUMBERED = {"type": "object", "patternProperties": {"^n[0-9]$": INTEGER}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, "{b:[1.5,null,{c:¦¦}],d:true}", "{b:x}"),
        ({"type": "array"}, "[[],¦a¦]", "[1,]"),
        (PAIR, "[1,¦a¦]", "[1,¦a¦,2]"),
        (PAIR, "[1]", "[¦a¦]"),
        (PAIR | {"items": INTEGER, "minItems": 3}, "[1,¦a¦,2,3]", "[1,¦a¦]"),
        (NUMBERED, "{n1:5}", "{m:5}"),
        (NUMBERED | {"additionalProperties": STRING}, "{n1:5,m:¦¦}", "{n1:¦¦}"),
        ({"enum": ["", "a", 5, [1, "b"], {"c": None}]}, "[1,¦b¦]", "¦5¦"),
        ({"enum": ["", {"c": None, "d": []}]}, "¦¦", "{c:null}"),
        (object_of("x:y", **{"x:y": INTEGER}), "{¦x:y¦:1}", "{x:1}"),
        ({"type": "number", "maximum": 2}, "1.5", "2.5"),
    ],
)
def test_a_forced_call_is_held_to_what_the_library_knows_only_in_json(schema, good, bad):
    def allows(value):
        pieces, kept_to_it = generated(
            call(f"{{a:{value}}}"), "gemma4", FORCED, {"f": object_of("a", a=schema)}, limit=60
        )
        assert not kept_to_it or jsonschema.Draft202012Validator(schema).is_valid(outcome(pieces)[1][0][1]["a"])
        return kept_to_it

    assert allows(good) and not allows(bad)


def test_a_vocabulary_without_the_mark_cannot_be_held_to_the_format():
    with pytest.raises(RequestError, match="needs a token"):
        Grammars(renderer().tokenizer, dialect_of("gemma4"), 2048).constraint(FORCED, {"f": {}})


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        ("<|channel>thought\nHm.\n<channel|>Yes.", [("reasoning", "Hm."), ("text", "Yes.")]),
        ("<|channel>thought\n<channel|>Yes.<channel|>", [("text", "Yes.")]),
        ("A <|channel>thought\nHm.<channel|>b", [("text", "A"), ("reasoning", "Hm."), ("text", " b")]),
        ("Use `<|channel>thought` and `<channel|>`.", [("text", "Use `<|channel>thought` and `<channel|>`.")]),
        ("⟦<|channel>⟧thought⟦<channel|>⟧", [("text", "<|channel>thought<channel|>")]),
        ("<|channel>thought\nSo" + call("{}"), [("reasoning", "So"), ("call", "f"), ("arguments", "{}")]),
    ],
)
def test_the_channel(script, wanted):
    assert joined(generated(script, "gemma4", ReplyShape())[0]) == wanted


def test_a_thought_after_some_text_has_the_budget_too():
    pieces, _ = generated("A<|channel>thought\n123456", "gemma4", ReplyShape(), budget=4, limit=30)
    assert joined(pieces)[:2] == [("text", "A"), ("reasoning", "123")]
