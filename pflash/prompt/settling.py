"""Rewrites messages into a form that a template takes. More messages never change what earlier ones became."""

from collections import deque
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
_NO_QUESTION = {"role": "user", "content": "Continue."}


def settle(messages: list[Fields], tools: list[Any] | None, dialect: Dialect) -> list[Fields]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    instructions = [message["content"] for message in leading]
    if dialect.needs_user and _lacks_question(rest, dialect):
        rest.insert(0, _NO_QUESTION)
    if not dialect.shows_tools:
        rest = [_call_as_text(message) for message in rest]
        instructions += [_TOOLS_NOTE.format("\n".join(map(as_json, tools)))] if tools else []
    elif not dialect.parallel_calls:
        rest = list(_one_call_a_turn(rest))
    if not dialect.shows_lone_results:
        rest = list(_lone_results_as_text(rest))
    system = [(leading[0] if leading else {"role": "system"}) | {"content": "\n\n".join(instructions)}]
    if not instructions:
        system = []
    elif not dialect.takes_system:
        system, rest = [], system + rest
    if not (dialect.late_system and dialect.takes_system):
        rest = _without_system_role(rest)
    return system + (list(_alternating(rest)) if dialect.alternates else rest)


def _lacks_question(messages: list[Fields], dialect: Dialect) -> bool:
    """A client's compaction may leave a tool loop without the message that began it. A later one changes nothing."""
    if not messages or (messages[0]["role"] != "user" and (dialect.alternates or "tool_calls" in messages[0])):
        return True
    asked = (message["content"].strip() for message in messages if message["role"] == "user")
    is_result = (text.startswith("<tool_response>") and text.endswith("</tool_response>") for text in asked)
    return messages[0]["role"] == "tool" or all(is_result)


def _without_system_role(messages: list[Fields]) -> list[Fields]:
    """It joins a neighbour if it can: after a new user turn, templates drop the reasoning of a tool loop."""
    groups: list[list[Fields]] = []
    is_open = False  # the last one is system text alone
    for message in messages:
        if is_system := message["role"] == "system":
            message = {"role": "user", "content": f"<system>\n{message['content']}\n</system>"}
        if (is_system and groups and groups[-1][0]["role"] != "assistant") or (is_open and message["role"] == "user"):
            groups[-1].append(message)
            is_open &= is_system
        else:
            groups.append([message])
            is_open = is_system
    return list(map(_joined, groups))


def _alternating(messages: list[Fields]) -> Iterator[Fields]:
    for role, group in groupby(messages, lambda message: "tool_calls" not in message and message["role"]):
        run = list(group)
        yield from [_joined(run)] if role in ("user", "assistant") else run


def _joined(messages: list[Fields]) -> Fields:
    if len(messages) == 1:
        return messages[0]
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages)}


def _one_call_a_turn(messages: list[Fields]) -> Iterator[Fields]:
    """Each call stands before its own result, which is the one in its place. The text goes with the first."""
    waiting = deque[Fields]()
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            calls = message.get("tool_calls", ())
            waiting = deque({"role": message["role"], "content": "", "tool_calls": [call]} for call in calls)
            if calls:
                waiting[0] = message | {"tool_calls": calls[:1]}
                continue
        elif waiting:
            yield waiting.popleft()
        yield message
    yield from waiting


def _lone_results_as_text(messages: list[Fields]) -> Iterator[Fields]:
    follows_calls = False
    for message in messages:
        follows_calls = follows_calls if message["role"] == "tool" else "tool_calls" in message
        yield _call_as_text(message) if message["role"] == "tool" and not follows_calls else message


def _call_as_text(message: Fields) -> Fields:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if not (calls := message.get("tool_calls")):
        return message
    shown = ({key: call["function"][key] for key in ("name", "arguments")} for call in calls)
    lines = [message["content"], *(f"<tool_call>\n{as_json(call)}\n</tool_call>" for call in shown)]
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}
