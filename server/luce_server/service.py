"""The one request path: the target accepts a request, the pipeline prepares its prompt, and the target answers."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TypeVar

from luce_server.attached_files import has_files, with_files_read
from luce_server.catch_up import CatchUp
from luce_server.exchange import Event, Finished, Request
from luce_server.failures import Failure
from luce_server.launch import Launch
from luce_server.monitor import Activity, Monitor
from luce_server.next_turn import Transcript
from luce_server.request_defaults import with_defaults
from luce_server.shortening import Notice, kept_spans, without_notices
from luce_server.stored_turns import StoredTurns
from luce_server.target import Answer, Target, TighterRoom
from luce_server.unquoting import ReplyUnquoter
from luce_server.vectors import ServedEncoder
from luce_server.workers import Workers
from pflash import _native
from pflash.compression.pipeline import Pipeline, Prepared
from pflash.compression.placement import PlacedScorer
from pflash.compression.tracing.view_trace import ViewTrace
from pflash.compression.views.caught_up import may_go_whole
from pflash.compression.views.room import Room, threshold
from pflash.compression.views.scene import Served
from pflash.compression.views.view import View
from pflash.errors import ContextOverflowError
from pflash.models.placement import HOST
from pflash.models.tokenizer import Bounds
from pflash.planning.plan import Plan
from pflash.prompt.chat import Message
from pflash.prompt.image_reader import ImageReader
from pflash.prompt.prompt import Prompt
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk

log = logging.getLogger(__name__)

T = TypeVar("T")

_FRAME_TOKENS = 16  # that a template puts around a message

# A short request needs Python's lock back after each block. Beside a large one, each wait takes this long.
SWITCH_SECONDS = 0.0005

_MOST_REFITS = 3


class Service:
    def __init__(
        self,
        launch: Launch,
        plan: Plan,
        devices: dict[str, Device],
        renderer: Renderer,
        pipeline: Pipeline,
        scorer: PlacedScorer | None,
        target: Target,
        disk: Disk | None,
        catch_up: CatchUp | None,
        encoder: ServedEncoder,
        images: ImageReader | None = None,
    ) -> None:
        self.settings = settings = launch.settings
        self.plan, self.devices, self.device, self.renderer = plan, devices, devices["target"], renderer
        self.target, self.catch_up, self.encoder, self.images = target, catch_up, encoder, images
        self.monitor = Monitor(settings.inspect, plan.choices.parallel, catch_up)
        self.drafter_name = launch.drafter.file.path.name if launch.drafter else None
        self._pipeline, self._scorer, self._disk = pipeline, scorer, disk
        self._trace = ViewTrace(settings.view_trace) if settings.view_trace else None
        self._workers = Workers("preparing")
        self.model, self.turns = launch.target, StoredTurns(settings.stored_turns_mib << 20)

    @property
    def backends(self) -> set[_native.Backend]:
        return {device.backend for role, device in self.devices.items() if role != HOST}

    @property
    def context(self) -> int:
        return self.target.context

    @property
    def most_tokens(self) -> int:
        """Of the longest prompt that could be served."""
        return max(self.context, self.settings.max_raw_tokens)

    async def start(self) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        await self.target.start()
        if self.catch_up:
            self.catch_up.start()
        log.info("%s, context %d", self.target.description, self.context)
        if self._scorer:
            least, where = threshold(self.settings, self.context), self.devices["drafter"].backend.description
            log.info("compressing from %d droppable tokens on, with %s on %s", least, self.drafter_name, where)

    async def events(self, request: Request, activity: Activity) -> AsyncGenerator[Event, None]:
        """Closing the generator stops the work."""
        answer = await self.target.accept(request := self._completed(request))
        try:
            room, refusals = self.target.room_for(request), list[Failure]()
            while len(refusals) <= _MOST_REFITS:
                try:
                    prepared = await self._workers.result(partial(self._prepare, request, room, activity))
                    activity.prepared(prepared)
                    async with aclosing(self._reply(request, room, answer, prepared, activity)) as events:
                        async for event in events:
                            yield event
                    return
                except TighterRoom as asked:
                    room = asked.room
                    refusals.append(asked.failure)
                except ContextOverflowError:
                    if not refusals:
                        raise
                    break
            raise refusals[0]
        finally:
            if self._scorer:
                asyncio.get_running_loop().run_in_executor(None, self._scorer.tidy)

    async def prompt_of(self, request: Request) -> Prompt:
        """Before any compression."""
        request = self._completed(request)
        chat = self.target.chat_of(request)
        chat, begun = chat.followed_by(request.clock) if request.clock else chat, request.continued
        render = partial(self.renderer.continuing, chat, begun) if begun else partial(self.renderer.prompt, chat)
        return await self._workers.result(lambda stop: render(Bounds(self.most_tokens, stop)))

    async def with_files_read(self, request: Request) -> Request:
        """An upstream gets the files of a request that is not to be compressed."""
        images = None if request.verbatim else self.images
        has_work = any(message.attachments for message in request.chat.messages) if images else has_files(request)
        if not has_work or (self.settings.upstream and not (request.compress and self.settings.enabled)):
            return request
        return await self.in_a_thread(partial(with_files_read, request, images, bool(self.settings.upstream)))

    async def in_a_thread(self, work: Callable[[Cancellation], T]) -> T:
        return await self._workers.result(work)

    def begin_draining(self) -> None:
        self.monitor.is_draining = True
        if self.catch_up:
            self.catch_up.stop()

    async def close(self) -> None:
        self.begin_draining()
        for part in (self._workers, self.target):
            await part.close()
        if self.catch_up:
            await asyncio.to_thread(self.catch_up.close)
        self._pipeline.close()
        if self._disk:
            await asyncio.to_thread(self._disk.close, self.settings.disk_flush_seconds)

    def forget(self) -> None:
        """Empties the caches in memory, so that a benchmark's next request starts cold."""
        if self.catch_up:
            self.catch_up.forget()
        if self.images:
            self.images.forget()
        self._pipeline.forget()
        self.target.forget()

    def _completed(self, request: Request) -> Request:
        return with_defaults(without_notices(request), self.settings)

    async def _reply(
        self, request: Request, room: Room, answer: Answer, prepared: Prepared, activity: Activity
    ) -> AsyncGenerator[Event, None]:
        unquoter, transcript = ReplyUnquoter(), Transcript(request)
        notice = Notice(request, prepared, self.settings.shortened_notice)
        catch_up = self.catch_up if not request.verbatim and (request.opens_reply or request.continued) else None
        async with aclosing(answer(prepared, activity)) as events:
            async for event in events:
                for plain in [event] if request.verbatim else unquoter.take(event):
                    if catch_up and isinstance(plain, Finished):
                        tokens = prepared.raw_tokens + plain.completion_tokens - plain.reasoning_tokens
                        catch_up.follow(request.id, prepared, transcript, may_go_whole(self.settings, room, tokens))
                    elif catch_up:
                        transcript.add(plain)
                    for shown in notice.take(plain):
                        yield shown

    def _prepare(self, request: Request, room: Room, activity: Activity, cancellation: Cancellation) -> Prepared:
        activity.enter("compress", cancellation)
        settings = self.settings if request.compress else replace(self.settings, enabled=False)
        prepare = self._pipeline.prepare_verbatim if request.verbatim else self._pipeline.prepare
        if request.clock and room.reply_tokens:
            clock_tokens = len(self.renderer.tokenizer.encode(request.clock.text)[0]) + _FRAME_TOKENS
            room = replace(room, reply_tokens=room.reply_tokens + clock_tokens)
        if request.prompt is None:
            prepared = prepare(self.target.chat_of(request), settings, room, cancellation)
        elif room.fits(count := len(request.prompt)):
            prepared = Prepared(request.chat, count, Served(View(), request.chat, request.prompt))
        else:
            raise room.overflow(count)
        if self._scorer and (seconds := self._scorer.parking_seconds.get(cancellation)):
            prepared.report["park_ms"] = 1000 * seconds
        if self._trace:
            self._trace.write(request.id, prepared.chat, prepared.raw_tokens, prepared.served, prepared.report)
        if request.wants_spans and not prepared.served.view.is_raw:
            prepared.report["spans"] = kept_spans(prepared, is_quoted=not request.verbatim)
        return self._with_clock(prepared, request.clock, cancellation) if request.clock else prepared

    def _with_clock(self, prepared: Prepared, clock: Message, cancellation: Cancellation) -> Prepared:
        served = prepared.served
        chat = served.chat.followed_by(clock)
        prompt = self.renderer.with_passing_message(chat, Bounds(cancellation=cancellation))
        raw_tokens = prepared.raw_tokens + len(prompt) - len(served.prompt)
        return replace(prepared, raw_tokens=raw_tokens, served=replace(served, chat=chat, prompt=prompt))
