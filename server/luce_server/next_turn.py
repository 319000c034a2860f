"""What a conversation's next prompt will begin with, as far as its reply tells."""

import uuid
from dataclasses import replace
from typing import Any

from luce_server.exchange import Call, Event, Request
from luce_server.protocols.fields import function_call
from pflash.engine.read_ahead import Reading
from pflash.models.tokenizer import Bounds
from pflash.prompt.chat import Chat, Message
from pflash.prompt.prompt import Prompt, Span
from pflash.prompt.quoting import quoted
from pflash.prompt.renderer import Renderer
from pflash.replies.parser import Piece

_OPENING_BYTES = 256  # the most that a template puts between a turn's first token and its text


class Transcript:
    """A reply, as its client will send it back."""

    def __init__(self, request: Request) -> None:
        begun = request.continued.original.get("reasoning_content", "") if request.continued else ""
        self._texts = {"text": [request.reply_start], "reasoning": [begun]}
        self._calls: list[tuple[Call, list[str]]] = []

    def add(self, event: Event) -> None:
        if isinstance(event, Call):
            self._calls.append((event, []))
        elif isinstance(event, Piece):
            (self._calls[-1][1] if event.kind == "arguments" else self._texts[event.kind]).append(event.text)

    def message_after(self, chat: Chat, has_views: bool) -> Message:
        """A client that has sent earlier replies back without their reasoning is taken to do so again."""
        text, reasoning = "".join(self._texts["text"]), "".join(self._texts["reasoning"])
        fields: dict[str, Any] = {"role": "assistant", "content": text}
        earlier = ["reasoning_content" in it.original for it in chat.messages if it.role == "assistant"]
        if reasoning and (any(earlier) or not earlier):
            fields["reasoning_content"] = reasoning
        if self._calls:
            fields["tool_calls"] = [function_call(call.id, call.text, "".join(parts)) for call, parts in self._calls]
        return quoted(Chat((Message("assistant", text, fields),)), has_views).messages[0]


def next_beginning(renderer: Renderer, chat: Chat, reply: Message, bounds: Bounds) -> Reading | None:
    """Templates show a turn according to what follows it, so a stand-in follows: a result for each call, or else the
    user's message. None if the template does not show that."""
    text = uuid.uuid4().hex
    calls = reply.original.get("tool_calls", ())
    following = [{"role": "tool", "tool_call_id": call["id"]} for call in calls] or [{"role": "user"}]
    stand_ins = (Message(fields["role"], text, fields | {"content": text}) for fields in following)
    rendering = renderer.render(replace(chat, messages=(*chat.messages, reply, *stand_ins)))
    if (unknown := rendering.text.find(text.encode())) < 0:
        return None

    # A hybrid model goes on only from a snapshot's very end. So there is one where the stand-in's turn opens, and
    # one where the reply's does, in case the client changes the reply.
    spans = tuple(span for span in rendering.spans if span.message < len(chat.messages))
    asked = max((span.content.end for span in spans), default=0)
    later = [start for start in rendering.starts if asked <= start <= unknown]
    opens_turn = len(later) > 1 and unknown - later[-1] <= _OPENING_BYTES
    opening = later[-1 - opens_turn] if later else asked
    starts = (*(start for start in rendering.starts if start < opening), opening)
    prompt = Prompt.encode(replace(rendering, spans=spans, starts=starts), renderer.tokenizer, bounds)
    place = later[-1] if opens_turn else unknown
    end = prompt.token_span(Span(place, place)).begin - (not opens_turn)  # that token may merge with the real text
    return Reading(
        prompt.tokens[: max(0, end)], [stop for stop in prompt.boundaries() if 0 < stop < end], prompt.images
    )
