"""What a grammar lets a model write, and what no schema or grammar can do to the process."""

import re
from itertools import permutations, product

import jsonschema
import pytest

from pflash.errors import RequestError
from pflash.replies import constraint as limits
from pflash.replies.grammar import Pattern, ReplyShape
from support.replies import (
    FORMS,
    INTEGER,
    STRING,
    TAGGED_FORMS,
    TOOLS,
    generated,
    grammars,
    joined,
    object_of,
    outcome,
    with_tags_of,
    written,
)

FORCED, STRICT = ReplyShape("required", parallel=False), ReplyShape(strict=frozenset({"read"}))
PLACE = {
    "oneOf": [object_of("lat", lat=INTEGER), {"$ref": "#/$defs/zip"}],
    "$defs": {"zip": object_of("zip", zip=STRING)},
}
SILENT = {"type": "object", "properties": {"n": INTEGER}}  # on other keys, as Pydantic's schemas are


def allows(form, schema, arguments):
    pieces, kept_to_it = generated(written(form, "f", **arguments), form, FORCED, {"f": schema}, limit=2000)
    assert not kept_to_it or outcome(pieces) == ("", [("f", arguments)])
    return bool(kept_to_it)


def matches(kind, source, text):
    constraint = grammars("xml").constraint(ReplyShape(pattern=Pattern(kind, source)), {})
    return constraint.fits(text, restart=True) and constraint.is_satisfied


def chain(length, link=lambda schema: schema):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return object_of("a", a={"$ref": "#/$defs/d0"}) | {"$defs": links | {f"d{length}": INTEGER}}


@pytest.mark.parametrize("form", FORMS)
def test_a_forced_call_takes_its_parameters_in_any_order(form):
    for items in permutations({"path": "a", "offset": 5, "limit": 2}.items()):
        assert allows(form, TOOLS["read"], dict(items))
    edits = object_of("edits", edits={"type": "array", "items": {"anyOf": [TOOLS["read"], {"type": "null"}]}})
    assert allows(form, edits, {"edits": [{"limit": 2, "offset": 5, "path": "a"}, None]})
    assert not allows(form, edits, {"edits": [{"limit": 2}]})
    assert not allows(form, TOOLS["read"], {"limit": 2})


def test_a_forced_call_repeats_no_parameter_and_may_leave_a_string_empty():
    once = written("xml", "read", path="")
    assert generated(once.replace("\n\n", "\n"), "xml", FORCED)[1]
    assert not generated(once.replace("</function>", "<parameter=path>\nb\n</parameter>\n</function>"), "xml", FORCED)[
        1
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PLACE, {"zip": "90210"}, {}),
        (PLACE, {"lat": 5}, {"lat": 5, "zip": "90210"}),
        (
            {"allOf": [{"properties": {"a": STRING}}, {"properties": {"b": INTEGER}, "required": ["a"]}]},
            {"b": 1, "a": "2"},
            {"b": 1},
        ),
        (object_of("a", a={"type": ["string", "null"], "enum": ["x", None]}), {"a": None}, {"a": "y"}),
        (object_of("a", a={"anyOf": [{"const": "all"}, INTEGER]}), {"a": 5}, {"a": "some"}),
        (object_of("a", a=STRING | {"pattern": r"^\d{5}$"}), {"a": "90210"}, {"a": "9021"}),
        (object_of("a", a=STRING | {"pattern": r"^(?!\.)\w+$"}), {"a": "looks around"}, {}),
        (object_of(a=INTEGER, more={"$ref": "#"}), {"more": {"more": {}, "a": 1}}, {"more": {"b": 1}}),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, {"b": "1", "a": 1}, {"a": "x"}),
        (object_of("a", a=SILENT), {"a": {"n": 1}}, {"a": {"n": 1, "m": 2}}),
        (object_of("a", a=SILENT | {"additionalProperties": True}), {"a": {"n": 1, "m": 2}}, {"a": {"n": "x"}}),
        (chain(1000), {"a": 1}, {"a": "x"}),
        (object_of(**{f"p{n}": INTEGER for n in range(2000)}), {"p1999": 1, "p0": 2, "p70": 3}, {"q": 1}),
        (
            object_of(*(keys := [f"p{n}" for n in range(66)]), **dict.fromkeys(keys, INTEGER)),
            dict.fromkeys(keys, 1),
            dict.fromkeys(keys[:65], 1),
        ),
    ],
)
def test_a_forced_call_can_fill_any_schema_and_no_other(form, schema, good, bad):
    assert allows(form, schema, good) and not allows(form, schema, bad)


@pytest.mark.parametrize(
    ("schema", "takes_another_key"),
    [
        (SILENT, False),
        ({"anyOf": [{"$ref": "#/$defs/it"}, {"type": "null"}]}, False),
        (SILENT | {"additionalProperties": True}, True),
        (SILENT | {"required": ["n", "m"]}, True),
        (SILENT | {"required": ["n"], "minProperties": 2}, True),
        ({"type": "object"}, True),
        ({"allOf": [SILENT, {"properties": {"m": INTEGER}}]}, True),
        ({"$ref": "#/$defs/it", "required": ["m"]}, True),
    ],
)
def test_json_output_has_unlisted_keys_only_where_its_schema_asks(schema, takes_another_key):
    root = {"type": "array", "items": schema, "$defs": {"it": SILENT}}
    assert matches("schema", root, '[{"n": 1, "m": 2}]') == takes_another_key
    assert takes_another_key or matches("schema", root, '[{"n": 1}]')


@pytest.mark.parametrize("form", FORMS)
def test_strict_holds_a_call_once_it_opens_and_nothing_else(form):
    good, free = written(form, "read", limit=2, path="a"), written(form, "bash", anything=[1])
    quoted = f"Not `<function=read>`, <tool_call> or\n```\n{written(form, 'read', limit='few')}\n```"
    for script in ("Hello.", '{"name": "Ann"}', good, free, quoted, f"{good}\n{free}\nDone."):
        assert generated(script, form, STRICT) == (generated(script, form, ReplyShape())[0], True)
    for before in ("", good + "\n"):
        pieces, kept_to_it = generated(before + written(form, "read", limit="few"), form, STRICT, limit=3000)
        calls = outcome(pieces)[1]
        assert not kept_to_it and len(calls) == 1 + bool(before)
        jsonschema.validate(calls[-1][1], TOOLS["read"])


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("opening", ["```\n", "<think>Hm."])
def test_strict_lets_no_bad_call_end_the_reply_from_within_an_open_quote(form, opening):
    opening = with_tags_of(form, opening)
    assert outcome(generated(opening + written(form, "read", path="a"), form, STRICT)[0])[1] == [
        ("read", {"path": "a"})
    ]
    assert outcome(generated(opening + written(form, "read", limit=1), form, STRICT)[0])[1] == []


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("shape", [ReplyShape("required"), ReplyShape(strict=frozenset({"write"}))])
def test_a_held_call_may_write_tags_with_their_own_tokens(form, shape):
    content = with_tags_of(form, "'<think>' '</think>' '<tool_call>' '</tool_call>' <tool_response>")
    arguments = {"path": "a.py", "content": content}
    pieces, kept_to_it = generated(written(form, "write", **arguments), form, shape)
    assert kept_to_it and outcome(pieces) == ("", [("write", arguments)])


@pytest.mark.parametrize(
    "heading",
    ['<tool_call>\n<function name="read">\n', "<tool_call>\n<read>\n", "<function=read>", "<function=read>\n\n  "],
)
def test_strict_holds_a_call_whose_heading_has_a_slip(heading):
    script = written("xml", "read", limit="few").replace("<tool_call>\n<function=read>\n", heading)
    ((_, arguments),) = outcome(generated(script, "xml", STRICT, limit=3000)[0])[1]
    jsonschema.validate(arguments, TOOLS["read"])


def test_text_opens_no_call_to_a_tool_that_is_not_allowed():
    script, only = "So:\n" + written("xml", "bash", command="ls"), {"read": TOOLS["read"]}
    assert outcome(generated(script, "xml", ReplyShape(only=("read",)), only)[0])[1] == []


@pytest.mark.parametrize("form", TAGGED_FORMS)
@pytest.mark.parametrize("opening", ["A ` is left open.\n", "<pre>\n", "<!-- ", 'I say "'])
def test_nor_does_one_count_when_the_quote_is_given_up(form, opening):
    good, bad = written(form, "read", path="a"), written(form, "read", limit=1)
    assert outcome(generated(opening + good, form, STRICT)[0])[1] == [("read", {"path": "a"})]
    for rest in (bad, f"{bad}\n\nDone.", f"{good}\nAnd:\n{bad}"):
        assert ("read", {"limit": 1}) not in outcome(generated(opening + rest, form, STRICT)[0])[1]


@pytest.mark.parametrize(
    ("grammar", "regex"),
    [
        ('root ::= ("a" | "ab") "bc"', "(a|ab)bc"),
        ('root ::= word "b"\nword ::= [a-c]+ # a comment', "[a-c]+b"),
        ('root ::= ("a" | "ab") tail\ntail ::= "b" tail | [a-c]* "c"', "(a|ab)b*[a-c]*c"),
        ('\ufeffroot ::= (\r\n  "a"{2} |\r\n  [^a]{1,2} . )+? "c"\r\n', "(?s)(aa|[^a]{1,2}.)*c"),
        ('root ::= a-1 A-1 "\\x61"\na-1 ::= | "\\n"\nA-1 ::= [\\u00e9b-]{1,}', "\n?[éb-]+a"),
    ],
)
def test_gbnf_means_what_the_same_regular_expression_does(grammar, regex):
    constraint = grammars("xml").constraint(ReplyShape(pattern=Pattern("grammar", grammar)), {})
    for text in map("".join, (letters for length in range(1, 5) for letters in product("abc\né", repeat=length))):
        assert (constraint.fits(text, restart=True) and constraint.is_satisfied) == bool(re.fullmatch(regex, text)), (
            text
        )


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("grammar", 'root ::= "(" root* ")"', "(()())", "(()"),
        ("grammar", 'root ::= "\\"/" [\\]\\\\^/[] "語"', '"/]語', '"/a語'),
        ("grammar", 'start: "a" /[0-9]+/', "a12", "a"),
        ("regex", r"^\d+/\w$|no", "12/a", "12/"),
        ("choice", ("yes", 'yes "sir"'), 'yes "sir"', "ye"),
        ("schema", {"type": "array"}, "[1]", "{}"),
    ],
)
def test_patterns(kind, source, good, bad):
    assert matches(kind, source, good) and not matches(kind, source, bad)


def test_a_pattern_covers_all_of_the_text_after_the_reasoning():
    shape = ReplyShape(pattern=Pattern("regex", r"\n [0-9]{3}"))
    (_, thought), (_, text) = joined(generated("Hm.</think>", "xml", shape, {}, opens_thinking=True)[0])
    assert thought == "Hm." and re.fullmatch(r"\n [0-9]{3}", text)


def test_a_format_with_two_thousand_optional_properties_works():
    shape = ReplyShape(schema=object_of(**{f"p{n}": INTEGER for n in range(2000)}))
    assert generated('{"p0": 1, "p1999": 2}', "xml", shape, {})[1]


DOUBLING = chain(
    40, lambda link: {"allOf": [{"anyOf": [link, object_of(a=link)]}, {"anyOf": [link, object_of(b=link)]}]}
)
CHOICES = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}


@pytest.mark.parametrize(
    ("shape", "tool", "cause"),
    [
        (ReplyShape(schema=chain(9000)), None, "chains of references are too long"),
        (ReplyShape(schema=CHOICES), None, "too large"),
        (ReplyShape(pattern=Pattern("grammar", "root ::= root")), None, "no text fits it"),
        (FORCED, object_of(**dict.fromkeys(map(str, range(300_000)), INTEGER)), "more than 200,000 parts"),
        (FORCED, chain(5000, lambda link: object_of(a=link)), "nests too deeply"),
        (FORCED, DOUBLING, "alternatives"),
        (FORCED, CHOICES, "alternatives"),
        (FORCED, object_of(a={"$ref": "http://localhost/a.json"}), "points to nothing"),
        (FORCED, {"type": "string"}, "no object fits"),
        *[
            (ReplyShape(pattern=Pattern(kind, source)), None, cause)
            for kind, source, cause in [
                ("regex", "(" * 5000 + "a" + ")" * 5000, "nest"),
                ("regex", "(?=a)", "look-around"),
                ("regex", "a" * 300_000, "more than 262,144 characters"),
                ("grammar", "root ::= " + "(" * 9000 + '"a"' + ")" * 9000, "nest"),
                ("grammar", "root ::= other", "no rule 'other'"),
                ("grammar", 'root ::= "a"\nb ::= <think>', "line 2.*tokens"),
                ("grammar", 'root ::= ("a"', "never closed"),
                ("grammar", 'root ::= "\\q"', "unknown escape"),
            ]
        ],
    ],
)
def test_what_is_past_a_limit_is_refused_with_its_cause(shape, tool, cause):
    with pytest.raises(RequestError, match=cause):
        grammars("xml").constraint(shape, {"f": tool} if tool else {})


@pytest.mark.parametrize(
    ("limit", "value", "regex", "cause"),
    [
        ("COMPILING_SECONDS", 0.1, "a?" * 100_000, "0.1 seconds to compile"),
        ("MEGABYTES", 2, "|".join(map(str, range(40_000))), "more than 2 MB"),
        ("MOST_SAVED_SECONDS", 0.1, "1" + "[ab]?" * 20_000, "seconds for each token"),
    ],
    ids=["time", "memory", "a later token"],
)
def test_a_grammar_that_takes_too_much_ends_only_its_own_request(monkeypatch, limit, value, regex, cause):
    other = grammars("xml").constraint(ReplyShape(pattern=Pattern("regex", "other")), {})
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(RequestError, match=cause):
        generated("1" + "a" * 50, "xml", ReplyShape(pattern=Pattern("regex", regex)), {})
    assert other.fits("other")


def test_forced_text_of_any_length_is_not_spelled_out():
    assert matches("regex", "((a{1000}){1000}){1000}|ab", "ab")


def test_grammars_work_again_after_their_process_was_killed():
    assert matches("regex", "a", "a")
    process = grammars("xml")._matchers._process
    process.kill()
    process.wait()
    assert matches("regex", "a", "a")
