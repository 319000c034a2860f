"""The request fields that all protocols share."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, BeforeValidator, Field

from luce_server.exchange import UNCOMPRESSED_SUFFIX, Request, Thinking
from luce_server.protocols.attachments import unread_attachment
from luce_server.protocols.clock import without_clock
from luce_server.protocols.history import read_history, refuse_too_many, refuse_too_many_parts
from luce_server.protocols.other_fields import ENGINES, FORMS, REFUSED, asked_for
from luce_server.protocols.patterns import PATTERN_FIELDS, pattern_in
from pflash.config.json_files import describe_problems
from pflash.engine.sampling import Sampling
from pflash.errors import RequestError
from pflash.prompt.chat import Chat, Message
from pflash.replies.grammar import ReplyShape, Schema

T = TypeVar("T", bound=pydantic.BaseModel)
_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]
Verbosity = Literal["low", "medium", "high"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(pattern=r"^[^\s<>\"\\]+$")]
_Strings = Annotated[Items[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0)]
_TokenId = Annotated[int, Field(ge=0, strict=False)]  # a JSON key is a string
_Budget = Annotated[int, Field(ge=-1)]  # -1 is no limit
_MOST_STRINGS = 256
_WHOLE_REPLY = 1 << 30
_VERBOSITIES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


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
    enabled: bool | None = None
    max_tokens: _Count | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class _Thinking(Fields):
    type: str | None = None
    budget_tokens: _Count | None = None
    reply_budget: _Count | None = None


def _named(*names: str, **limits: Any) -> Any:
    """An optional field that servers have different names for."""
    return Field(None, validation_alias=AliasChoices(*names), **limits)


class SharedFields(Fields):
    relays_forms: ClassVar[bool] = False  # whether its replies can be an upstream's own

    model: str | None = None
    stream: bool | None = None
    return_progress: bool | None = None
    pflash: bool | None = None
    pflash_spans: bool | None = None
    pflash_query: str | None = None
    pflash_required: _Strings | None = Field(None, max_length=_MOST_STRINGS)
    chat_template_kwargs: dict[str, Any] | None = _named("chat_template_kwargs", "chat_template_args")
    documents: Items[dict[str, Any]] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    verbosity: Verbosity | None = None
    n_predict: int | None = _named("n_predict", "num_predict")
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
    repetition_penalty: float | None = _named("repetition_penalty", "rep_pen", "repeat_penalty", ge=0.01, le=100)
    rep_window: _Budget | None = _named("rep_window", "repeat_last_n")
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, fail_fast=True)

    reasoning: _Reasoning | None = None
    reasoning_effort: Effort | None = None
    thinking: _Thinking | None = None
    think: bool | Effort | None = _named("think", "enable_thinking")
    thinking_budget: _Budget | None = _named(
        "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens", "thinking_budget"
    )

    def to_request(
        self,
        request_id: str,
        messages: list[Any],
        tools: list[Any] | None = None,
        effort: Effort | None = None,
        *,
        continues: bool = False,
        **more: Any,
    ) -> Request:
        """`continues` is whether a final assistant message is continued unless the client says otherwise."""
        dotted = self._undeclared()
        lacking = self._lacking(dotted, more.get("verbatim", False))
        chat = read_history(messages, tools, self._template_options())
        shape = more.pop("shape", ReplyShape())
        strict = frozenset(tool["function"]["name"] for tool in chat.tools or () if tool["function"].get("strict"))
        shape = replace(shape, pattern=pattern_in(dotted, shape.schema is not None), strict=strict)
        chat, continued = self._split_reply(chat, continues, shape)
        chat, clock = without_clock(chat)
        if (wish := _VERBOSITIES.get(self.verbosity or "")) and not more.get("verbatim"):
            chat = _with_instruction(chat, wish)
        limits = (self.max_tokens, self.max_output_tokens, self.max_completion_tokens, self.n_predict)
        limit = next((limit for limit in limits if limit is not None), 0)
        others, for_engines = self.model_extra or {}, {name.partition(".")[0] for name in (*lacking, *PATTERN_FIELDS)}
        return Request(
            request_id,
            chat.with_hints(self.pflash_query, self.pflash_required),
            model=self.model and self.model.removesuffix(UNCOMPRESSED_SUFFIX),
            compress=self.pflash is not False and not (self.model or "").endswith(UNCOMPRESSED_SUFFIX),
            streams=bool(self.stream),
            wants_progress=bool(self.return_progress),
            wants_spans=bool(self.pflash_spans),
            sampling=self._sampling(),
            max_tokens=limit if limit > 0 else None,
            stops=(*(self.stop or ()), *(self.stop_sequences or ())),
            ignore_eos=bool(self.ignore_eos),
            thinking=self._thinking(effort),
            shape=shape,
            clock=clock,
            continued=continued,
            opens_reply=self.add_generation_prompt is not False,
            unknown_fields=others
            if self.relays_forms
            else {name: others[name] for name in others if name in for_engines},
            lacking=tuple(map(_unsupported, lacking)),
            needs_vision=unread_attachment(chat.messages),
            **more,
        )

    def _undeclared(self) -> dict[str, Any]:
        """By their dotted names."""
        others = dict(self.model_extra or {})
        for name, value in self:
            if value is not None:
                inner = value.model_extra if isinstance(value, Fields) else value if name in others else None
                others |= {f"{name}.{key}": item for key, item in inner.items()} if isinstance(inner, dict) else {}
        return others

    def _lacking(self, others: dict[str, Any], is_verbatim: bool) -> list[str]:
        """The fields that only an upstream may honour. One that nothing can is refused."""
        if refused := asked_for(REFUSED, others) or ([] if self.relays_forms else asked_for(FORMS, others)):
            raise RequestError(_unsupported(refused[0]))
        return asked_for({**FORMS, **ENGINES, "add_special_tokens": (is_verbatim,)}, others)

    def _template_options(self) -> dict[str, Any]:
        context = self.reasoning.context if self.reasoning else None
        options = {"documents": self.documents} if self.documents else dict[str, Any]()
        options |= {"preserve_thinking": context == "all_turns"} if context not in (None, "auto") else {}
        return options | (self.chat_template_kwargs or {})

    def _split_reply(self, chat: Chat, by_default: bool, shape: ReplyShape) -> tuple[Chat, Message | None]:
        *earlier, last = chat.messages
        is_possible = bool(earlier) and last.role == "assistant" and not last.original.get("tool_calls")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message and add_generation_prompt cannot both be true")
        if self.continue_final_message and not is_possible:
            raise RequestError("continue_final_message needs a last message that is the assistant's, with no calls")
        by_default &= is_possible and self.continue_final_message is None and not self.add_generation_prompt
        if not (self.continue_final_message or by_default):
            return chat, None
        if last.text and (shape.is_formatted or shape.calls == "required"):
            raise RequestError(
                "a final assistant message cannot be continued under an output format or a forced tool call"
            )
        return replace(
            chat, messages=tuple(earlier)
        ), last if last.text or "reasoning_content" in last.original else None

    def _sampling(self) -> dict[str, Any]:
        """In llama-server, -1 asks for a random seed, and for a window as long as the context."""
        given = self.model_dump(include=set(Sampling.__dataclass_fields__), exclude_none=True)
        if self.seed == -1:
            given["seed"] = secrets.randbits(31)
        return given | ({"rep_window": _WHOLE_REPLY} if self.rep_window == -1 else {})

    def _thinking(self, effort: Effort | None) -> Thinking:
        reasoning, thinking = self.reasoning or _Reasoning(), self.thinking or _Thinking()
        switch = self.think if reasoning.enabled is None else reasoning.enabled
        effort = reasoning.effort or self.reasoning_effort or effort or (switch if isinstance(switch, str) else None)
        if thinking.type == "disabled" or switch is False or (effort == "none" and not thinking.type):
            return Thinking(False)
        budgets = (thinking.budget_tokens, reasoning.max_tokens, self.thinking_budget)
        budget = next((budget for budget in budgets if budget not in (None, -1)), None)
        enabled = True if effort or thinking.type or switch else None
        return Thinking(enabled, None if effort == "none" else effort, budget, thinking.reply_budget)


def _unsupported(name: str) -> str:
    return f"{name} is not supported by this version; leave it out"


def _with_instruction(chat: Chat, text: str) -> Chat:
    """After the leading system messages, with which it is merged."""
    messages = chat.messages
    place = next((n for n, message in enumerate(messages) if message.role not in ("system", "developer")), 0)
    added = Message("system", text, {"role": "system", "content": text})
    return replace(chat, messages=(*messages[:place], added, *messages[place:]))


def flattened(body: dict[str, Any]) -> dict[str, Any]:
    """Ollama's `options` and an `extra_body` hold further fields, which win."""
    for holder in ("extra_body", "options"):
        if isinstance(nested := body.get(holder), dict):
            body = {key: value for key, value in body.items() if key != holder} | nested
    return body


def validated(model: type[T], body: dict[str, Any]) -> T:
    body = {key: _whole_if_possible(value) for key, value in flattened(body).items()}
    refuse_too_many(messages := body.get("messages", body.get("input")))  # before each of them is checked
    refuse_too_many_parts([body, *messages] if isinstance(messages, list) else [body])
    try:
        return model.model_validate(body)
    except pydantic.ValidationError as error:
        raise RequestError(describe_problems(error, "request body")) from None


def _whole_if_possible(value: Any) -> Any:
    """Some clients write every number as a float, such as a `top_k` of 40.0, which Ollama takes."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def function_tool(
    name: str, description: str | None, schema: Schema | None, strict: bool | None = None
) -> dict[str, Any]:
    """In the chat form, which templates know. The schema keeps the client's order of keys."""
    parameters = {"type": "object", "properties": {}} if schema is None else schema
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
