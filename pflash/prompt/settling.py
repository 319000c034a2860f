"""Rewrites messages into a form that a template takes. More messages never change what earlier ones became."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from pflash.prompt.chat import as_json
from pflash.prompt.dialect import Dialect

Fields = dict[str, Any]  # a message; its content is text

_TOOLS_NOTE = (
    "You can call these functions:\n{}\n\nTo call one, write\n<tool_call>\n"
    '{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>'
)


def settle(messages: list[Fields], tools: list[Any] | None, dialect: Dialect) -> list[Fields]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest, instructions = messages[len(leading) :], [message["content"] for message in leading]
    if not dialect.shows_tools:
        rest = [_call_as_text(message) for message in rest]
        instructions += [_TOOLS_NOTE.format("\n".join(map(as_json, tools)))] if tools else []
    elif not dialect.parallel_calls:
        rest = list(_one_call_a_turn(rest))
    if not dialect.late_system:
        rest = _without_system_role(rest)
    if not instructions:
        return rest
    return [(leading[0] if leading else {"role": "system"}) | {"content": "\n\n".join(instructions)}, *rest]


def _without_system_role(messages: list[Fields]) -> list[Fields]:
    """It joins a neighbour if it can: after a new user turn, templates drop the reasoning of a tool loop."""
    settled: list[Fields] = []
    is_open = False  # the last one is system text alone
    for message in messages:
        is_system = message["role"] == "system"
        text = f"<system>\n{message['content']}\n</system>" if is_system else message["content"]
        if (is_system and settled and settled[-1]["role"] != "assistant") or (is_open and message["role"] == "user"):
            settled[-1] = settled[-1] | {"content": f"{settled[-1]['content']}\n\n{text}"}
            is_open &= is_system
        else:
            settled.append({"role": "user", "content": text} if is_system else message)
            is_open = is_system
    return settled


def _one_call_a_turn(messages: list[Fields]) -> Iterator[Fields]:
    waiting: list[Fields] = []  # further calls of the last turn, each to stand before its own result
    for is_result, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        for message in group:
            if is_result and waiting:
                named = (turn for turn in waiting if turn["tool_calls"][0].get("id") == message.get("tool_call_id"))
                waiting.remove(turn := next(named, waiting[0]))
                yield turn
            elif not is_result:
                yield from waiting
                calls = message.get("tool_calls", ())
                waiting = [message | {"tool_calls": [call]} for call in calls] if len(calls) > 1 else []
                if waiting:
                    continue
            yield message
    yield from waiting


def _call_as_text(message: Fields) -> Fields:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if not (calls := message.get("tool_calls")):
        return message
    shown = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
    lines = [message["content"], *(f"<tool_call>\n{as_json(call)}\n</tool_call>" for call in shown)]
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}
