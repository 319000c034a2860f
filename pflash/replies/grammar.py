"""Grammars for tool calls and for text of a given form, in llguidance's syntax."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import llguidance

from pflash.errors import RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.replies import gbnf
from pflash.replies.call_rules import call_rules, json_rule, quoted
from pflash.replies.constraint import Constraint, Matchers
from pflash.replies.schemas import Schema as Schema
from pflash.replies.tags import CALL, END_CALL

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
        self._tokenizer, self._form, self._matchers = tokenizer, dialect.call_format, Matchers(tokenizer, size)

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
        ending = "" if self._form == "bare_json" else f' "\\n" {self._literal(END_CALL)}'
        return self._matchers.constraint(
            "\n".join([f"start: body{ending}", *call_rules(self._form, held)]), "schema", True
        )

    def _whole_reply(self, shape: ReplyShape, schema: Schema | None, tools: Mapping[str, Schema]) -> str:
        rules, options = [], []
        if tools:
            if self._form is None:
                raise RequestError("tool_choice cannot be enforced: the chat template's call format is not supported")
            is_bare = self._form == "bare_json"
            options.append('call ("\\n" call)*' if shape.parallel and not is_bare else "call")
            tagged = f'{self._literal(CALL)} "\\n" body "\\n" {self._literal(END_CALL)}'
            rules += [f"call: {'body' if is_bare else tagged}", *call_rules(self._form, tools)]
        if shape.calls != "required" and schema is not None:
            options.append("reply")
            rules.append(f"reply: {json_rule(schema, lenient=False)}")
        elif shape.calls != "required":
            options.append("PROSE")
            rules.append(rf"PROSE: /[^{{<\n](?s:.*)/ & ~/(?s:.*){CALL}(?s:.*)/")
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
