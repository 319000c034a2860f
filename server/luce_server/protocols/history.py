"""One form for a conversation, whichever client and protocol brought it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from luce_server.protocols.attachments import split_attachments, with_tool_images_in_results
from luce_server.protocols.bodies import refuse_too_many_values
from pflash.errors import ContextOverflowError, RequestError
from pflash.prompt.chat import Chat, Message, parse_chat, text_part

MAX_MESSAGES, MAX_PARTS, MAX_TOOLS = 32_768, 32_768, 4096

# Claude Code's bookkeeping. It changes with every request, and is about another service's limits.
# Every form begins with a literal, which lets the search skip plain text quickly.
_COUNTERS = (
    r"<total_tokens>(?:[\d,]+|Infinite) tokens left</total_tokens>"
    r"|Token usage: \d+/\d+; -?\d+ remaining"
    r"|USD budget: \$[\d.]+/\$[\d.]+; \$-?[\d.]+ remaining"
    r"|Output tokens — turn: [\w.,/ ]+ · session: [\w.,]+"
)
_BILLING = r"x(?<!.x)-anthropic-billing-header:(?:(?: ?\w+=[^;\s]*;)+|.*)"  # at the start of a line
_VOLATILE = re.compile(rf"<system-reminder>\n?(?:{_COUNTERS})\n?</system-reminder>|{_COUNTERS}|{_BILLING}")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
_HOLDING_KEYS = ("content", "source", "output", "summary", "images", "system")
_NO_RESULT = "[This call has no result.]"


def read_history(given: list[Any], tools: list[Any] | None, template_options: dict[str, Any]) -> Chat:
    """Takes messages in the form of Chat Completions."""
    refuse_too_many(given)
    if len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"there are {len(tools or ())} tools, and the limit is {MAX_TOOLS}")
    split = [split_attachments(_with_reasoning(message)) for message in given]
    chat = parse_chat([message for message, _ in split], tools, template_options)
    calls = (call["function"] for message in chat.messages for call in message.original.get("tool_calls") or ())
    refuse_too_many_values([call["arguments"] for call in calls if isinstance(call.get("arguments"), str)])
    messages = [
        it.with_parts([own.get(at, part) for at, part in enumerate(it.original["content"])]) if own else it
        for it, (_, own) in zip(chat.messages, split, strict=True)
    ]
    messages = with_tool_images_in_results(list(_without_bookkeeping(messages)) or messages)
    return replace(chat, messages=tuple(_in_call_order(messages)))


def refuse_too_many(messages: object) -> None:
    """As an overflow, on which agents compact."""
    listed = messages if isinstance(messages, list) else []
    calls = (message.get("tool_calls") for message in listed if isinstance(message, dict))
    if (count := len(listed) + sum(len(own) for own in calls if isinstance(own, list))) > MAX_MESSAGES:
        raise ContextOverflowError(f"there are {count} messages and calls, and the limit is {MAX_MESSAGES}")


def refuse_too_many_parts(holders: list[Any]) -> None:
    """The content blocks of messages or items, at any depth."""
    count = 0
    while holders:
        inner = [it.get(key) for it in holders if isinstance(it, dict) for key in _HOLDING_KEYS if key in it]
        parts = [part for value in inner if isinstance(value, list) for part in value]
        if (count := count + len(parts)) > MAX_PARTS:
            raise ContextOverflowError(f"the messages have more than the limit of {MAX_PARTS} content blocks")
        holders = parts + [value for value in inner if isinstance(value, dict)]


def _with_reasoning(message: Any) -> Any:
    """Clients send it back under several names, or among the content's parts. It is kept under the first."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return message
    fields = {key: value for key, value in message.items() if key not in _REASONING_KEYS}
    thoughts: list[Any] = []
    if isinstance(parts := message.get("content"), list):
        fields["content"] = []
        for part in parts:
            is_thought = isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")
            (thoughts if is_thought else fields["content"]).append(part)
    reasoning = next(filter(None, map(_thought, [*map(message.get, _REASONING_KEYS), thoughts])), None)
    return fields | {"reasoning_content": reasoning} if reasoning else fields


def _thought(value: object) -> str:
    if isinstance(value, dict):
        return _thought(value.get("text") or value.get("thinking") or value.get("summary"))
    return "".join(map(_thought, value)) if isinstance(value, list) else value if isinstance(value, str) else ""


def _without_bookkeeping(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role not in ("system", "developer") or len(pieces := _VOLATILE.split(message.text)) == 1:
            yield message
            continue
        # What is left must not depend on how many lines there were, so each goes with the gap before it.
        kept = [piece.removesuffix("\n").removesuffix("\n") for piece in pieces[:-1]] + pieces[-1:]
        if text := "".join(piece for piece in kept if piece.strip()):
            yield message.with_text(text if pieces[0].strip() else text.lstrip())


def _in_call_order(messages: list[Message]) -> Iterator[Message]:
    """Templates show no ids, so only its place says which call a result answers."""
    results: dict[int, dict[int, Message]] = {}  # by the calling message, then by the call's place in it
    waiting: dict[str, list[tuple[int, int]]] = {}  # by id: the calls that have no result yet, the first last
    others = {}
    for index, message in enumerate(messages):
        call_id = message.original.get("tool_call_id")
        if message.role == "tool" and isinstance(call_id, str) and waiting.get(call_id):
            caller, place = waiting[call_id].pop()
            results.setdefault(caller, {})[place] = message
            continue
        others[index] = message
        if message.role == "assistant":
            if index and messages[index - 1].role != "assistant":
                waiting = {}  # a result that comes after the next reply stays where the model first saw it
            own: dict[str, list[tuple[int, int]]] = {}
            for place, call in reversed(list(enumerate(message.original.get("tool_calls") or ()))):
                own.setdefault(str(call.get("id")), []).append((index, place))
            waiting |= own
        elif message.role == "tool":
            waiting = {}  # its id is of no use, so the places of those after it may be all that there is
    for index, message in others.items():
        yield message
        for place in range(max(results.get(index, {}), default=-1) + 1):
            yield results[index].get(place) or _missing_result(message.original["tool_calls"][place])


def _missing_result(call: dict[str, Any]) -> Message:
    fields = {"role": "tool", "tool_call_id": call.get("id"), "content": [text_part(_NO_RESULT)]}
    return Message("tool", _NO_RESULT, fields)
