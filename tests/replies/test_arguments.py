"""Slips in the tags of a call, and what its values mean."""

import re

import pytest

from support.replies import INTEGER, STRING, object_of, read, written

ARGUMENTS = {"path": "a.txt", "mode": 7, "content": "<p>one</p>\ntwo"}
CALL = written("xml", "write", **ARGUMENTS)
NEXT = ("bash", {"command": "ls"})
TAGS = list(re.finditer(r"</?(?:parameter|function)[^>]*>|</tool_call>", CALL))
SPELLINGS = [
    '<parameter name="{}">',
    '<parameter="{}">',
    "<parameter {}>",
    "<parameter:{}>",
    "<{}>",
    "<parameter= {} >",
]


def value_of(schema, text, required=()):
    tools = {"f": object_of(*required, key=schema, other=STRING)}
    ((_, arguments),) = read(written("xml", "f", key=text, other="x"), tools=tools)[1]
    assert arguments.pop("other") == "x"
    return arguments


@pytest.mark.parametrize("tag", TAGS, ids=lambda tag: f"{tag[0]}-{tag.start()}")
@pytest.mark.parametrize("after", ["", "\n" + written("xml", "bash", command="ls")])
def test_a_character_missing_from_a_tag_costs_nothing(tag, after):
    name = range(CALL.find("=", *tag.span()) + 1, tag.end() - 1) if "=" in tag[0] else ()
    for place in set(range(*tag.span())) - set(name):
        text = CALL[:place] + CALL[place + 1 :] + after
        assert read(text) == ("", [("write", ARGUMENTS), *[NEXT] * bool(after)]), text


@pytest.mark.parametrize(
    ("proper", "slip", "lost"),
    [
        ("<parameter=path>\n", "<parameter=path ", None),
        ("<parameter=path>\n", "<parameter=path", "path"),
        ("<parameter=mode>\n", "<parameter=mode", "mode"),
        ("<parameter=path>\na.txt", "<parameter=path=a.txt>", "path"),
        *[(f"<parameter={key}>", slip.format(key), None) for key in ("path", "mode") for slip in SPELLINGS],
        *[(f"<parameter={key}>", slip, key) for key in ("path", "mode") for slip in ("<parameter>", "<parameter=>")],
        ("<parameter=path>\n", "", "path"),
        ("a.txt\n</parameter>", "a.txt", None),
        ("a.txt\n</parameter>", "a.txt\n</path>", None),
        ("a.txt\n</parameter>", "a.txt\n</param>", None),
        ("a.txt\n</parameter>", "a.txt\n</parameter=path>", None),
        ("two\n</parameter>", "two", None),
        ("</function>\n", "", None),
        ("\n</tool_call>", "", None),
        ("<tool_call>\n", "", None),
        ("<tool_call>", "<tool_call", None),
        ("<function=write>", '<function name="write">', None),
    ],
)
def test_a_slip_costs_at_most_its_parameter(proper, slip, lost):
    kept = {key: value for key, value in ARGUMENTS.items() if key != lost}
    assert read(CALL.replace(proper, slip)) == ("", [("write", kept)])


@pytest.mark.parametrize(
    "content",
    [
        '<parameter name="a">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>',
        "<parameter>\n1\n</parameter>\n<parameter>\n2\n</parameter>\n<end/>",
        "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>",
        "<content>\n<path>a</path>\n</content>",
        "a\n</parameter>\nb",
        '<function name="f">\n  <parameter name="a">x</parameter>\n</function>\n<more/>',
        "<function>\n<parameters>\n<parameter>\na\n</parameter>\n</parameters>\n</function>",
        "<functions>\n<function>\n<parameter>\na\n</parameter>\n</function>\n</functions>\n",
        "<entry>\n<content>x</content>\n<path>a</path>\n<mode>1</mode>\n</entry>",
        '<param name="a">The a.</param>\n<param name="mode">The mode.</param>',
        '<parameter name="a">\n1\n</parameter>\n<parameter name="mode">\n1\n</parameter>',
        "half of a file</parameter>\n</function>\n</module>",
        '<parameter name="half of a file">',
        "if a < b:\n</function>\nx",
        "",
    ],
)
def test_markup_in_a_value_is_kept(content):
    for arguments in ({"path": "a.xml", "content": content}, {"content": content, "path": "a.xml"}):
        assert read(written("xml", "write", **arguments)) == ("", [("write", arguments)])


@pytest.mark.parametrize(
    "call",
    [
        '<tool_call>{"name": "bash", "arguments": {"command": "a\\nb"}}}\n</tool_call>',
        '<tool_call>{"name": "bash", "arguments": {"command": "a\\nb"}\n</tool_call',
        '<tool_call>{"name": "bash", "arguments": {"command": "a\nb"}, "id": {"n": "}"}}</tool_call>',
    ],
)
def test_slips_around_json_arguments(call):
    assert read(call, "json") == ("", [("bash", {"command": "a\nb"})])


@pytest.mark.parametrize("text", ["", " \n", "null", "None"])
@pytest.mark.parametrize(
    "schema", [*({"type": kind} for kind in ("integer", "number", "boolean", "array", "object")), {"enum": ["a"]}]
)
def test_an_empty_optional_value_is_left_out(schema, text):
    assert value_of(schema, text) == {}


def test_an_empty_value_stays_where_it_means_something():
    assert (
        value_of(STRING, "")
        == value_of(INTEGER, "", required=["key"])
        == value_of({"enum": ["", "a"]}, "")
        == {"key": ""}
    )
    assert value_of({"type": ["integer", "null"]}, "", required=["key"]) == {"key": None}


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        *[("integer", text, 50) for text in ("50.0", "+50", "050", '"50"', "'50'", "5e1", " 50 ", "5_0", "50.")],
        *[("integer", text, text) for text in ("1.5", "100,200", "true", "1e999", "nan", "50 lines")],
        ("integer", "12345678901234567890.0", 12345678901234567890),
        *[("number", text, 0.5) for text in (".5", "+0.5", '"0.5"')],
        *[("boolean", text, True) for text in ("TRUE", "True", '"true"', "yes", "1")],
        *[("boolean", text, False) for text in ("FALSE", "no", "0")],
        *[("array", text, ["a", True]) for text in ("['a', True]", '["a", true,]', '"[\\"a\\", true]"', "('a', True)")],
        ("array", "a, b", "a, b"),
        ("array", "[" * 5000, "[" * 5000),
        ("object", "{'a': None}", {"a": None}),
        ("string", '"50"', '"50"'),
        (["string", "null"], "50", "50"),
        (["string", "null"], "None", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_another_spelling_of_the_declared_type_is_converted(kind, text, value):
    assert repr(value_of({"type": kind}, text)) == repr({"key": value})


def test_a_listed_value_keeps_its_type():
    mixed = {"enum": ["1", 2, "fast"]}
    assert [value_of(mixed, text)["key"] for text in ("1", "2", ' "fast" ')] == ["1", 2, "fast"]


ZIP = object_of("zip", zip=STRING)
CHAIN = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(1000)} | {"d1000": ZIP}


@pytest.mark.parametrize(
    "schema",
    [
        *({keyword: [{"properties": {"lat": INTEGER}}, ZIP]} for keyword in ("oneOf", "anyOf", "allOf")),
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"anyOf": [{"$ref": "#"}, ZIP]}}},
        {"$ref": "#/$defs/d0", "$defs": CHAIN},
        {"properties": {"a": {"anyOf": [STRING]}, "zip": {"$ref": "#/properties/a/anyOf/0"}}},
        {"additionalProperties": STRING},
    ],
)
def test_parameters_are_found_wherever_the_schema_declares_them(schema):
    assert read(written("xml", "f", zip="90210"), tools={"f": schema})[1] == [("f", {"zip": "90210"})]


def test_an_earlier_value_chooses_among_alternatives():
    tools = {"f": {"oneOf": [object_of(by={"const": "zip"}, id=STRING), object_of(by={"const": "row"}, id=INTEGER)]}}
    for arguments in ({"by": "zip", "id": "90210"}, {"by": "row", "id": 90210}):
        assert read(written("xml", "f", **arguments), tools=tools)[1] == [("f", arguments)]
