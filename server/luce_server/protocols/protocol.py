"""What a protocol provides. A reply is a list of blocks, each opened, extended and closed in turn."""

import json
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from luce_server.exchange import Accepted, Call, Event, Finished, Logprob, Progress, Relayed, Request, Token
from luce_server.failures import Failure
from luce_server.service import Service
from pflash.replies.parser import Kind

Json = dict[str, Any]
Chunks = Iterable[Json]


@dataclass(frozen=True)
class Framing:
    """How a stream's chunks are written."""

    frame: Callable[[Json], str]
    content_type: str = "text/event-stream"
    keep_alive: str = ": keep-alive\n\n"
    ending: str = ""


EVENTS = Framing(lambda chunk: f"data: {json.dumps(chunk)}\n\n")
EVENTS_UNTIL_DONE = Framing(EVENTS.frame, ending="data: [DONE]\n\n")
NAMED_EVENTS = Framing(lambda chunk: f"event: {chunk['type']}\n{EVENTS.frame(chunk)}")
JSON_LINES = Framing(lambda chunk: json.dumps(chunk) + "\n", "application/x-ndjson", keep_alive="")


@dataclass
class Block:
    index: int
    kind: Kind  # reasoning, text or call
    name: str = ""  # of a call, whose text is its arguments
    id: str = ""
    parts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Protocol(ABC):
    """One instance serves one request."""

    path: ClassVar[str]
    id_prefix: ClassVar[str]
    framing: ClassVar[Framing]
    recalling_field: ClassVar[str | None] = None  # by which a body names a stored turn
    count_label: ClassVar[Json] = {}  # what stands beside a count of tokens
    request: Request

    def __init__(self, request_id: str, service: Service, headers: Mapping[str, str]) -> None:
        self.id, self.service, self.headers, self.created = request_id, service, headers, int(time.time())
        self.model_name = service.settings.model_name
        self.ready: Json | None = None  # a reply that needs no model
        self.tokens: list[Token] = []
        self.blocks: list[Block] = []
        self.relayed: Json | None = None  # the latest; when not streaming, the whole reply
        self.due: list[Logprob] = []  # those of the text that `on_more` is given
        self._logprobs, self._characters = deque[Logprob](), 0

    @classmethod
    def error_body(cls, failure: Failure) -> Json:
        return failure.in_openai_form()

    @abstractmethod
    def read(self, body: Any) -> None:
        """Sets `request`, or `ready`."""

    @abstractmethod
    def whole(self, finished: Finished) -> Json: ...

    def chunks(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Accepted):
            self.model_name = event.model or self.model_name
            yield from self.on_accepted(event)
        elif isinstance(event, Relayed):
            self.relayed = event.body | {"id": self.id, "created": self.created, "model": self.model_name}
            yield self.relayed
        elif self.relayed:
            return
        elif isinstance(event, Logprob):
            self._logprobs.append(event)
        elif isinstance(event, Token):
            self.tokens.append(event)
        elif isinstance(event, Finished):
            for block in self.blocks[-1:]:
                yield from self.on_close(block, event.is_truncated)
            yield from self.on_finished(event)
        elif not event.text:
            yield from self.on_first_token()
        else:
            kind = "call" if event.kind == "arguments" else event.kind
            if isinstance(event, Call) or not self.blocks or self.blocks[-1].kind != kind:
                for block in self.blocks[-1:]:
                    yield from self.on_close(block, False)
                name, call_id = (event.text, event.id) if isinstance(event, Call) else ("", "")
                self.blocks.append(Block(len(self.blocks), kind, name, call_id))
                yield from self.on_open(self.blocks[-1])
            if not isinstance(event, Call):
                self.blocks[-1].parts.append(event.text)
                self.due = list(self._logprobs_of(event.text)) if kind == "text" else []
                self.blocks[-1].logprobs += self.due
                yield from self.on_more(self.blocks[-1], event.text)

    def _logprobs_of(self, text: str) -> Iterator[Logprob]:
        """A token is reported with its text, so the tokens of a stop string never are."""
        self._characters += len(text)
        while self._logprobs and self._logprobs[0].offset < self._characters:
            yield self._logprobs.popleft()

    def joined(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def fails_in_stream(self, failure: Failure) -> bool:
        """Whether this client understands the failure only as an event, even when a status could still be sent."""
        return False

    def on_accepted(self, accepted: Accepted) -> Chunks:
        return ()

    def on_progress(self, progress: Progress) -> Chunks:
        return ()

    def on_first_token(self) -> Chunks:
        return ()

    def on_open(self, block: Block) -> Chunks:
        return ()

    @abstractmethod
    def on_more(self, block: Block, text: str) -> Chunks: ...

    def on_close(self, block: Block, is_truncated: bool) -> Chunks:
        return ()

    @abstractmethod
    def on_finished(self, finished: Finished) -> Chunks: ...

    def on_silence(self) -> Chunks:
        """A comment is sent in any case, but some clients' timers count only events."""
        return ()

    def on_failure(self, failure: Failure) -> Chunks:
        return [self.error_body(failure)]
