"""Remembers views by a hash of the messages that they cover, so an edit or a fork finds its nearest ancestor."""

import hashlib
import json
from dataclasses import replace

import pydantic
from cachetools import Cache, LRUCache

from pflash.compression.views.view import Paste, View
from pflash.config.settings import Settings, view_fingerprint
from pflash.prompt.chat import Chat
from pflash.runtime.disk import Shelf

_VIEWS, _BYTES = 16, 256 << 20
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
        keys.append(digest.hexdigest())
    return keys


class ViewStore:
    def __init__(self, shelf: Shelf | None = None) -> None:
        self._shelf = shelf
        self._views = LRUCache[str, View](_BYTES, _charged_bytes)
        for key in shelf.names()[-_VIEWS:] if shelf else ():
            self._load(key)

    def nearest(self, keys: list[str]) -> View | None:
        return next((view for key in reversed(keys) if (view := self._views.get(key) or self._load(key))), None)

    def add(self, chat: Chat, keys: list[str], view: View, parent: View | None) -> View:
        """Returns the view as it is stored: as one more turn of its lineage."""
        earlier_ends = [end for end in (parent.turn_ends if parent else ()) if end < len(chat.messages)]
        pasted = [region.message for region in view.regions if chat.messages[region.message].role == "user"]
        paste = parent.paste if parent else None
        if pasted and (paste is None or paste.message < pasted[-1]):
            paste = Paste(pasted[-1], keys[pasted[-1]], chat.messages[pasted[-1]].text)
        lineage = parent.lineage if parent else keys[-1][:16]
        stored = replace(view, turn_ends=(*earlier_ends, len(chat.messages)), lineage=lineage, paste=paste)
        self._views[keys[-1]] = stored
        if shelf := self._shelf:
            shelf.disk.in_background(lambda: shelf.write(_AS_JSON.dump_json(stored), keys[-1]))
        return stored

    def forget(self, keys: list[str] | None = None) -> None:
        """Without keys, empties the memory and leaves the files."""
        if keys is None:
            self._views.clear()
        for key in keys or ():
            self._views.pop(key, None)
            if self._shelf:
                self._shelf.remove(key)

    def pastes(self) -> set[Paste]:
        return {view.paste for view in map(self._peek, self._views) if view.paste}

    def _peek(self, key: str) -> View:
        """Looking must not count as using."""
        return Cache.__getitem__(self._views, key)

    def _load(self, key: str) -> View | None:
        if not self._shelf or not self._shelf.has(key) or (data := self._shelf.read(key)) is None:
            return None
        try:
            view = self._views[key] = _AS_JSON.validate_json(bytes(data))
        except pydantic.ValidationError:
            self._shelf.ignore(key, "it does not hold a view")
            return None
        return view


def _charged_bytes(view: View) -> int:
    """At least a slot's share, so that one limit bounds count and size; at most all, so that the newest stays."""
    size = 100 * sum(len(region.cuts) for region in view.regions) + (4 * len(view.paste.text) if view.paste else 0)
    return min(_BYTES, max(_BYTES // _VIEWS, size))
