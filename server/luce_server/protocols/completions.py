"""OpenAI's Completions: a prompt that the client has put together itself."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from luce_server.exchange import Finished, Logprob
from luce_server.protocols.chat_completions import usage
from luce_server.protocols.fields import SharedFields, validated
from luce_server.protocols.protocol import Block, Chunks, Json, Protocol


class CompletionBody(SharedFields):
    relays_forms: ClassVar[bool] = True

    prompt: Annotated[
        str, BeforeValidator(lambda value: value[0] if isinstance(value, list) and len(value) == 1 else value)
    ]
    logprobs: int | None = Field(None, ge=0, le=20)


class Completions(Protocol):
    path, id_prefix, names_events = "/v1/completions", "cmpl-", False

    def read(self, body: Any) -> None:
        fields = validated(CompletionBody, body)
        self.streams = bool(fields.stream)
        self.request = fields.to_request(
            self.id, [{"role": "user", "content": fields.prompt}], verbatim=True, logprobs=fields.logprobs
        )
        self._logprobs: list[Logprob] = []
        self._characters = self._sent_logprobs = 0

    def whole(self, finished: Finished) -> Json:
        return self._reply(self.joined("text"), self._logprobs[: self._sent_logprobs], finished) | {
            "usage": usage(finished)
        }

    def on_logprob(self, logprob: Logprob) -> Chunks:
        self._logprobs.append(logprob)
        return ()

    def on_more(self, block: Block, text: str) -> Chunks:
        """A token is reported with its text, so the tokens of a stop string never are."""
        self._characters += len(text)
        due = [entry for entry in self._logprobs[self._sent_logprobs :] if entry.offset < self._characters]
        self._sent_logprobs += len(due)
        return [self._reply(text, due, None)]

    def on_finished(self, finished: Finished) -> Chunks:
        return [self._reply("", [], finished) | {"usage": usage(finished)}]

    def _reply(self, text: str, entries: list[Logprob], finished: Finished | None) -> Json:
        logprobs = {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.value for entry in entries],
            "top_logprobs": [entry.alternatives for entry in entries],
            "text_offset": [len(self.request.chat.messages[0].text) + entry.offset for entry in entries],
        }
        reason = finished and ("length" if finished.is_truncated else "stop")
        choice = {
            "index": 0,
            "text": text,
            "logprobs": None if self.request.logprobs is None else logprobs,
            "finish_reason": reason,
        }
        return {
            "id": self.id,
            "object": "text_completion",
            "created": self.created,
            "model": self.model_name,
            "choices": [choice],
        }
