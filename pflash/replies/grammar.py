"""Grammars for tool calls and for text of a given form, in llguidance's syntax, and the tokens that they allow."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Literal

import llguidance
import numpy as np
from numpy.typing import NDArray

from pflash.errors import RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.replies import gbnf, trial
from pflash.replies.call_rules import call_rules, json_rule, quoted
from pflash.replies.schemas import Schema as Schema
from pflash.replies.tags import CALL, END_CALL

PatternKind = Literal["grammar", "regex", "choice", "schema"]

MOST_CHARACTERS = 1 << 18  # of a client's grammar or regular expression
_MOST_BYTES = 8 << 20  # of what we compile
# An ambiguous grammar gets slower with every token, and all replies wait for it.
_SECONDS_PER_TOKEN, _SPARE_SECONDS = 0.05, 1.0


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


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, size: int, tokenizer: Tokenizer, is_for_calls: bool) -> None:
        """One that `is_for_calls` leaves the reply free, and holds each call from inside its opening tag on."""
        self._matcher, self._size, self._tokenizer, self.is_for_calls = matcher, size, tokenizer, is_for_calls
        self._spare_seconds = _SPARE_SECONDS

    @property
    def is_satisfied(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        began = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._spare_seconds = min(_SPARE_SECONDS, self._spare_seconds + _SECONDS_PER_TOKEN) - time.thread_time() + began
        if self._matcher.is_error() or self._spare_seconds < 0:
            cause = (
                trial.brief(self._matcher.get_error())
                or f"it takes more than {_SECONDS_PER_TOKEN} seconds for each token"
            )
            raise RequestError(f"the schema or grammar is too complex to enforce: {cause}")
        return np.unpackbits(bits, count=self._size, bitorder="little").astype(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def after(self, text: str) -> "Constraint | None":
        """A copy that has read this text. None if it does not fit."""
        matcher = self._matcher.deep_copy()
        if not matcher.consume_tokens(self._tokenizer.encode(text)[0].tolist()):
            return None
        return Constraint(matcher, self._size, self._tokenizer, self.is_for_calls)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, size: int) -> None:
        """`size` is the number of logits."""
        self._tokenizer, self._form, self._size = tokenizer, dialect.call_format, size

    def constraint(self, shape: ReplyShape, tools: Mapping[str, Schema]) -> Constraint | None:
        """`tools` are those that may be called. None if the reply is free. It may wait, but without the GIL."""
        schema, pattern = shape.schema, shape.pattern
        if pattern and isinstance(pattern.source, Mapping):
            schema, pattern = pattern.source, None
        if pattern and tools:
            raise RequestError(f"a {pattern.kind} cannot be combined with tools, unless tool_choice is none")
        if pattern:
            return self._compiled(_source_of(pattern), pattern.kind)
        if shape.calls == "required" or schema is not None or (shape.only is not None and tools):
            return self._compiled(self._whole_reply(shape, schema, tools), "schema")
        if not (self._form and shape.strict & tools.keys()):
            return None
        held = {name: schema if name in shape.strict else None for name, schema in tools.items()}
        ending = "" if self._form == "bare_json" else f' "\\n" {self._literal(END_CALL)}'
        return self._compiled("\n".join([f"start: body{ending}", *call_rules(self._form, held)]), "schema", True)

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
            options.append(r"/[^{<\n](?s:.*)/")
        return "\n".join([f"start: /\\n{{1,2}}/? ({' | '.join(options)})", *rules])

    def _compiled(self, source: str, what: str, is_for_calls: bool = False) -> Constraint:
        too_long = f"it unfolds into more than {_MOST_BYTES >> 20} MB" if len(source) > _MOST_BYTES else None
        if not (fault := too_long or trial.fault_in(source)):
            matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=trial.LIMITS)
            matcher.compute_bitmask()  # some faults only show now, while the request can still be refused
            if not (fault := trial.brief(matcher.get_error())):
                return Constraint(matcher, self._size, self._tokenizer, is_for_calls)
        raise RequestError(f"the {what} cannot be enforced: {fault}")

    def _literal(self, tag: str) -> str:
        return f"<[{self._tokenizer.reserved[tag]}]>" if tag in self._tokenizer.reserved else quoted(tag)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        tokenizer, reserved = self._tokenizer, set(self._tokenizer.reserved.values())
        spelled = [b"" if token in reserved else tokenizer.token_bytes(token) for token in range(self._size)]
        stops = sorted(tokenizer.stop_tokens)
        if not stops:
            raise RequestError("a schema cannot be enforced: the model has no end-of-turn token")

        class Source(SimpleNamespace):
            def __call__(self, text: str) -> list[int]:
                return list(map(int, tokenizer.encode(text)[0]))

        source = Source(
            eos_token_id=stops[0],
            bos_token_id=None,
            tokens=[text or f"<[{token}]>".encode() for token, text in enumerate(spelled)],
            special_token_ids=[token for token, text in enumerate(spelled) if not text],
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(source), eos_token=stops)


def _source_of(pattern: Pattern) -> str:
    source = pattern.source
    if not isinstance(source, str):
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, source))}"
    if len(source) > MOST_CHARACTERS:
        raise RequestError(f"the {pattern.kind} cannot be enforced: it has more than {MOST_CHARACTERS:,} characters")
    if pattern.kind == "regex":
        return f"start: /(?:{llguidance.regex_to_lark(source, 'dw')})/"
    return source if re.search(r"^[ \t]*(?:%llguidance|\??start[ \t]*:(?!:))", source, re.M) else gbnf.lark_of(source)
