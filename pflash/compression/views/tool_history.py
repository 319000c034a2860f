"""What a chat's tool calls tell about files. Tools have no standard names, so this goes by their usual words.

In doubt a call counts as a write: that only stops a recall, while a missed write would show stale code.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pflash.prompt.chat import Chat

_WRITING = re.compile(r"write|edit|patch|replace|create|insert|append|update|delete|remove|move|rename|save|diff", re.I)
_READING = re.compile(r"read|view|open|cat(?![a-z])|get_?file|show_?file", re.I)
_SHELL = re.compile(r"bash|shell|terminal|exec|command|run", re.I)
_SHELL_READ = re.compile(r"(?:^|[;&|\n]\s*)(?:cat|nl|head|tail|sed -n)\s")
_PATH_KEY = re.compile(r"path|file|uri", re.I)
_FILE_NAME = re.compile(r"(?<![\w-])[\w-][\w.-]{0,80}\.[A-Za-z]\w{0,7}\b|\b(?:Makefile|Dockerfile)\b")
_ONLY_LOOKS = re.compile(r"\s*(?:cd|ls|cat|nl|head|tail|sed -n|grep|rg|wc|pytest|git (?:diff|log|show|status))\b")
_UNCHANGED = re.compile(r"unchanged|not (?:been )?(?:changed|modified)|no changes|hasn't changed", re.I)
_NOTICE_CHARACTERS = 600


@dataclass(frozen=True)
class Call:
    id: object
    name: str
    arguments: Any

    @cached_property
    def compact_arguments(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False, separators=(",", ":"))

    @cached_property
    def files(self) -> set[str]:
        """Base names: one file goes by absolute and relative paths, and shells change folder."""
        paths = [text for key, text in _strings(self.arguments) if _PATH_KEY.search(key) and "\n" not in text]
        names = {re.split(r"[/\\]", path)[-1] for path in paths} - {""}
        return names or set(_FILE_NAME.findall(self._text))

    @cached_property
    def writes(self) -> bool:
        if _SHELL.search(self.name):
            commands = re.split(r"[;&|\n]+", self._command)
            return ">" in self._command or not all(
                _ONLY_LOOKS.match(command) for command in commands if command.strip()
            )
        return bool(_WRITING.search(self.name)) and self._command != "view"

    @cached_property
    def reads(self) -> bool:
        if _SHELL.search(self.name):
            return bool(_SHELL_READ.search(self._command)) and not self.writes
        return (bool(_READING.search(self.name)) or self._command == "view") and not self.writes and bool(self.files)

    @property
    def _text(self) -> str:
        return " ".join(text for _, text in _strings(self.arguments))

    @property
    def _command(self) -> str:
        words = [text for key, text in _strings(self.arguments) if key in ("command", "cmd")]
        return re.sub(r"^\w*sh -l?c ", "", " ".join(words)) or self._text


class ToolHistory:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat

    @property
    def is_session(self) -> bool:
        return bool(self._chat.tools or self._calls) or any(message.role == "tool" for message in self._chat.messages)

    @property
    def can_write(self) -> bool:
        declared = (tool.get("function", tool) for tool in self._chat.tools or ())
        names = [str(tool.get("name")) for tool in declared if isinstance(tool, dict)]
        return any(_WRITING.search(name) or _SHELL.search(name) for name in names)

    @cached_property
    def answered(self) -> dict[int, Call]:
        """By result. Its id must match one call of the assistant message before it, and no other result."""
        runs: dict[int, list[int]] = {}
        caller = -1
        for index, message in enumerate(self._chat.messages):
            if message.role == "tool":
                runs.setdefault(caller, []).append(index)
            else:
                caller = index
        answered = {}
        for caller, results in runs.items():
            ids = [self._chat.messages[index].original.get("tool_call_id") for index in results]
            for index, call_id in zip(results, ids, strict=True):
                calls = [call for call in self._calls.get(caller, ()) if call.id == call_id]
                if call_id is not None and len(calls) == ids.count(call_id) == 1:
                    answered[index] = calls[0]
        return answered

    def is_stale(self, message: int) -> bool:
        """Whether a file that the message shows was written later, or read again with another result."""
        own, text = self.answered.get(message), self._chat.messages[message].text
        asked = max((index for index in self._calls if index < message), default=-1) if own else message
        later = [call for index, calls in self._calls.items() if index >= asked for call in calls if call is not own]
        written = {name for call in later if call.writes for name in call.files}
        if own is None or not own.reads:
            return bool(own and own.files & written) or any(name in text for name in written)
        repeats = (index for index, call in self.answered.items() if index > message and _same_request(call, own))
        differs = (self._chat.messages[i].text != text and not self._says_unchanged(i) for i in repeats)
        return bool(own.files & written) or any(differs)

    def confirmed_reads(self, message: int) -> list[int]:
        """If a result only says that its file is unchanged: the earlier reads that it refers to."""
        own = self.answered.get(message)
        if own is None or not own.reads or not self._says_unchanged(message):
            return []
        reads = [index for index, call in self.answered.items() if index < message and not self._says_unchanged(index)]
        same_request = [index for index in reads if _same_request(self.answered[index], own)]
        same_file = [index for index in reads if self.answered[index].reads and self.answered[index].files == own.files]
        return (same_request or same_file)[-1:]

    def _says_unchanged(self, message: int) -> bool:
        text = self._chat.messages[message].text
        return len(text) < _NOTICE_CHARACTERS and bool(_UNCHANGED.search(text))

    @cached_property
    def _calls(self) -> dict[int, list[Call]]:
        listed = {index: message.for_template().get("tool_calls") for index, message in enumerate(self._chat.messages)}
        return {
            index: [Call(call.get("id"), call["function"]["name"], call["function"].get("arguments")) for call in calls]
            for index, calls in listed.items()
            if calls
        }


def _same_request(first: Call, second: Call) -> bool:
    return (first.name, first.arguments) == (second.name, second.arguments)


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for inner_key, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _strings(item, inner_key)
