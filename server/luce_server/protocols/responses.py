"""OpenAI's Responses."""

from contextlib import suppress
from typing import Any, ClassVar

from luce_server.exchange import Accepted, Finished, Logprob
from luce_server.failures import OVERFLOW, Failure
from luce_server.protocols.fields import flattened, validated
from luce_server.protocols.protocol import NAMED_EVENTS, Block, Chunks, Json, Protocol
from luce_server.protocols.recalling import Recalled
from luce_server.protocols.responses_body import ResponsesBody
from pflash.errors import RequestError
from pflash.prompt.chat import parse_json

_ECHOED = ("instructions", "max_output_tokens", "metadata", "previous_response_id", "temperature", "top_p")
# Per kind of block: the events of its part, the events of its text, and the key of the part's index.
_TEXT_EVENTS = {
    "text": ("content_part", "output_text", "content_index"),
    "reasoning": ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


class Responses(Protocol):
    path, id_prefix, framing = "/v1/responses", "resp_", NAMED_EVENTS
    recalling_field = "previous_response_id"
    count_label: ClassVar[Json] = {"object": "response.input_tokens"}

    def read(self, body: Any) -> None:
        body = flattened(body)
        if not isinstance(previous := body.get("previous_response_id") or "", str):
            raise RequestError("previous_response_id must be a string")
        self._recalled = Recalled(self.service.turns, "previous_response_id", previous)
        said = body.get("input", [] if previous else None)
        said = [{"role": "user", "content": said}] if isinstance(said, str) else said
        fields = validated(
            ResponsesBody, body | {"input": self._recalled.history + said} if isinstance(said, list) else body
        )
        is_stored = fields.store is not False and self.service.settings.stored_turns_mib > 0
        if is_stored:
            self._recalled.hear(said)
        self.request, self._tools = fields.request(self.id), fields.own_tools
        self._echoed = {key: body.get(key) for key in _ECHOED} | {
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": fields.parallel_tool_calls is not False,
            "store": is_stored,
        }
        self._sequence = 0

    def whole(self, finished: Finished) -> Json:
        last = len(self.blocks) - 1
        output = [self._item(block, _status(finished.is_truncated and block.index == last)) for block in self.blocks]
        cause = "content_filter" if finished.reason == "content_filter" else "max_output_tokens"
        details = {"reason": cause} if finished.is_truncated else None
        return self._response(_status(finished.is_truncated)) | {
            "output": output,
            "incomplete_details": details,
            "usage": _usage(finished),
        }

    def fails_in_stream(self, failure: Failure) -> bool:
        """Codex compacts on that event, and takes a 400 for a bug."""
        return failure.code == OVERFLOW and "codex" in self.headers.get("originator", "").lower()

    def on_accepted(self, accepted: Accepted) -> Chunks:
        return self.on_silence()

    def on_silence(self) -> Chunks:
        if self._sequence == 0:
            yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def on_open(self, block: Block) -> Chunks:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield self._event(f"{_TEXT_EVENTS[block.kind][0]}.added", **self._place(block), part=_part(block))

    def on_more(self, block: Block, text: str) -> Chunks:
        if block.kind != "call":
            name = f"{_TEXT_EVENTS[block.kind][1]}.delta"
            yield self._event(name, **self._place(block), delta=text, logprobs=_logprobs(self.due))
        elif not self._is_custom(block):
            yield self._event("function_call_arguments.delta", **self._place(block), delta=text)

    def on_close(self, block: Block, is_truncated: bool) -> Chunks:
        item, place = self._item(block, _status(is_truncated)), self._place(block)
        if block.kind != "call":
            of_part, of_text, _ = _TEXT_EVENTS[block.kind]
            yield self._event(f"{of_text}.done", **place, text=block.text, logprobs=_logprobs(block.logprobs))
            yield self._event(f"{of_part}.done", **place, part=_part(block))
        elif self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        else:
            yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def on_finished(self, finished: Finished) -> Chunks:
        response = self.whole(finished)
        if response["store"]:
            self._recalled.store(self.id, response["output"])
        return [self._event(_status(finished.is_truncated), response=response)]

    def on_failure(self, failure: Failure) -> Chunks:
        yield from self.on_silence() if self._sequence == 0 else ()
        code = OVERFLOW if failure.code == OVERFLOW else "invalid_prompt" if failure.status < 500 else "server_error"
        error = {"code": code, "message": failure.message}
        yield self._event("failed", response=self._response("failed") | {"error": error})
        yield self._event("") | error | {"type": "error"} | failure.in_openai_form()  # on this one the SDKs raise

    def _event(self, name: str, /, **fields: Any) -> Json:
        self._sequence += 1
        return {"type": f"response.{name}", "sequence_number": self._sequence - 1} | fields

    def _response(self, status: str) -> Json:
        response = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model_name}
        return response | self._echoed | {"status": status, "output": [], "error": None}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {_TEXT_EVENTS[block.kind][2]: 0}

    def _item_id(self, block: Block) -> str:
        prefix = {"text": "msg", "reasoning": "rs"}.get(block.kind) or ("ctc" if self._is_custom(block) else "fc")
        return f"{prefix}_{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item, parts = {"id": self._item_id(block), "status": status}, [_part(block)] if block.parts else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": parts}
        tool = self._tools.get(block.name)
        item |= {"call_id": block.id, "name": tool.name if tool else block.name}
        item |= {"namespace": tool.namespace} if tool and tool.namespace else {}
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _is_custom(self, call: Block) -> bool:
        return call.name in self._tools and self._tools[call.name].type == "custom"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "summary_text", "text": block.text}
    part: Json = {"type": "output_text", "text": block.text, "annotations": []}
    return part | ({"logprobs": _logprobs(block.logprobs)} if block.logprobs else {})


def _logprobs(entries: list[Logprob]) -> list[Json]:
    def described(token: str, value: float) -> Json:
        return {"token": token, "logprob": value, "bytes": list(token.encode())}

    return [
        described(entry.token, entry.value) | {"top_logprobs": [described(*top) for top in entry.alternatives.items()]}
        for entry in entries
    ]


def _custom_input(arguments: str) -> str:
    """Whatever the model called its one string. Anything else goes to the tool as it is, to be refused there."""
    with suppress(ValueError, AttributeError):
        (value,) = parse_json(arguments).values()
        return value if isinstance(value, str) else arguments
    return arguments


def _status(is_truncated: bool) -> str:
    return "incomplete" if is_truncated else "completed"


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finished.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": finished.prompt_tokens + finished.completion_tokens,
        "timings": finished.timings,
    }
