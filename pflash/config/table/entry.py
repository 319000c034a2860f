"""One row of the table."""

from dataclasses import dataclass, field
from typing import Any

from pflash.config.values import (
    Kind,
)


@dataclass(frozen=True)
class Entry:
    names: tuple[str, ...]  # flags and variables; a flag wins
    kind: Kind[Any]
    builtin: str | None  # spelled as a user would; None means that `help` says what happens
    release: str | None
    help: str
    llama_server: tuple[str, ...] = ()  # its flags for the same thing, which luce_server takes too

    @property
    def flags(self) -> list[str]:
        return [name for name in self.names if name.startswith("--")]

    @property
    def variables(self) -> list[str]:
        return [name for name in self.names if not name.startswith("--")]


def entry(
    names: str, kind: Kind[Any], builtin: str | None, help: str, release: str | None = None, llama: str = ""
) -> Any:
    default = None if builtin is None else kind.parse(builtin)
    row = Entry(tuple(names.split()), kind, builtin, release, help, tuple(llama.split()))
    return field(default=default, metadata={"entry": row})
