"""`{"name": …, "parameters": …}` at the start of the reply. Only a tool's name tells it from an answer in JSON."""

from pflash.replies.formats.json_calls import JsonCalls
from pflash.replies.scanner import Step


class BareJsonCalls(JsonCalls):
    openers = closers = ()

    def close(self) -> Step[None]:
        yield from self._scanner.accept(";")

    def _is_name(self, name: object) -> bool:
        return isinstance(name, str) and name in self._tools
