"""Ends text before a stop string, and holds back what could be the beginning of one."""

from collections.abc import Iterable


class Stops:
    def __init__(self, stops: Iterable[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held, self._longest = "", max(map(len, self._stops), default=0)

    def add(self, text: str, final: bool = False) -> str:
        """Of two stops, the one that is complete first counts, as it would if the text came letter by letter."""
        text, self._held = self._held + text, ""
        if matches := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, safe, self.found = min(matches)
            return text[:safe]
        places = range(max(0, len(text) - self._longest), len(text))
        could_stop = (at for at in places if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if final else next(could_stop, len(text))
        self._held = text[safe:]
        return text[:safe]
