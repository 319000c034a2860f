"""The one request path. All model work runs on a single thread, a request at a time, in order of arrival."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from luce_server.exchange import Accepted, Event, Finished, Request, Text
from pflash.assets.own_heads import default_drafter
from pflash.cancellation import Cancellation, CancelledError
from pflash.config.settings import Settings, view_fingerprint
from pflash.disk import Disk, Shelf
from pflash.drafting import Drafting
from pflash.engine.engine import Engine
from pflash.engine.reply_text import ReplyText
from pflash.engine.sampling import Sampling
from pflash.errors import ModelError, RequestError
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
    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings
        self.device = open_device(settings.device, settings.threads)
        target = ModelFile(locate_model(model, settings.cache_dir))
        template = ChatTemplate.of(target, settings.chat_template_file)
        self.renderer = Renderer(template, target.tokenizer)
        drafter = _open_drafter(target, settings) if settings.enabled else None
        self._recommended = Sampling.recommended_by(target.file)
        self._trace = ViewTrace(settings.view_trace) if settings.view_trace else None
        self._disk = _open_disk(settings)
        self._drafting = drafting = Drafting.open(drafter, self.renderer, self.device, settings) if drafter else None
        self._engine = Engine(target, self.device, settings.chunk)
        self._engine.warm_up()
        self.context = self._engine.usable_context(settings.max_context)
        self._engine.start_caching(settings, self.context, self._disk)
        shelf = None
        if self._disk and drafting:
            identity = [target.file.identity, *drafting.identity, template.source, view_fingerprint(settings)]
            shelf = Shelf(self._disk, "view", json.dumps(identity))
        scorer, trace = (drafting.scorer, drafting.trace) if drafting else (None, None)
        self._pipeline = Pipeline(self.renderer, scorer, ViewStore(shelf), self._engine.cache.restorable, trace)
        self._worker = ThreadPoolExecutor(1, "inference")

        log.info("%s on %s, context %d", target.file.path.name, self.device.backend.description, self.context)
        if drafter and drafting:
            log.info(
                "compressing from %d droppable tokens on, with %s on %s",
                threshold(settings, self.context),
                drafter.file.path.name,
                drafting.device.backend.description,
            )
            if self.device.is_gpu and drafting.device is self.device and not settings.skip_park:
                log.warning(
                    "this version cannot park the target: both models stay on the GPU, as with --prefill-skip-park"
                )

    async def events(self, request: Request) -> AsyncGenerator[Event, None]:
        """Closing the generator stops the work."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Event | Exception] = asyncio.Queue()
        cancellation = Cancellation()

        def work() -> None:
            try:
                with self.device.lock:
                    try:
                        for event in self._answer(request, cancellation):
                            loop.call_soon_threadsafe(queue.put_nowait, event)
                    finally:
                        self._tidy()
            except CancelledError:
                log.info("a client left, and its request was stopped")
            except Exception as error:
                loop.call_soon_threadsafe(queue.put_nowait, error)

        self._worker.submit(work)
        try:
            while True:
                event = await queue.get()
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            cancellation.set()

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)
        if self._disk:
            await asyncio.to_thread(self._disk.close, self.settings.disk_flush_seconds)

    def forget(self) -> None:
        """Empties the caches in memory, so that a benchmark's next request starts cold."""
        with self.device.lock:
            self._pipeline.forget()
            self._engine.cache.clear()

    def _tidy(self) -> None:
        self._engine.cache.spill_old_states()
        if self._drafting:
            self._drafting.scorer.tidy(self.settings)

    def _answer(self, request: Request, cancellation: Cancellation) -> Iterator[Event]:
        cancellation.check()
        settings = self.settings if request.compress else replace(self.settings, enabled=False)
        prepared = self._pipeline.prepare(request.chat, settings, Room(self.context, request.max_tokens), cancellation)
        if self._trace:
            self._trace.write(request.id, prepared.chat, prepared.raw_tokens, prepared.served, prepared.report)
        prompt = prepared.served.prompt
        if len(prompt) == 0:
            raise RequestError("the messages make an empty prompt")
        yield Accepted()

        tokenizer, text = self.renderer.tokenizer, ReplyText(request.stops)
        limit = request.max_tokens or min(self.settings.default_max_tokens, self.context - len(prompt))
        times = [time.perf_counter()]  # the start of prefill, then one per token
        ended = False
        prefilled = self._engine.prefill(prompt.tokens, prompt.boundaries(), limit, cancellation)
        for token in self._engine.decode(
            prefilled, replace(self._recommended, **request.sampling), limit, cancellation
        ):
            times.append(time.perf_counter())
            ended = token in tokenizer.stop_tokens and not request.ignore_eos
            yield Text(text.add(b"" if ended else tokenizer.token_bytes(token), final=ended or len(times) > limit))
            if ended or text.stopped:
                break

        timings = _timings(prepared, prefilled.cached_tokens, request.received, times)
        log.info(
            "%d prompt tokens, %d served, %d of them cached; first token after %.2f s; %d generated",
            prepared.raw_tokens,
            len(prompt),
            prefilled.cached_tokens,
            timings["ttft_ms"] / 1000,
            len(times) - 1,
        )
        yield Finished("stop" if ended or text.stopped else "length", prepared.raw_tokens, len(times) - 1, timings)


def _open_disk(settings: Settings) -> Disk | None:
    if settings.disk_folder is None:
        return None
    return Disk(settings.disk_folder, settings.disk_megabytes * 10**6, settings.disk_hours * 3600)


def _open_drafter(target: ModelFile, settings: Settings) -> ModelFile:
    if settings.drafter:
        return ModelFile(locate_model(settings.drafter, settings.cache_dir))
    try:
        return ModelFile(locate_model(default_drafter(target), settings.cache_dir))
    except ModelError as error:
        raise ModelError(f"{error}. That is the default drafter; name another with --prefill-drafter") from None


def _timings(prepared: Prepared, cached_tokens: int, received: float, times: list[float]) -> dict[str, Any]:
    decode_seconds, served = times[-1] - times[1], len(prepared.served.prompt)
    timings: dict[str, Any] = {
        "ttft_ms": 1000 * (times[1] - received),
        "prefill_ms": 1000 * (times[1] - times[0]),
        "decode_ms": 1000 * decode_seconds,
        "decode_tokens_per_sec": (len(times) - 2) / decode_seconds if decode_seconds else 0.0,
        "effective_prompt_tokens": served,
        "prefilled_tokens": served - cached_tokens,
        "cached_prefix_tokens": cached_tokens,
        "cache_hit": cached_tokens > 0,
        "agent_turn_cache_hit": False,  # generated tokens are never cached
    }
    return timings | ({"pflash": prepared.report} if prepared.report else {})
