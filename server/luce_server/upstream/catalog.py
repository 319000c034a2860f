"""Which models the upstream has, and which of them answers a request."""

import math
import time
from dataclasses import dataclass, field

from luce_server.exchange import UNCOMPRESSED_SUFFIX
from luce_server.failures import Failure
from luce_server.upstream import ollama
from luce_server.upstream.connection import WRONG_FORM, Connection, Json
from pflash.config.settings import Settings

_FRESH_SECONDS = 30
_ENGINES = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama-server", "library": "ollama"}  # by owned_by
_SHOWN_NAMES = 20


@dataclass
class Model:
    name: str | None
    engine: str = ""  # one of _ENGINES' values, if we can tell
    context: int | None = None
    native: ollama.Abilities | None = None  # if it is reached through Ollama's own API
    refused: set[str] = field(default_factory=set)  # the optional fields, and the efforts, that it does not take


class Catalog:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection, self._settings = connection, settings
        self._models: dict[str, Model] = {}
        self._aliases: dict[str, str] = {}
        self._described: set[str] = set()  # since the last listing
        self._refused_unlisted: set[str] = set()
        self._is_native = False
        self._listed_at: float | None = None

    @property
    def names(self) -> list[str]:
        """Those that a client has to choose from."""
        return list(self._models) if len(self._models) > 1 and not self._settings.upstream_model else []

    @property
    def usual(self) -> Model:
        """The one that stands for the upstream when no request names any."""
        return self.find(next(iter(self.names), None))

    def find(self, asked: str | None) -> Model:
        """A name that is not listed never picks one of several models."""
        name = self._settings.upstream_model or asked
        if model := self._models.get(self._aliases.get(name or "", name or "")):
            return model
        first = next(iter(self._models.values()), None)
        is_alone = len(self._models) == 1
        if first is None or self._settings.upstream_model:
            context = first.context if first and is_alone else None
            return Model(name, first.engine if first else "", context, refused=self._refused_unlisted)
        # An engine that serves one model goes by many names. Ollama's names are those of different models.
        if is_alone and (first.engine != "ollama" or asked in (None, self._settings.model_name)):
            return first
        problem = f"the upstream has no model {asked[:200]!r}" if asked else "the request names no model"
        advice = "ask for one of those, or start luce_server with --prefill-upstream-model NAME to answer any name"
        raise Failure(
            404, f"{problem}. It has {', '.join(list(self._models)[:_SHOWN_NAMES])}; {advice}", "model_not_found"
        )

    async def choose(self, asked: str | None) -> Model:
        """As `find`, from what the upstream says now."""
        if self._listed_at is None or time.monotonic() - self._listed_at > _FRESH_SECONDS:
            await self.refresh()
        try:
            model = self.find(asked)
        except Failure:
            await self.refresh()
            model = self.find(asked)
        if self._is_native and model.name and not (model.native and model.name in self._described):
            model.native = await ollama.describe(self._connection, model.name, self._settings.max_context)
            model.engine, model.context = "ollama", model.native.context
            self._models.setdefault(model.name, model)
            self._described.add(model.name)
        return model

    async def refresh(self) -> None:
        """Raises a Failure only if the upstream has never answered. One that is busy may be slow with its list."""
        try:
            entries, aliases = await self._listing()
        except Failure:
            if self._listed_at is None:
                raise
        else:
            may_be_ollama = all(":" in name and _engine_of(entry) in ("", "ollama") for name, entry in entries.items())
            self._is_native = may_be_ollama and await ollama.is_at(self._connection)
            self._models = {name: self._updated(name, entry, entries) for name, entry in entries.items()}
            self._aliases = {alias: name for alias, name in aliases.items() if alias not in entries}
        self._described, self._listed_at = set(), time.monotonic()

    def doubt(self) -> None:
        """After a failure, the upstream may come back as something else."""
        self._listed_at = self._listed_at and -math.inf

    async def _listing(self) -> tuple[dict[str, Json], dict[str, str]]:
        """Entries and aliases. An upstream that has no list is sent whatever name the client gives."""
        try:
            listing = await self._connection.get(f"{self._connection.base}/models")
            entries = {str(entry["id"]): entry for entry in listing["data"] or ()}
            for name in list(entries):  # another pflash lists each model twice
                entries.pop(name + UNCOMPRESSED_SUFFIX, None)
            return entries, {alias: name for name, entry in entries.items() for alias in _aliases_of(name, entry)}
        except Failure as failure:
            if failure.status in (429, 502, 503, 504) or (failure.status >= 500 and self._models):
                raise
        except WRONG_FORM:
            pass
        return {}, {}

    def _updated(self, name: str, entry: Json, entries: dict[str, Json]) -> Model:
        """An adapter has its parent's context."""
        model = self._models.get(name) or Model(name)
        model.engine = "ollama" if self._is_native else _engine_of(entry)
        if not self._is_native:
            model.native, model.context = (
                None,
                _context_of(entry) or _context_of(entries.get(str(entry.get("parent")), {})),
            )
        return model


def _engine_of(entry: Json) -> str:
    return _ENGINES.get(str(entry.get("owned_by")), "")


def _aliases_of(name: str, entry: Json) -> list[str]:
    return [name.removesuffix(":latest"), *map(str, entry.get("aliases") or ())]


def _context_of(entry: Json) -> int | None:
    """As vLLM and SGLang, pflash, and llama-server state it."""
    meta = entry.get("meta")
    stated = (entry.get("max_model_len"), entry.get("context_length"), isinstance(meta, dict) and meta.get("n_ctx"))
    return next((value for value in stated if type(value) is int and value > 0), None)
