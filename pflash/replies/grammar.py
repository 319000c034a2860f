"""Grammars for forced tool calls and for JSON replies, in llguidance's syntax, and the tokens that they allow."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

import llguidance
import numpy as np
from numpy.typing import NDArray

from pflash.errors import PflashError, RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.chat import as_json
from pflash.prompt.dialect import Dialect
from pflash.replies.parser import CALL, END_CALL
from pflash.replies.schemas import allowed_types, branches, listed_values, parameters_of

Schema = Mapping[str, Any]

# Free white space would let a model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_END_OF_VALUE = "\n</parameter>\n"


@dataclass(frozen=True)
class ReplyShape:
    calls: Literal["auto", "none", "required"] = "auto"
    only: tuple[str, ...] | None = None  # the tools that may be called, if not all
    parallel: bool = True
    schema: Schema | None = None  # of the text


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise PflashError("the schema became too complex to enforce")
        return np.unpackbits(bits, count=self._size, bitorder="little").astype(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, size: int) -> None:
        """`size` is the number of logits."""
        self._tokenizer, self._dialect, self._size = tokenizer, dialect, size

    def constraint(self, shape: ReplyShape, tools: Mapping[str, Schema]) -> Constraint | None:
        """`tools` are those that may be called. None if the reply is free."""
        if shape.calls != "required" and shape.schema is None and (shape.only is None or not tools):
            return None
        if tools and self._dialect.call_format is None:
            raise RequestError("tool_choice cannot be enforced: the chat template's call format is not supported")
        rules, options = [], []
        if tools:
            repeats = shape.parallel and self._dialect.call_format != "bare_json"
            options.append('call ("\\n" call)*' if repeats else "call")
            rules += self._call_rules(tools)
        if shape.calls != "required" and shape.schema is not None:
            options.append("reply")
            rules.append(f"reply: {_json_rule(shape.schema, lenient=False)}")
        elif shape.calls != "required":
            options.append(r"/[^{<\n](?s:.*)/")
        source = "\n".join([f"start: /\\n{{1,2}}/? ({' | '.join(options)})", *rules])
        matcher = llguidance.LLMatcher(self._vocabulary, llguidance.LLMatcher.grammar_from_lark(source), log_level=0)
        if matcher.is_error():
            raise RequestError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return Constraint(matcher, self._size)

    def _call_rules(self, tools: Mapping[str, Schema]) -> list[str]:
        form, choice = self._dialect.call_format, " | ".join(f"tool{index}" for index in range(len(tools)))
        opening, closing = (self._literal(tag) for tag in (CALL, END_CALL))
        rules = [f"call: {choice}" if form == "bare_json" else f'call: {opening} "\\n" ({choice}) "\\n" {closing}']
        for index, (name, schema) in enumerate(tools.items()):
            if form == "xml":
                rules += _xml_rules(f"tool{index}", name, schema)
                continue
            key = "parameters" if form == "bare_json" else "arguments"
            heading = f'{{"name": {json.dumps(name)}, "{key}": '
            closed = {"additionalProperties": False, **schema, "type": "object"}
            rules.append(f'tool{index}: {_quoted(heading)} {_json_rule(closed)} "}}"')
        return rules

    def _literal(self, tag: str) -> str:
        return f"<[{self._tokenizer.reserved[tag]}]>" if tag in self._tokenizer.reserved else _quoted(tag)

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


def _xml_rules(rule: str, name: str, schema: Schema) -> list[str]:
    rules, parts = [], []
    required = schema.get("required")
    for index, (key, own) in enumerate(parameters_of(schema).items()):
        options = branches(schema, key)
        if values := [value for branch in options for value in listed_values(branch)]:
            spelled = (value if isinstance(value, str) else json.dumps(value) for value in values)
            rules.append(f"{rule}_{index}: {' | '.join(_quoted(text + _END_OF_VALUE) for text in spelled)}")
        elif "string" in (allowed_types(schema, key) or {"string"}):
            shortest, longest = (_limit(options, bound) for bound in ("minLength", "maxLength"))
            rules.append(f"{rule}_{index}[lazy]: /(?s:.){{{shortest or 0},{longest}}}/ {_quoted(_END_OF_VALUE)}")
        else:
            shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
            rules.append(f"{rule}_{index}: {_json_rule(own | shared)} {_quoted(_END_OF_VALUE)}")
        is_required = isinstance(required, list) and key in required
        parts.append(f"({_quoted(f'<parameter={key}>{chr(10)}')} {rule}_{index}){'' if is_required else '?'}")
    return [f'{rule}: {_quoted(f"<function={name}>{chr(10)}")} {" ".join(parts)} "</function>"', *rules]


def _limit(options: list[dict[str, Any]], bound: str) -> int | str:
    return next((branch[bound] for branch in options if type(branch.get(bound)) is int), "")


def _json_rule(schema: Schema, lenient: bool = True) -> str:
    """Agents' tools use keywords that llguidance lacks, and must still be callable."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}})


_quoted = as_json  # a Lark string is a JSON string
