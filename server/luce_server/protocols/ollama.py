"""Ollama's /api/chat and /api/generate."""

import re
from abc import abstractmethod
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any, ClassVar

from luce_server.exchange import Finished, Request
from luce_server.failures import Failure
from luce_server.protocols.chat_body import ChatBody
from luce_server.protocols.fields import Items, SharedFields, validated
from luce_server.protocols.infill import Gap, filling
from luce_server.protocols.protocol import JSON_LINES, Block, Chunks, Json, Protocol
from luce_server.protocols.recalling import Recalled
from pflash.errors import RequestError
from pflash.prompt.chat import as_object

DEFAULT_TAG = ":latest"

_NANOSECONDS_PER_MS = 10**6
_ID_NUMBERS, _DIGITS = 4, 6  # `context` is a stored turn's id, in numbers that any client's integers hold


class _ChatBody(ChatBody):
    relays_forms: ClassVar[bool] = False


class _GenerateBody(SharedFields):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Items[int] | None = None
    images: Items[str] | None = None


class _Ollama(Protocol):
    framing = JSON_LINES

    @classmethod
    def error_body(cls, failure: Failure) -> Json:
        return {"error": failure.message}

    def whole(self, finished: Finished) -> Json:
        said = self._said(self.joined("text"), self.joined("reasoning"), self.blocks)
        return self._envelope(said) | self._ending(finished)

    def on_more(self, block: Block, text: str) -> Chunks:
        if block.kind != "call":
            yield self._envelope(self._said(text, "", []) if block.kind == "text" else self._said("", text, []))

    def on_close(self, block: Block, is_truncated: bool) -> Chunks:
        """A call is sent once it is whole."""
        if block.kind == "call" and as_object(block.text) is not None:
            yield self._envelope(self._said("", "", [block]))

    def on_finished(self, finished: Finished) -> Chunks:
        return [self._envelope(self._said("", "", [])) | self._ending(finished)]

    def on_silence(self) -> Chunks:
        return [self._envelope(self._said("", "", []))]

    @abstractmethod
    def _said(self, text: str, reasoning: str, blocks: list[Block]) -> Json: ...

    def _has_nothing_to_say(self, body: Json, asked: object) -> bool:
        """Such a request loads the model, or with a keep_alive of 0 unloads it."""
        self._asked_model = body["model"] if isinstance(body.get("model"), str) else None
        if asked:
            return False
        if re.fullmatch(r"0+(\.0*)?[a-z]*", str(body.get("keep_alive"))):
            raise RequestError("keep_alive cannot unload the model: it stays loaded until the server stops")
        self.ready = self._envelope(self._said("", "", [])) | {"done": True, "done_reason": "load"}
        return True

    def _request(self, fields: SharedFields, messages: list[Any], tools: Any = None, **more: Any) -> Request:
        request = fields.to_request(self.id, messages, tools, may_end_at_context=True, **more)
        model = request.model and request.model.removesuffix(DEFAULT_TAG)
        return replace(request, model=model, streams=fields.stream is not False)

    def _envelope(self, said: Json) -> Json:
        now = datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")
        return {"model": self._asked_model or self.model_name, "created_at": now} | said | {"done": False}

    def _ending(self, finished: Finished) -> Json:
        timings = finished.timings
        return {
            "done": True,
            "done_reason": "length" if finished.is_truncated else "stop",
            "total_duration": round((timings["ttft_ms"] + timings["decode_ms"]) * _NANOSECONDS_PER_MS),
            "load_duration": 0,
            "prompt_eval_count": finished.prompt_tokens,
            "prompt_eval_cached_count": finished.cached_tokens,
            "prompt_eval_duration": max(1, round(timings["ttft_ms"] * _NANOSECONDS_PER_MS)),  # clients divide by it
            "eval_count": finished.completion_tokens,
            "eval_duration": max(1, round(timings["decode_ms"] * _NANOSECONDS_PER_MS)),
            "timings": timings,
        }


class OllamaChat(_Ollama):
    path, id_prefix = "/api/chat", "chat_"

    def read(self, body: Any) -> None:
        if not self._has_nothing_to_say(body, body.get("messages")):
            fields = validated(_ChatBody, body)
            messages = _in_chat_form(fields.messages)
            self.request = self._request(fields, messages, body.get("tools"), shape=fields.shape(), continues=True)

    def _said(self, text: str, reasoning: str, blocks: list[Block]) -> Json:
        message: Json = {"role": "assistant", "content": text} | ({"thinking": reasoning} if reasoning else {})
        places = {block.id: place for place, block in enumerate(self._calls)} if blocks else {}
        calls = [
            {"id": block.id, "function": {"index": places[block.id], "name": block.name, "arguments": arguments}}
            for block in blocks
            if block.kind == "call" and (arguments := as_object(block.text)) is not None
        ]
        return {"message": message | ({"tool_calls": calls} if calls else {})}

    @property
    def _calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]


class OllamaGenerate(_Ollama):
    path, id_prefix = "/api/generate", "gen_"
    recalling_field = "context"

    def read(self, body: Any) -> None:
        self._recalled: Recalled | None = None
        if self._has_nothing_to_say(body, body.get("prompt") or body.get("suffix") or body.get("images")):
            return
        fields, service = validated(_GenerateBody, body), self.service
        question = {"role": "user", "content": fields.prompt or "", "images": fields.images}
        if not (fields.raw or fields.suffix):
            self.request = self._request(fields, self._conversation(fields, question))
            return
        if fields.context or (fields.raw and fields.system):
            raise RequestError(
                "raw and suffix leave the template out, and so cannot be combined with system or context"
            )
        if fields.images and service.images:
            raise RequestError("raw and suffix leave the template out, and so cannot be combined with images")
        self.request = request = self._request(fields, [question], verbatim=True)
        if fields.suffix and service.model:
            gap = Gap(fields.prompt or "", fields.suffix)
            self.request, _ = filling(request, gap, service.model, service.context, service.most_tokens)
        elif fields.suffix:
            self.request = replace(request, unknown_fields={**request.unknown_fields, "suffix": fields.suffix})

    def on_finished(self, finished: Finished) -> Chunks:
        if self._recalled:
            self._recalled.store(self.id, [{"role": "assistant", "content": self.joined("text")}])
        return super().on_finished(finished)

    def _conversation(self, fields: _GenerateBody, question: Json) -> list[Any]:
        digits = "".join(f"{number:0{_DIGITS}x}" for number in (fields.context or ())[: _ID_NUMBERS + 1])
        self._recalled = recalled = Recalled(self.service.turns, "context", digits and self.id_prefix + digits)
        system = {"role": "system", "content": fields.system}
        latest = next((it for it in reversed(recalled.history) if it["role"] == "system"), None)
        recalled.hear(said := [system, question] if fields.system and system != latest else [question])
        return recalled.history + said

    def _said(self, text: str, reasoning: str, blocks: list[Block]) -> Json:
        return {"response": text} | ({"thinking": reasoning} if reasoning else {})

    def _ending(self, finished: Finished) -> Json:
        numbers = [int(digits, 16) for digits in re.findall("." * _DIGITS, self.id.removeprefix(self.id_prefix))]
        return super()._ending(finished) | ({"context": numbers} if self._recalled else {})


def _in_chat_form(given: list[Any]) -> list[Any]:
    """Its clients leave empty content out, and may have a result name its tool in place of its call. Faults are left
    for `parse_chat`."""
    messages, waiting = list[Any](), dict[str, list[Any]]()
    for index, message in enumerate(given):
        if isinstance(message, dict) and isinstance(role := message.get("role"), str):
            message = message | {"role": role.lower(), "content": message.get("content") or ""}
            if isinstance(calls := message.get("tool_calls"), list) and calls:
                message["tool_calls"], waiting = _with_ids(calls, index)
            elif message["role"] == "tool":
                name = message.pop("tool_name", None) or message.get("name")
                ids = waiting.get(name) if isinstance(name, str) else None
                message |= {"name": name, "tool_call_id": message.get("tool_call_id") or (ids.pop() if ids else None)}
        messages.append(message)
    return messages


def _with_ids(given: list[Any], index: int) -> tuple[list[Any], dict[str, list[Any]]]:
    """Also the ids by tool, the first last."""
    calls, ids = list[Any](), dict[str, list[Any]]()
    for place, call in enumerate(given):
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            own = {key: value for key, value in function.items() if key != "index"}
            call = {"id": call.get("id") or f"call_{index}_{place}", "type": "function", "function": own}
            ids.setdefault(str(own.get("name")), []).append(call["id"])
        calls.append(call)
    return calls, {name: listed[::-1] for name, listed in ids.items()}
