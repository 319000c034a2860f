"""The request fields that all protocols share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, BeforeValidator, Field

from luce_server.exchange import UNCOMPRESSED_SUFFIX, Request, Thinking
from pflash.config.json_files import describe_problems
from pflash.engine.sampling import Sampling
from pflash.errors import RequestError
from pflash.prompt.chat import parse_chat
from pflash.replies.grammar import Schema

T = TypeVar("T", bound=pydantic.BaseModel)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(pattern=r"^[^\s<>\"\\]+$")]
_Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0)]
_TokenId = Annotated[int, Field(ge=0, strict=False)]  # a JSON key is a string
_MOST_STRINGS = 256


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    own_schema: dict[str, Any] | None = Field(None, alias="schema")
    json_schema: dict[str, Any] | None = None

    def as_schema(self) -> Schema | None:
        schema = (self.json_schema or {}).get("schema", self.own_schema)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise RequestError("a format of type json_schema needs a schema, which must be an object")
        return None if self.type == "text" else schema if isinstance(schema, dict) else {"type": "object"}


class _Reasoning(Fields):
    effort: Effort | None = None


class _Thinking(Fields):
    type: str | None = None
    budget_tokens: _Count | None = None
    reply_budget: _Count | None = None


class SharedFields(Fields):
    model: str | None = None
    stream: bool | None = None
    pflash: bool | None = None
    pflash_query: str | None = None
    pflash_required: _Strings | None = Field(None, max_length=_MOST_STRINGS)
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_output_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: _Strings | None = Field(None, max_length=_MOST_STRINGS)
    stop_sequences: _Strings | None = Field(None, max_length=_MOST_STRINGS)
    ignore_eos: bool | None = None

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: _Share | None = None
    min_p: _Share | None = None
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "rep_pen")
    )
    rep_window: _Count | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None

    reasoning: _Reasoning | None = None
    reasoning_effort: Effort | None = None
    thinking: _Thinking | None = None

    def to_request(
        self,
        request_id: str,
        messages: list[Any],
        tools: list[Any] | None = None,
        effort: Effort | None = None,
        **more: Any,
    ) -> Request:
        limits = (self.max_tokens, self.max_output_tokens, self.max_completion_tokens)
        limit = next((limit for limit in limits if limit is not None), 0)
        return Request(
            request_id,
            parse_chat(messages, tools, self.chat_template_kwargs).with_hints(self.pflash_query, self.pflash_required),
            model=self.model and self.model.removesuffix(UNCOMPRESSED_SUFFIX),
            compress=self.pflash is not False and not (self.model or "").endswith(UNCOMPRESSED_SUFFIX),
            sampling=self.model_dump(include=set(Sampling.__dataclass_fields__), exclude_none=True),
            max_tokens=limit if limit > 0 else None,
            stops=(*(self.stop or ()), *(self.stop_sequences or ())),
            ignore_eos=bool(self.ignore_eos),
            thinking=Thinking(False) if more.get("reply_start") else self._thinking(effort),
            **more,
        )

    def _thinking(self, effort: Effort | None) -> Thinking:
        effort = (self.reasoning and self.reasoning.effort) or self.reasoning_effort or effort
        thinking = self.thinking or _Thinking()
        if thinking.type == "disabled" or (effort == "none" and not thinking.type):
            return Thinking(False)
        enabled = True if effort or thinking.type else None
        return Thinking(enabled, None if effort == "none" else effort, thinking.budget_tokens, thinking.reply_budget)


def validated(model: type[T], body: dict[str, Any], unsupported: Mapping[str, tuple[object, ...]] | None = None) -> T:
    """`unsupported` has the fields that would change the reply, with the values that ask for nothing."""
    if isinstance(nested := body.get("extra_body"), dict):
        body = {key: value for key, value in body.items() if key != "extra_body"} | nested
    for name, neutral in (unsupported or {}).items():
        if body.get(name) not in (None, *neutral):
            raise RequestError(f"{name} is not supported by this version; leave it out")
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        raise RequestError(describe_problems(error, "request body")) from None


def function_tool(name: str, description: str | None, schema: Schema | None) -> dict[str, Any]:
    """In the chat form, which templates know. The schema keeps the client's order of keys."""
    parameters = {"type": "object", "properties": {}} if schema is None else schema
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def function_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
