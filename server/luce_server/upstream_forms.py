"""A Request as the body that an upstream takes, and its chunks as Events."""

import json
from collections.abc import Iterator
from typing import Any

from luce_server.exchange import Call, Event, Finished, Logprob, Request, Stopwatch, new_id
from pflash.compression.pipeline import Prepared
from pflash.config.settings import Settings
from pflash.prompt.chat import Chat, Message, as_json
from pflash.prompt.dialect import Dialect
from pflash.prompt.settling import settle
from pflash.replies.parser import Piece

_LLAMA_SERVER_NAMES = {"repetition_penalty": "repeat_penalty", "rep_window": "repeat_last_n"}


def request_body(request: Request, served: Chat, model: str | None, room: int, settings: Settings) -> dict[str, Any]:
    """`room` is about how many tokens the context has left."""
    limit = request.max_tokens or settings.default_max_tokens
    if limit > room and (request.may_end_at_context or not request.max_tokens):
        limit = 0  # only the upstream can count what is left exactly
    body = {**request.unknown_fields, **request.sampling}
    body |= {other: body[name] for name, other in _LLAMA_SERVER_NAMES.items() if name in body}
    body |= {"model": model, "max_tokens": limit or None, "stop": list(request.stops) or None}
    body |= {"ignore_eos": request.ignore_eos or None, "stream": True, "stream_options": {"include_usage": True}}
    if request.verbatim:
        body |= {"prompt": served.messages[0].text, "logprobs": request.logprobs}
    else:
        body |= _conversation(request, served) | _shape(request) | _thinking(request, settings)
    return {key: value for key, value in body.items() if value is not None}


def _conversation(request: Request, served: Chat) -> dict[str, Any]:
    """Its template may refuse a late system message."""
    messages = settle([_message(message) for message in served.messages], None, Dialect(late_system=False))
    if not request.reply_start:
        return {"messages": messages}
    started = {"role": "assistant", "content": request.reply_start}
    return {"messages": [*messages, started], "continue_final_message": True, "add_generation_prompt": False}


def _message(message: Message) -> dict[str, Any]:
    fields = message.for_template()
    for call in fields.get("tool_calls", ()):
        arguments = as_json(call["function"]["arguments"])
        call |= {"type": "function", "function": call["function"] | {"arguments": arguments}}
    return fields


def _shape(request: Request) -> dict[str, Any]:
    shape, fields = request.shape, dict[str, Any]()
    # Not every server takes a tool's name as the choice, but all take a shorter list.
    if tools := [
        tool for tool in request.chat.tools or () if shape.only is None or tool["function"]["name"] in shape.only
    ]:
        fields |= {"tools": tools, "tool_choice": shape.calls, "parallel_tool_calls": shape.parallel}
    if shape.schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": shape.schema}}
    return fields


def _thinking(request: Request, settings: Settings) -> dict[str, Any]:
    thinking = request.thinking
    options = thinking.template_options | dict(request.chat.template_options)
    effort = {"minimal": "low", "xhigh": "high", "max": "high"}.get(thinking.effort or "", thinking.effort)
    return {
        "chat_template_kwargs": options or None,
        "reasoning_effort": effort,
        "thinking_budget_tokens": thinking.most_tokens(settings),
    }


class UpstreamReply:
    """A chunk of the wrong form raises ValueError, LookupError, TypeError or AttributeError."""

    def __init__(self, request: Request, prepared: Prepared, watch: Stopwatch) -> None:
        self._request, self._prepared, self._watch = request, prepared, watch
        self._chunks = self._characters = 0
        self._call: tuple[object, str] | None = None  # the latest one's index and id
        self._lacks_arguments = False
        self._ending: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._repeated = request.reply_start  # llama-server sends it again

    def add(self, chunk: dict[str, Any]) -> Iterator[Event]:
        self._usage = chunk.get("usage") or self._usage
        for choice in (chunk.get("choices") or ())[:1]:
            self._ending = choice if choice.get("finish_reason") else self._ending
            if events := list(self._events(choice)):
                self._watch.tick()
                self._chunks += 1
                yield from [Piece("text", "")] * (self._chunks == 1) + events

    def finish(self) -> Iterator[Event]:
        ending, usage, prepared = self._ending, self._usage, self._prepared
        is_truncated = ending["finish_reason"] == "length"
        if not self._chunks:
            self._watch.tick()
            yield Piece("text", "")
        if not is_truncated:
            yield from self._close_call()
        counted = len(prepared.served.prompt)
        served, generated = (
            int(usage.get("prompt_tokens") or counted),
            int(usage.get("completion_tokens") or self._chunks),
        )
        cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        matched = (ending.get(key) for key in ("stop_reason", "matched_stop"))  # vLLM's and SGLang's
        yield Finished(
            "length" if is_truncated else "tool_calls" if self._call else "stop",
            max(1, served + prepared.raw_tokens - counted),
            generated,
            self._watch.timings(served, cached, generated, prepared.report),
            next((stop for stop in matched if stop in self._request.stops), None),
            int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
        )

    def _events(self, choice: dict[str, Any]) -> Iterator[Event]:
        delta = choice.get("delta") or {"content": choice.get("text")}
        if self._request.logprobs is not None:
            yield from self._logprobs(choice.get("logprobs") or {})
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            yield Piece("reasoning", str(reasoning))
        if text := delta.get("content"):
            text, self._repeated = text.removeprefix(self._repeated), ""
            self._characters += len(text)
            yield from self._close_call()
            yield Piece("text", text)
        for call in delta.get("tool_calls") or ():
            function, index = call.get("function") or {}, call.get("index")
            if not self._call or index != self._call[0] or call.get("id") not in (None, "", self._call[1]):
                yield from self._close_call()
                self._call, self._lacks_arguments = (index, str(call.get("id") or new_id("call_"))), True
                yield Call("call", str(function["name"]), self._call[1])
            if arguments := function.get("arguments"):
                self._lacks_arguments = False
                yield Piece("arguments", arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _close_call(self) -> Iterator[Event]:
        if self._lacks_arguments:
            self._lacks_arguments = False
            yield Piece("arguments", "{}")

    def _logprobs(self, given: dict[str, Any]) -> Iterator[Logprob]:
        """llama-server gives them in the chat form."""
        tokens = given.get("tokens") or ()
        entries = [
            (entry["token"], entry["logprob"], {other["token"]: other["logprob"] for other in entry["top_logprobs"]})
            for entry in given.get("content") or ()
        ] or zip(
            tokens, given.get("token_logprobs") or (), given.get("top_logprobs") or [{}] * len(tokens), strict=True
        )
        offset = self._characters
        for token, value, alternatives in entries:
            yield Logprob(offset, token, value, alternatives or {})
            offset += len(token)
