"""Remembers views by a hash of the messages that they cover, so an edit or a fork finds its nearest ancestor."""

import hashlib
import json
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import pydantic

from pflash.compression.views.view import Paste, View
from pflash.config.settings import Settings, view_fingerprint
from pflash.prompt.chat import Chat
from pflash.runtime.disk import Shelf

_PRELOADED = 64  # a moved paste is recognised only by the views in memory
_AS_JSON = pydantic.TypeAdapter(View)


def history_keys(chat: Chat, settings: Settings) -> list[str]:
    """Entry n stands for the settings, the tools and the first n messages."""
    digest = hashlib.sha256(json.dumps([view_fingerprint(settings), chat.tools, dict(chat.template_options)]).encode())
    keys = [digest.hexdigest()]
    for message in chat.messages:
        fields = message.for_template()
        calls = [[call.get("id"), call["function"]] for call in fields.get("tool_calls", ())]
        digest.update(json.dumps([message.role, fields.get("tool_call_id"), calls, len(message.data)]).encode())
        digest.update(message.data)
        for mark in chat.marks_in(message):
            digest.update(chat.images[mark].tokens.tobytes())
        keys.append(digest.hexdigest())
    return keys


class ViewStore:
    """Any thread may use it. A turn that a later one continues serves only edits and forks, so it leaves first."""

    def __init__(self, shelf: Shelf | None = None, budget_bytes: int = 256 << 20) -> None:
        self._shelf, self._budget_bytes, self._lock = shelf, budget_bytes, threading.Lock()
        self._views = OrderedDict[str, tuple[View, int]]()  # with their sizes; the least recently used first
        self._superseded = OrderedDict[str, None]()
        self._pastes: dict[str, Counter[Paste]] = {}  # by their history key, with how many views have each
        self._beginnings: dict[str, str] = {}  # from the key of a view's first steps to its own
        self._begun: dict[str, list[str]] = {}  # the reverse
        self.size_bytes = 0
        for key in shelf.names()[-_PRELOADED:] if shelf else ():
            self._load(key)

    def nearest(self, keys: list[str], chat: Chat | None = None) -> View | None:
        """With the chat, it also finds a later view whose old steps the client has since pruned."""
        steps = set(_steps(chat)) if chat else set()
        for length in reversed(range(len(keys))):
            if view := self._use(keys[length]) or self._load(keys[length]):
                return view
            if length in steps and (later := self._use(self._beginnings.get(keys[length], ""))):
                return later.up_to(length)
        return None

    def add(self, chat: Chat, keys: list[str], view: View, parent: View | None) -> View:
        """Returns the view as it is stored: as one more turn of its lineage."""
        earlier_ends = [end for end in (parent.turn_ends if parent else ()) if end < len(chat.messages)]
        pasted = [region.message for region in view.regions if chat.messages[region.message].role == "user"]
        pasted = [message for message in pasted if message in view.shortened]
        paste = parent.paste if parent else None
        if pasted and (paste is None or paste.message < pasted[-1]):
            paste = Paste(pasted[-1], keys[pasted[-1]], chat.messages[pasted[-1]].text)
        lineage = parent.lineage if parent else keys[-1][:16]
        stored = replace(view, turn_ends=(*earlier_ends, len(chat.messages)), lineage=lineage, paste=paste)
        stored = replace(stored, version=3)
        first_changed = min((*view.shortened, *view.without_reasoning, *view.cut_arguments), default=len(keys))
        beginnings = [keys[step] for step in _steps(chat) if step > first_changed and not view.removed]
        self._keep(keys[-1], stored, keys[earlier_ends[-1]] if earlier_ends else None, beginnings)
        if shelf := self._shelf:
            shelf.disk.in_background(lambda: shelf.write(_AS_JSON.dump_json(stored), keys[-1]))
        return stored

    def forget(self, keys: list[str] | None = None) -> None:
        """Without keys, empties the memory and leaves the files."""
        with self._lock:
            for key in list(self._views) if keys is None else keys:
                self._drop(key)
        for key in keys or ():
            if self._shelf:
                self._shelf.remove(key)

    def pastes(self, keys: list[str]) -> list[Paste]:
        """Those that stood after some beginning of this history, the earliest first."""
        with self._lock:
            return [paste for key in keys for paste in self._pastes.get(key, ())]

    def _use(self, key: str) -> View | None:
        with self._lock:
            for order in (self._views, self._superseded):
                if key in order:
                    order.move_to_end(key)
            return self._views[key][0] if key in self._views else None

    def _keep(self, key: str, view: View, supersedes: str | None = None, beginnings: Sequence[str] = ()) -> None:
        size = _size_in_memory(view) + 200 * len(beginnings)
        with self._lock:
            self._drop(key)
            if supersedes and supersedes in self._views:
                self._superseded[supersedes] = None
            while self._views and self.size_bytes + size > self._budget_bytes:
                self._drop(next(iter(self._superseded or self._views)))
            self._views[key] = view, size
            self.size_bytes += size
            self._begun[key] = list(beginnings)
            self._beginnings |= dict.fromkeys(beginnings, key)
            if view.paste:
                self._pastes.setdefault(view.paste.history_key, Counter())[view.paste] += 1

    def _drop(self, key: str) -> None:
        self._superseded.pop(key, None)
        view, size = self._views.pop(key, (View(), 0))
        self.size_bytes -= size
        for beginning in self._begun.pop(key, ()):
            if self._beginnings.get(beginning) == key:
                del self._beginnings[beginning]
        if paste := view.paste:
            holders = self._pastes[paste.history_key]
            holders[paste] -= 1
            if not holders[paste]:
                del holders[paste]
            if not holders:
                del self._pastes[paste.history_key]

    def _load(self, key: str) -> View | None:
        if not self._shelf or not self._shelf.has(key) or (data := self._shelf.read(key)) is None:
            return None
        try:
            view = _AS_JSON.validate_json(bytes(data))
        except pydantic.ValidationError:
            self._shelf.ignore(key, "it does not hold a view")
            return None
        self._keep(key, view)
        return view


def _steps(chat: Chat) -> list[int]:
    """The calls and their results."""
    return [at for at, it in enumerate(chat.messages) if it.role == "tool" or it.original.get("tool_calls")]


def _size_in_memory(view: View) -> int:
    """As if it shared nothing with the turns before it."""
    pieces = sum(map(len, (*view.shortened.values(), *view.blocks)))
    regions = sum(600 + 60 * len(region.cuts) for region in view.regions)
    paste = sys.getsizeof(view.paste.text) if view.paste else 0
    numbers = sum(map(len, (view.turn_ends, view.without_reasoning, view.cut_arguments, view.removed)))
    numbers += len(view.whole_because)
    return 2500 + 100 * numbers + 250 * pieces + regions + paste
