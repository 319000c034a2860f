"""Grammars for tool calls and for text of a given form, in llguidance's syntax."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import llguidance

from pflash.errors import RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.prompt.tags import CALL_LABEL, STRING_MARK
from pflash.replies import gbnf
from pflash.replies.call_rules import call_rules, json_rule, quoted
from pflash.replies.closed_objects import with_objects_closed
from pflash.replies.constraint import Constraint, Matchers
from pflash.replies.gemma_rules import gemma_rules
from pflash.replies.schemas import Schema as Schema

PatternKind = Literal["grammar", "regex", "choice", "schema"]

MOST_CHARACTERS = 1 << 18  # of a client's grammar or regular expression


@dataclass(frozen=True)
class Pattern:
    """What the whole text must match, as other engines let a request say."""

    kind: PatternKind
    source: str | tuple[str, ...] | Schema


@dataclass(frozen=True)
class ReplyShape:
    calls: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] | None = None  # the tools that may be called, if not all
    parallel: bool = True
    schema: Schema | None = None  # of the text
    pattern: Pattern | None = None
    strict: frozenset[str] = frozenset()  # the tools that are held to their schemas even if no call is forced

    @property
    def is_formatted(self) -> bool:
        return self.schema is not None or self.pattern is not None

    @property
    def is_free(self) -> bool:
        return not (self.is_formatted or self.calls == "required" or self.only or self.strict)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, size: int) -> None:
        """`size` is the number of logits."""
        self._tokenizer, self._form, self._tags = tokenizer, dialect.call_format, dialect.call_tags
        self._matchers = Matchers(tokenizer, dialect, size)

    def constraint(self, shape: ReplyShape, tools: Mapping[str, Schema]) -> Constraint | None:
        """`tools` are those that may be called. None if the reply is free. It may wait, but without the GIL."""
        schema, pattern = shape.schema, shape.pattern
        if pattern and isinstance(pattern.source, Mapping):
            schema, pattern = pattern.source, None
        if pattern and tools:
            raise RequestError(f"a {pattern.kind} cannot be combined with tools, unless tool_choice is none")
        if pattern:
            return self._matchers.constraint(_source_of(pattern), pattern.kind)
        if shape.calls == "required" or schema is not None or (shape.only is not None and tools):
            return self._matchers.constraint(self._whole_reply(shape, schema, tools), "schema")
        if not (self._form and shape.strict & tools.keys()):
            return None
        held = {name: schema if name in shape.strict else None for name, schema in tools.items()}
        return self._matchers.constraint("\n".join(["start: body closing", *self._call_rules(held)]), "schema", True)

    def _call_rules(self, tools: Mapping[str, Schema | None]) -> list[str]:
        """A call is `opening body closing`."""
        opening, closing = map(self._literal, self._tags)
        if self._form is None:
            raise RequestError("tool_choice cannot be enforced: the chat template's call format is not supported")
        if self._form == "bare_json":
            return ['opening: ""', 'closing: ""', *call_rules(self._form, tools)]
        if self._form != "gemma4":
            return [f'opening: {opening} "\\n"', f'closing: "\\n" {closing}', *call_rules(self._form, tools)]
        if STRING_MARK not in self._tokenizer.reserved:
            raise RequestError(f"a call cannot be enforced: the chat template needs a token {STRING_MARK}")
        rules = gemma_rules(tools, self._literal(STRING_MARK))
        return [f"opening: {opening} {quoted(CALL_LABEL)}", f"closing: {closing}", *rules]

    def _whole_reply(self, shape: ReplyShape, schema: Schema | None, tools: Mapping[str, Schema]) -> str:
        rules, options = [], []
        if tools:
            several = {"bare_json": "call", "gemma4": "call+"}.get(self._form or "", 'call ("\\n" call)*')
            options.append(several if shape.parallel else "call")
            rules += ["call: opening body closing", *self._call_rules(tools)]
        if shape.calls != "required" and schema is not None:
            options.append("reply")
            rules.append(f"reply: {json_rule(with_objects_closed(schema), lenient=False)}")
        elif shape.calls != "required":
            options.append("PROSE")
            rules.append(rf"PROSE: /[^{{<\n](?s:.*)/ & ~/(?s:.*){re.escape(self._tags.opening)}(?s:.*)/")
        return "\n".join([f"start: /\\n{{1,2}}/? ({' | '.join(options)})", *rules])

    def _literal(self, tag: str) -> str:
        return f"<[{self._tokenizer.reserved[tag]}]>" if tag in self._tokenizer.reserved else quoted(tag)


def _source_of(pattern: Pattern) -> str:
    source = pattern.source
    if not isinstance(source, str):
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, source))}"
    if len(source) > MOST_CHARACTERS:
        raise RequestError(f"the {pattern.kind} cannot be enforced: it has more than {MOST_CHARACTERS:,} characters")
    if pattern.kind == "regex":
        return f"start: /{llguidance.regex_to_lark(source, 'dw')}/"
    return source if re.search(r"^[ \t]*(?:%llguidance|\??start[ \t]*:(?!:))", source, re.M) else gbnf.lark_of(source)
