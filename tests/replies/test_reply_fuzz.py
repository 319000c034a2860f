"""Seeded replies and schemas. For a longer run, raise ROUNDS."""

import json
import random
import sys
from collections import Counter

import jsonschema
import pytest

from pflash.errors import RequestError
from pflash.replies import scanner
from pflash.replies.grammar import Pattern, ReplyShape
from pflash.replies.parser import ReplyParser
from support.replies import FORMS, TAGGED_FORMS, TOOLS, dialect_of, generated, joined, outcome, with_tags_of, written

ROUNDS = 1
SCRAPS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
    *("<function=bash>\n", "<parameter=command>\n", "<parameter=limit>", "\n</parameter>\n", '{"name": "bash", '),
    *('"arguments": ', '"parameters": ', "```", "\n```\n", "~~~", "`", "\n\n", "\n", "> ", "    ", "<code>", "“", "語"),
    *'<>{}"\\,;5 /',
]
GEMMA_SCRAPS = ["<|channel>", "call:", "call:bash{", "command:", "a:b:", "[", "]", "'", *['<|"|>'] * 3]
WORDS = ["So", "a < b", "x > y", "語", "{x}", "`ls`", '"hi".', "it's", "<b>", "\n", "\n\n", "<tool_call> tags"]
VALUES = ["ls", "a\n```sh\nb\n```\n", "`", "<p>é</p>", '"\\', "", "x\n</parameter> y", "\n\n", "{"]
QUOTES = ["\n```\n{}\n```\n", "\n~~~xml\n{}\n~~~\n", "\n`````\n```\n{}\n```\n`````\n", "\n\n``{}`` ", "<pre>{}</pre>"]


def scraps_of(form):
    return [with_tags_of(form, scrap) for scrap in SCRAPS] + GEMMA_SCRAPS * (form == "gemma4")


def pieces_of(parts, form, tools=TOOLS, truncated=False, **options):
    parser = ReplyParser(dialect_of(form), tools, **options)
    return [piece for part in parts for piece in parser.feed(part)] + parser.finish(truncated)


def cut(text, dice):
    places = sorted(dice.sample(range(len(text) + 1), dice.randint(0, len(text) // 2)))
    return [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def some_call(dice, path):
    if dice.random() < 0.5:
        return "read", {"limit": dice.randrange(99), "path": path}
    return "write", {"content": dice.choice(VALUES), "path": path}


@pytest.mark.parametrize("form", FORMS)
def test_any_text_reads_the_same_however_it_is_cut(form):
    dice = random.Random(form)
    for _ in range(1500 * ROUNDS):
        text = "".join(
            dice.choices([*scraps_of(form), *[written(form, "bash", command="ls")] * 3], k=dice.randrange(14))
        )
        place = dice.randrange(len(text) + 1)
        text = text[:place] + text[place + dice.randrange(3) :]
        options = {name: dice.random() < 0.2 for name in ("truncated", "opens_thinking", "is_formatted")}
        whole = joined(pieces_of([text], form, **options))
        assert joined(pieces_of(cut(text, dice), form, **options)) == whole, text
        if not any(kind == "call" for kind, _ in whole):  # then nothing is lost
            kept, given = ("".join(part.split()) for part in ("".join(text for _, text in whole), text))
            assert set(Counter(given) - Counter(kept)) <= set(with_tags_of(form, "<think></think>")), text


@pytest.mark.parametrize("form", TAGGED_FORMS)
def test_the_calls_are_those_that_the_model_made(form):
    dice = random.Random(form)
    for _ in range(500 * ROUNDS):
        text, made = "", []
        for _ in range(dice.randrange(1, 7)):
            name, arguments = some_call(dice, (kind := dice.choice(["made", "shown", "half shown", "words"])))
            call = written(form, name, **arguments)
            if kind == "made":
                text, made = f"{text}\n{call}\n", [*made, (name, arguments)]
            elif kind == "words":
                text += " ".join(dice.choices(WORDS, k=4)) + ".\n\n"
            elif kind == "shown":
                text += dice.choice(QUOTES).format(call)
            else:
                text += f"\n````\n{call[: dice.randrange(len(call))]}\n````\n"
        thought = f"<think>{written(form, 'bash', command='rm x')}?</think>" * (dice.random() < 0.3)
        assert outcome(pieces_of(cut(with_tags_of(form, thought + text), dice), form))[1] == made, text


@pytest.mark.parametrize("form", FORMS)
def test_reading_takes_work_in_proportion_to_the_length(form, monkeypatch):
    """Counts Python's calls, and the bytes that searches pass over."""
    work, pattern, dice = [0], scanner._pattern, random.Random(form)

    class Counting:
        def __init__(self, *arguments):
            self.compiled = pattern(*arguments)
            self.match = self.compiled.match

        def search(self, data, start):
            found = self.compiled.search(data, start)
            work[0] += ((found.start() if found else len(data)) - start) // 4
            return found

    def count(*_):
        work[0] += 1

    def work_for(text):
        work[0] = 0
        sys.setprofile(count)
        try:
            pieces_of([text[start : start + 16] for start in range(0, len(text), 16)], form)
        finally:
            sys.setprofile(None)
        return work[0]

    monkeypatch.setattr(scanner, "_pattern", Counting)
    call = written(form, "bash", command="ls")
    units = [call + "x", '<tool_call>{\\"', '<tool_call>{"a": "', "<function=bash>", "<tool_call><function=a>\nx", " "]
    units += ["<code>" + call * 2, "“" + call * 2]
    in_call = "<tool_call>\n<function=bash>\n<parameter=command>\n"
    if form == "gemma4":
        units[1:5], in_call = (
            ["<tool_call>call:a", '<tool_call>call:a{b:"', "a:[{", "a:b,", "<think>a</think>"],
            "<tool_call>call:a{",
        )
    units += ["".join(dice.choices(scraps_of(form), k=3)) for _ in range(6 * ROUNDS)]
    for opening in ("", "`", "<code>", "```\n", "<think>", in_call):
        for unit in units:
            short, long = (work_for(with_tags_of(form, f"{opening}{unit * times}`")) for times in (10, 100))
            assert long <= 14 * short, (opening, unit)


def some_schema(dice, depth=3):
    """One that many values fit."""
    kind = dice.choice(["string", "integer", "boolean", "enum", "$ref", *["object", "array", "anyOf"] * bool(depth)])
    if kind == "object":
        return some_object(dice, depth - 1)
    if kind == "array":
        return {"type": kind, "items": some_schema(dice, depth - 1), "minItems": dice.randrange(2), "maxItems": 2}
    if kind == "anyOf":
        return {kind: [some_schema(dice, depth - 1), dice.choice([{"type": "null"}, some_schema(dice, 0)])]}
    limits = {"string": {"minLength": dice.randrange(2), "maxLength": 6}, "integer": {"minimum": -3, "maximum": 999}}
    others = {"enum": {"enum": ["a", "5", 6, None]}, "$ref": {"$ref": "#/$defs/shared"}}
    return others.get(kind) or {"type": kind, **limits.get(kind, {})}


def some_object(dice, depth):
    keys = dice.sample(["a", "b", "key 3", "é", "type", "$ref"], dice.randrange(4))
    properties = {key: some_schema(dice, depth) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[::2], "additionalProperties": False}


def some_nonsense(dice, depth=3):
    if not depth or dice.random() < 0.15:
        return dice.choice(
            [None, True, False, -1, 10**30, 1.5, "", "#", "#/properties/a", "string", "object", "(", [], {}]
        )
    if dice.random() < 0.2:
        return [some_nonsense(dice, depth - 1) for _ in range(dice.randrange(3))]
    keywords = "a a type properties properties required $ref anyOf oneOf allOf enum const items minItems maxItems"
    keywords += " maxLength pattern additionalProperties patternProperties $defs x-guidance"
    return {key: some_nonsense(dice, depth - 1) for key in dice.sample(keywords.split(), 3)}


@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_forced_model_picks_fits_the_schema(form):
    dice, finished = random.Random(form), 0
    for seed in range(25 * ROUNDS):
        schema = {"anyOf": [some_object(dice, 2) for _ in range(2)]} if seed % 4 == 0 else some_object(dice, 2)
        schema["$defs"] = {"shared": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}}
        pieces, ended = generated(None, form, ReplyShape("required", parallel=False), {"f": schema}, seed, limit=400)
        if ended is not None:
            text, ((_, arguments),) = outcome(pieces)
            assert not text.strip() and jsonschema.Draft202012Validator(schema).is_valid(arguments), (schema, arguments)
            finished += 1
    assert finished >= 20 * ROUNDS


def test_any_schema_or_grammar_works_or_is_refused():
    dice, outcomes = random.Random(0), Counter()
    signs = ['"a"', "[^b]", "root", "x", "\nx ::= ", *'()|*+?."[]\\^$', "{2,}", "{9,1}", "{99999999999}", "(?", "\0"]
    for seed in range(150 * ROUNDS):
        form, inner, source = (
            dice.choice(FORMS),
            some_nonsense(dice),
            " ".join(dice.choices(signs, k=dice.randint(1, 4))),
        )
        schema = json.loads(json.dumps(inner if isinstance(inner, dict) and seed % 2 else {"properties": {"a": inner}}))
        assert outcome(pieces_of([written("xml", "f", a=dice.choice(["", "5", "[]"]))], "xml", {"f": schema}))[1]
        shape, tools = dice.choice(
            [
                (ReplyShape("required"), {"f": schema}),
                (ReplyShape(strict=frozenset("f")), {"f": schema, "g": {}}),
                (ReplyShape(schema=schema), {}),
                (ReplyShape(pattern=Pattern("grammar", "root ::= " + source)), {}),
                (ReplyShape(pattern=Pattern("regex", source)), {}),
            ]
        )
        try:
            generated(None, form, shape, tools, seed, limit=30)
            outcomes["worked"] += 1
        except RequestError:
            outcomes["refused"] += 1
    assert min(outcomes["worked"], outcomes["refused"]) > 30
