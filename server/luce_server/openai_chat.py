"""OpenAI's Chat Completions."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, Literal

import pydantic
from aiohttp import web

from luce_server.exchange import UNCOMPRESSED_SUFFIX, Event, Finished, Request, Text
from luce_server.failures import describe_failure
from luce_server.service import Service
from pflash.config.json_files import describe_problems
from pflash.errors import RequestError
from pflash.prompt.chat import parse_chat

# Fields that would change the reply and are not implemented, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}


class _Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    messages: list[Any]
    model: str | None = None
    pflash: bool | None = None
    pflash_query: str | None = None
    pflash_required: list[str] | None = None
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = pydantic.Field(None, ge=0)
    top_p: float | None = pydantic.Field(None, ge=0, le=1)
    top_k: int | None = pydantic.Field(None, ge=-1)
    seed: int | None = None
    stop: list[str] | None = None
    ignore_eos: bool | None = None

    @pydantic.field_validator("stop", "pflash_required", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


async def chat_completions(service: Service, http: web.Request) -> web.StreamResponse:
    received = time.perf_counter()
    body = _parse_body(await http.read())
    envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": service.settings.model_name}
    async with aclosing(service.events(_to_request(body, str(envelope["id"]), received))) as events:
        await anext(events)  # until the request is accepted, an error still gets its HTTP status
        return await (_stream(http, events, envelope) if body.stream else _collect(events, envelope))


def _parse_body(data: bytes) -> _Body:
    try:
        body = _Body.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except pydantic.ValidationError as error:
        raise RequestError(describe_problems(error, "request body")) from None
    for name, neutral in _UNSUPPORTED.items():
        if (body.model_extra or {}).get(name) not in (None, *neutral):
            raise RequestError(f"{name} is not supported by this version; leave it out")
    return body


def _to_request(body: _Body, request_id: str, received: float) -> Request:
    limit = body.max_completion_tokens if body.max_tokens is None else body.max_tokens
    tools = None if (body.model_extra or {}).get("tool_choice") == "none" else body.tools
    return Request(
        id=request_id,
        chat=parse_chat(body.messages, tools, body.chat_template_kwargs).with_hints(
            body.pflash_query, body.pflash_required
        ),
        compress=body.pflash is not False and not (body.model or "").endswith(UNCOMPRESSED_SUFFIX),
        received=received,
        sampling=body.model_dump(include={"temperature", "top_p", "top_k", "seed"}, exclude_none=True),
        max_tokens=limit if limit and limit > 0 else None,
        stops=tuple(body.stop or ()),
        ignore_eos=bool(body.ignore_eos),
    )


async def _collect(events: AsyncIterator[Event], envelope: dict[str, Any]) -> web.Response:
    pieces = []
    while not isinstance(event := await anext(events), Finished):
        pieces.append(event.text if isinstance(event, Text) else "")
    choice = _choice("message", {"role": "assistant", "content": "".join(pieces)}, event.reason)
    return web.json_response(envelope | {"object": "chat.completion", "choices": [choice], "usage": _usage(event)})


async def _stream(http: web.Request, events: AsyncIterator[Event], envelope: dict[str, Any]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionResetError):  # the client left
        await response.prepare(http)
        async for chunk in _chunks(events, envelope | {"object": "chat.completion.chunk"}):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
    return response


async def _chunks(events: AsyncIterator[Event], envelope: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    role = {"role": "assistant"}  # sent with the first token, so that the first chunk marks it
    try:
        async for event in events:
            if isinstance(event, Text) and (event.text or role):
                yield envelope | {"choices": [_choice("delta", role | {"content": event.text}, None)]}
                role = {}
            elif isinstance(event, Finished):
                yield envelope | {"choices": [_choice("delta", {}, event.reason)]}
                yield envelope | {"choices": [], "usage": _usage(event)}
    except Exception as error:
        yield describe_failure(error)[1]


def _choice(key: Literal["message", "delta"], content: dict[str, str], finish_reason: str | None) -> dict[str, Any]:
    return {"index": 0, key: content, "logprobs": None, "finish_reason": finish_reason}


def _usage(finished: Finished) -> dict[str, Any]:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt_tokens + finished.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": min(finished.timings["cached_prefix_tokens"], finished.prompt_tokens)
        },
        "timings": finished.timings,
    }
