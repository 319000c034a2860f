"""The one request path. Each running request has a thread, and they take turns on the device."""

import asyncio
import json
import logging
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

from luce_server.exchange import Event, Request
from luce_server.launch import Launch
from luce_server.local_target import LocalTarget
from luce_server.monitor import Activity, Monitor
from luce_server.upstream import Upstream
from pflash import _native
from pflash.compression.drafting import Drafting
from pflash.compression.pipeline import Pipeline, Prepared
from pflash.compression.placement import PlacedScorer
from pflash.compression.tracing.view_trace import ViewTrace
from pflash.compression.views.room import Room, threshold
from pflash.compression.views.store import ViewStore
from pflash.config.settings import Settings, view_fingerprint
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Disk, Shelf
from pflash.runtime.fair_lock import FairLock

log = logging.getLogger(__name__)


class Service:
    def __init__(self, model: str | None, settings: Settings) -> None:
        self.settings, self.monitor = settings, Monitor(settings.inspect)
        launch = Launch.of(model, settings)
        self.renderer = Renderer(ChatTemplate.of(launch.model, settings.chat_template_file), launch.model.tokenizer)
        self.devices = devices = launch.open_devices()
        self.device, self.plan = devices["target"], launch.plan(devices)
        log.info("plan: %s", "; ".join([self.plan.summary(), *self.plan.device_lines()]))
        launch.prove_cards(devices)
        for role, limit in self.plan.limits.items() if self.device.is_gpu or settings.memory_limit else ():
            devices[role].backend.set_limit(limit)

        self._trace = ViewTrace(settings.view_trace) if settings.view_trace else None
        self._disk, self._preparing = _open_disk(settings), FairLock()
        self.drafter_name, self._scorer, shelf, trace = None, None, None, None
        if launch.drafter:  # first, since it may have to leave the device before the target fits
            drafting = Drafting.open(launch.drafter, self.renderer, devices["drafter"], settings, launch.assets)
            self.drafter_name, trace = launch.drafter.file.path.name, drafting.trace
            self._scorer = PlacedScorer(
                drafting.scorer, devices["drafter"], self.plan.choices, settings, self._preparing
            )
            identity = [launch.model.file.identity, *drafting.identity, self.renderer.template.source]
            shelf = (
                Shelf(self._disk, "view", json.dumps([*identity, view_fingerprint(settings)])) if self._disk else None
            )
        self.target = (
            Upstream(settings.upstream, settings)
            if settings.upstream
            else LocalTarget(launch, self.renderer, devices, self.plan, self._disk)
        )
        if self._scorer and isinstance(self.target, LocalTarget):
            self._scorer.park_target = self.target.engine.parked
        self._pipeline = Pipeline(self.renderer, self._scorer, ViewStore(shelf), self.target.restorable, trace)

        parallel = self.plan.choices.parallel
        self._workers, self._counter = ThreadPoolExecutor(parallel, "request"), ThreadPoolExecutor(1, "counting")
        # Requests wait here, not in the workers' queue, so that one whose client leaves is freed at once.
        self._turn = asyncio.Semaphore(parallel)

    @property
    def backends(self) -> set[_native.Backend]:
        return {device.backend for device in self.devices.values()}

    @property
    def context(self) -> int:
        return self.target.context

    async def start(self) -> None:
        if isinstance(self.target, Upstream):
            await self.target.discover()
        log.info("%s, context %d", self.target.description, self.context)
        if self._scorer:
            least, where = threshold(self.settings, self.context), self.devices["drafter"].backend.description
            log.info("compressing from %d droppable tokens on, with %s on %s", least, self.drafter_name, where)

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
        for executor in (self._workers, self._counter):
            await asyncio.to_thread(executor.shutdown, cancel_futures=True)
        if isinstance(self.target, Upstream):
            await self.target.close()
        if self._disk:
            await asyncio.to_thread(self._disk.close, self.settings.disk_flush_seconds)

    def forget(self) -> None:
        """Empties the caches in memory, so that a benchmark's next request starts cold."""
        with self._preparing:
            self._pipeline.forget()
        if isinstance(self.target, LocalTarget):
            with self.device.lock:
                self.target.engine.cache.clear()

    async def _on_worker(
        self, work: Callable[[Cancellation], Iterator[Event | Prepared]]
    ) -> AsyncGenerator[Event | Prepared, None]:
        loop, cancellation = asyncio.get_running_loop(), Cancellation()
        queue: asyncio.Queue[Event | Prepared | Exception | None] = asyncio.Queue()

        def run() -> None:
            outcome = None
            try:
                for result in work(cancellation):
                    loop.call_soon_threadsafe(queue.put_nowait, result)
            except CancelledError:
                log.info("a client left, and its request was stopped")
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold the request's device memory
                outcome = error
            loop.call_soon_threadsafe(queue.put_nowait, outcome)
            self._tidy()

        await self._turn.acquire()
        # Released when the work ends, however slowly the client reads.
        loop.run_in_executor(self._workers, run).add_done_callback(lambda _: self._turn.release())
        try:
            while (result := await queue.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            cancellation.set()

    def _tidy(self) -> None:
        if isinstance(self.target, LocalTarget):
            self.target.engine.tidy()
        if self._scorer:
            self._scorer.tidy()

    def _work(self, request: Request, activity: Activity, cancellation: Cancellation) -> Iterator[Event | Prepared]:
        cancellation.check()
        activity.enter("compress")
        local = self.target if isinstance(self.target, LocalTarget) else None
        constraint = local.check(request) if local else None
        prepared = self._prepare(request, cancellation)
        if self._trace:
            with self._preparing:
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
        with self._preparing.unless(cancellation):
            prepared = prepare(self.target.chat_of(request), settings, room, cancellation)
        if self._scorer and (seconds := self._scorer.parking_seconds.get(cancellation)):
            prepared.report["park_ms"] = 1000 * seconds
        return prepared


def _open_disk(settings: Settings) -> Disk | None:
    if settings.disk_folder is None:
        return None
    return Disk(settings.disk_folder, settings.disk_megabytes * 10**6, settings.disk_hours * 3600)
