"""The one request path. All model work runs on a single thread, a request at a time, in order of arrival."""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

from luce_server.exchange import Event, Request
from luce_server.local_target import LocalTarget
from luce_server.monitor import Activity, Monitor
from luce_server.upstream import Upstream
from pflash.assets.own_heads import default_drafter
from pflash.cancellation import Cancellation, CancelledError
from pflash.config.settings import Settings, view_fingerprint
from pflash.disk import Disk, Shelf
from pflash.drafting import Drafting
from pflash.errors import ModelError, SettingsError
from pflash.models.devices import open_device
from pflash.models.hub import locate_model
from pflash.models.model_file import ModelFile
from pflash.pipeline import Pipeline, Prepared
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.tracing.view_trace import ViewTrace
from pflash.views.room import Room, threshold
from pflash.views.store import ViewStore

log = logging.getLogger(__name__)


class Service:
    def __init__(self, model: str | None, settings: Settings) -> None:
        """In front of an upstream, `model` is optional, and only its tokenizer and template are used."""
        self.settings, self.monitor = settings, Monitor(settings.inspect)
        self.device = open_device(settings.device, settings.threads)
        target = ModelFile(locate_model(model, settings.cache_dir)) if model else None
        drafter = _open_drafter(target, settings) if settings.enabled else None
        if not (counted := target or (drafter if settings.upstream else None)):
            raise SettingsError("name a MODEL, or a server with --prefill-upstream-base")
        self.renderer = Renderer(ChatTemplate.of(counted, settings.chat_template_file), counted.tokenizer)
        self._trace = ViewTrace(settings.view_trace) if settings.view_trace else None
        self._disk = _open_disk(settings)
        self._drafting = drafting = Drafting.open(drafter, self.renderer, self.device, settings) if drafter else None
        self.drafter_name = drafter.file.path.name if drafter else None
        self.target = (
            Upstream(settings.upstream, settings)
            if settings.upstream
            else LocalTarget(counted, self.renderer, self.device, settings, self._disk)
        )
        shelf = None
        if self._disk and drafting:
            identity = [counted.file.identity, *drafting.identity, self.renderer.template.source]
            shelf = Shelf(self._disk, "view", json.dumps([*identity, view_fingerprint(settings)]))
        scorer, trace = (drafting.scorer, drafting.trace) if drafting else (None, None)
        self._pipeline = Pipeline(self.renderer, scorer, ViewStore(shelf), self.target.restorable, trace)
        self._worker, self._counter = ThreadPoolExecutor(1, "inference"), ThreadPoolExecutor(1, "counting")
        # Requests wait here, not in the worker's queue, so that one whose client leaves is freed at once.
        self._turn = asyncio.Lock()

    @property
    def context(self) -> int:
        return self.target.context

    async def start(self) -> None:
        if isinstance(self.target, Upstream):
            await self.target.discover()
        log.info("%s, context %d", self.target.description, self.context)
        if drafting := self._drafting:
            least, where = threshold(self.settings, self.context), drafting.device.backend.description
            log.info("compressing from %d droppable tokens on, with %s on %s", least, self.drafter_name, where)
            shares_card = self.device.is_gpu and drafting.device is self.device and not self.settings.upstream
            if shares_card and not self.settings.skip_park:
                log.warning(
                    "this version cannot park the target: both models stay on the GPU, as with --prefill-skip-park"
                )

    async def events(self, request: Request, activity: Activity) -> AsyncGenerator[Event, None]:
        """Closing the generator stops the work."""
        if isinstance(self.target, Upstream):
            await self.target.discover()
        async with aclosing(self._on_worker(lambda stop: self._work(request, activity, stop))) as results:
            async for result in results:
                if not isinstance(result, Prepared):
                    yield result
                    continue
                activity.prepared(result)
                if isinstance(self.target, Upstream):
                    async with aclosing(self.target.answer(request, result)) as events:
                        async for event in events:
                            yield event

    async def count_tokens(self, request: Request) -> int:
        """It does not wait for replies that are being generated."""
        chat = self.target.chat_of(request)
        return len(await asyncio.get_running_loop().run_in_executor(self._counter, self.renderer.prompt, chat))

    async def close(self) -> None:
        for executor in (self._worker, self._counter):
            await asyncio.to_thread(executor.shutdown, cancel_futures=True)
        if isinstance(self.target, Upstream):
            await self.target.close()
        if self._disk:
            await asyncio.to_thread(self._disk.close, self.settings.disk_flush_seconds)

    def forget(self) -> None:
        """Empties the caches in memory, so that a benchmark's next request starts cold."""
        with self.device.lock:
            self._pipeline.forget()
            if isinstance(self.target, LocalTarget):
                self.target.engine.cache.clear()

    async def _on_worker(
        self, work: Callable[[Cancellation], Iterator[Event | Prepared]]
    ) -> AsyncGenerator[Event | Prepared, None]:
        loop, cancellation = asyncio.get_running_loop(), Cancellation()
        queue: asyncio.Queue[Event | Prepared | Exception | None] = asyncio.Queue()

        def run() -> None:
            outcome = None
            with self.device.lock:
                try:
                    for result in work(cancellation):
                        loop.call_soon_threadsafe(queue.put_nowait, result)
                except CancelledError:
                    log.info("a client left, and its request was stopped")
                except Exception as error:
                    outcome = error
                loop.call_soon_threadsafe(queue.put_nowait, outcome)
                self._tidy()

        await self._turn.acquire()
        # Released when the work ends, however slowly the client reads.
        loop.run_in_executor(self._worker, run).add_done_callback(lambda _: self._turn.release())
        try:
            while (result := await queue.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            cancellation.set()

    def _tidy(self) -> None:
        if isinstance(self.target, LocalTarget):
            self.target.engine.cache.spill_old_states()
        if self._drafting:
            self._drafting.scorer.tidy(self.settings)

    def _work(self, request: Request, activity: Activity, cancellation: Cancellation) -> Iterator[Event | Prepared]:
        cancellation.check()
        activity.enter("compress")
        local = self.target if isinstance(self.target, LocalTarget) else None
        constraint = local.check(request) if local else None
        prepared = self._prepare(request, cancellation)
        if self._trace:
            self._trace.write(request.id, prepared.chat, prepared.raw_tokens, prepared.served, prepared.report)
        yield prepared
        if local:
            yield from local.answer(request, prepared, constraint, cancellation)

    def _prepare(self, request: Request, cancellation: Cancellation) -> Prepared:
        settings = self.settings if request.compress else replace(self.settings, enabled=False)
        reserved = request.max_tokens
        if reserved and request.may_end_at_context:
            reserved = min(reserved, self.context // 4)
        room = Room(self.context, reserved)
        if settings.upstream and not request.compress:
            room = Room(sys.maxsize, None)  # our count is an estimate, and nothing depends on it
        prepare = self._pipeline.prepare_verbatim if request.verbatim else self._pipeline.prepare
        return prepare(self.target.chat_of(request), settings, room, cancellation)


def _open_disk(settings: Settings) -> Disk | None:
    if settings.disk_folder is None:
        return None
    return Disk(settings.disk_folder, settings.disk_megabytes * 10**6, settings.disk_hours * 3600)


def _open_drafter(target: ModelFile | None, settings: Settings) -> ModelFile:
    if settings.drafter:
        return ModelFile(locate_model(settings.drafter, settings.cache_dir))
    try:
        return ModelFile(locate_model(default_drafter(target), settings.cache_dir))
    except ModelError as error:
        raise ModelError(f"{error}. That is the default drafter; name another with --prefill-drafter") from None
