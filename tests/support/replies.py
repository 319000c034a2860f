"""Replies read and steered without a model."""

import json
import re
from functools import cache
from itertools import groupby

import numpy as np

from pflash.prompt.dialect import Dialect
from pflash.replies.grammar import Grammars
from pflash.replies.parser import ReplyParser
from pflash.replies.steering import Steering
from pflash.replies.tokens import Outset, TokenParser
from pflash_tools.synth import CHAT_TEMPLATE
from support.prompts import renderer
from support.scripted import gemma_call, xml_call

TAGGED_FORMS = ["xml", "json", "gemma4"]
FORMS = [*TAGGED_FORMS, "bare_json"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def object_of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


TOOLS = {
    "bash": object_of("command", command=STRING),
    "write": object_of("path", "content", path=STRING, content=STRING, mode=INTEGER),
    "read": object_of("path", path=STRING, offset=INTEGER, limit=INTEGER),
}


def dialect_of(form):
    return Dialect(call_format=form, thinks=True, thinks_in_channel=form == "gemma4")


def renderer_of(form):
    return renderer(CHAT_TEMPLATE, "gemma4") if form == "gemma4" else renderer()


def with_tags_of(form, text):
    """The same text with that format's tags."""
    dialect = dialect_of(form)
    opening, closing, label, _ = dialect.thinking_tags
    for usual, own in zip(Dialect().tags, (opening + label, closing, *dialect.call_tags), strict=True):
        text = text.replace(usual, own)
    return text


def written(form, name, /, **arguments):
    """A call, as that format's templates write it."""
    if form == "gemma4":
        return gemma_call(name, **arguments)
    if form == "xml":
        return xml_call(name, **{k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()})
    call = json.dumps({"name": name, "arguments" if form == "json" else "parameters": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>" if form == "json" else call


def joined(pieces):
    runs = groupby(pieces, key=lambda piece: piece.kind)
    return [(kind, "".join(piece.text for piece in run)) for kind, run in runs]


def outcome(pieces):
    """The text, and the calls. Arguments that are no JSON stay a string."""
    runs, calls = joined(pieces), []
    for (kind, name), (_, arguments) in zip(runs, [*runs[1:], (None, "")], strict=False):
        if kind == "call":
            try:
                calls.append((name, json.loads(arguments)))
            except ValueError:
                calls.append((name, arguments))
    return "".join(text for kind, text in runs if kind == "text"), calls


def read(text, form="xml", tools=TOOLS, truncated=False, **options):
    """Its outcome, which must be the same whole and letter by letter."""
    results = []
    for parts in ([text], text):
        parser = ReplyParser(dialect_of(form), tools, **options)
        results.append([piece for part in parts for piece in parser.feed(part)] + parser.finish(truncated))
    assert joined(results[0]) == joined(results[1])
    return outcome(results[0])


def tokens_of(text, form="xml"):
    """Tags are tokens of their own, except between ⟦ and ⟧."""
    parts, shown = re.split("[⟦⟧]", text), renderer_of(form)
    encoded = (
        shown.tokenizer.encode(part)[0] if n % 2 else shown.as_written(part).tokens
        for n, part in enumerate(parts)
        if part
    )
    return [int(token) for tokens in encoded for token in tokens]


@cache
def grammars(form):
    tokenizer = renderer_of(form).tokenizer
    return Grammars(tokenizer, dialect_of(form), len(tokenizer.vocabulary.tokens))


def generated(script, form, shape, tools=TOOLS, seed=0, limit=600, opens_thinking=False, budget=10**6):
    """The pieces of a model that follows the script until steering forbids it, and then picks at random, with a taste
    for what closes things. With whether it kept to the script, or None if it reached the limit."""
    tokenizer, random = renderer_of(form).tokenizer, np.random.default_rng(seed)
    outset = Outset(tokenizer, dialect_of(form), shape, tools, opens_thinking)
    steering = Steering(outset, grammars(form).constraint(shape, tools), budget, False, False)
    parser, pieces, stop = TokenParser(outset), [], tokenizer.vocabulary.roles["eos"]
    wanted, kept_to_it = [] if script is None else [*tokens_of(script, form), stop], script is not None
    closers, size = (
        [*tokens_of('⟦"⟧⟦}⟧⟦]⟧' + '<|"|>' * (form == "gemma4"), form), stop],
        len(tokenizer.vocabulary.tokens),
    )
    for _ in range(limit):
        logits = random.gumbel(size=size).astype(np.float32)
        logits[closers] += 5
        if not (wanted or kept_to_it) and form == "xml" and random.random() < 0.2:
            wanted = tokens_of("\n</parameter>\n")
        logits[wanted[:1]] += 1000
        allowed = steering.allowed(size)
        token = int((logits if allowed is None else np.where(allowed, logits, -np.inf)).argmax())
        wanted, kept_to_it = (wanted[1:], kept_to_it) if [token] == wanted[:1] else ([], False)
        if not steering.accept(token):
            return pieces + parser.finish(truncated=False), kept_to_it
        pieces += parser.add(token)
    return pieces + parser.finish(truncated=True), None
