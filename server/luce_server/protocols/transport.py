"""From an HTTP request to its reply, whole or streamed, for any protocol."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace

from aiohttp import web

from luce_server.exchange import Event, Finished, Progress, new_id
from luce_server.failures import Failure, drop_tracebacks
from luce_server.monitor import Activity
from luce_server.protocols.bodies import MAX_BODY_BYTES, read_body, received, too_large
from luce_server.protocols.cutoff import CUTOFF
from luce_server.protocols.protocol import Chunks, Json, Protocol
from luce_server.service import Service
from luce_server.shortening import KEPT_HEADER, PENDING
from luce_server.target import Route
from pflash.config.settings import Settings

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PROGRESS_SECONDS = 0.1


async def generate(service: Service, kind: type[Protocol], http: web.Request) -> web.StreamResponse:
    with admitted(service, kind.id_prefix, http) as activity:
        protocol = await read_request(service, kind, http, activity)
        if protocol.ready:
            activity.status = 200
            return web.json_response(protocol.ready)
        async with aclosing(_watched(service, protocol, activity)) as events:
            if protocol.request.streams:
                return await _Stream(http, protocol, activity, service.settings).send(events)
            async for event in events:
                list(protocol.chunks(event))
            assert isinstance(event, Finished)
            return web.json_response(protocol.relayed or protocol.whole(event), headers=_kept(activity))


async def count_tokens(service: Service, kind: type[Protocol], http: web.Request) -> web.Response:
    with admitted(service, kind.id_prefix, http) as activity:
        count = len(await service.prompt_of((await read_request(service, kind, http, activity)).request))
        activity.status, activity.tokens = 200, {"prompt": count}
        return web.json_response({**kind.count_label, "input_tokens": count})


async def pass_on(service: Service, route: Route, http: web.Request) -> web.StreamResponse:
    with admitted(service, "req_", http) as activity:
        is_form = http.content_type == "multipart/form-data"
        body = bytes(await received(http)) if is_form else await read_body(http, dict)
        activity.enter("prefill")
        response = await route(http, body)
        activity.status = response.status
        return response


@contextmanager
def admitted(service: Service, id_prefix: str, http: web.Request) -> Iterator[Activity]:
    monitor = service.monitor
    is_full = monitor.waiting >= service.settings.max_queue and bool(monitor.live)
    with monitor.watching(new_id(id_prefix), http.path) as activity:
        try:
            if (http.content_length or 0) > MAX_BODY_BYTES:
                raise too_large()
            if monitor.is_draining:
                raise Failure.busy("the server is shutting down")
            if is_full:
                raise Failure.busy(
                    f"the queue is full: at most {service.settings.max_queue} requests may wait (--max-queue)"
                )
            with http.app[CUTOFF].as_failure():
                yield activity
        except Exception as error:
            failure = Failure.of(error)
            activity.status = failure.status
            raise failure from None


async def read_request(service: Service, kind: type[Protocol], http: web.Request, activity: Activity) -> Protocol:
    protocol, arrived = kind(activity.id, service, http.headers), time.perf_counter()

    def interpret(body: Json) -> Protocol:
        protocol.read(body)
        if not protocol.ready:
            protocol.request = replace(protocol.request, received=arrived)
            _ = protocol.request.tools  # a bad tool_choice is refused before it waits in the queue
        return protocol

    await read_body(http, interpret, kind.recalling_field)
    if not protocol.ready:
        protocol.request = await service.with_files_read(protocol.request)
    return protocol


async def _watched(service: Service, protocol: Protocol, activity: Activity) -> AsyncGenerator[Event, None]:
    async with aclosing(service.events(protocol.request, activity)) as events:
        async for event in events:
            activity.saw(event)
            yield event


def _kept(activity: Activity) -> dict[str, str]:
    return {KEPT_HEADER: f"{activity.kept_share:.2f}"} if activity.kept_share else {}


class _Stream:
    """It opens once the request is accepted, so that a refusal keeps its status, or for a keep-alive or progress."""

    def __init__(self, http: web.Request, protocol: Protocol, activity: Activity, settings: Settings) -> None:
        self._http, self._protocol, self._activity = http, protocol, activity
        self._patience, self._may_shorten = settings.keep_alive_seconds, settings.enabled and protocol.request.compress
        self._response = web.StreamResponse(headers=_STREAM_HEADERS | {"Content-Type": protocol.framing.content_type})
        self._last_sent, self._writing = time.monotonic(), asyncio.Lock()
        self._reported: Progress | None = None

    async def send(self, events: AsyncIterator[Event]) -> web.StreamResponse:
        timers = [asyncio.create_task(timer()) for timer in (self._keep_alive, self._follow_progress)]
        try:
            with self._http.app[CUTOFF].as_failure():
                async for event in events:
                    await self._report_progress()
                    await self._write(self._protocol.chunks(event))
        except ConnectionError:  # the client left
            return self._response
        except Exception as error:
            failure = Failure.of(error)
            if not self._response.prepared and not self._protocol.fails_in_stream(failure):
                raise failure from None
            self._activity.status = failure.status
            drop_tracebacks(error)
            with suppress(ConnectionError):
                await self._write(self._protocol.on_failure(failure))
        finally:
            for timer in timers:
                timer.cancel()
        ending = "" if self._http.app[CUTOFF].is_due else self._protocol.framing.ending
        with suppress(ConnectionError):
            await self._response.write_eof(ending.encode())
        return self._response

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                if (remaining := self._last_sent + self._patience - time.monotonic()) > 0:
                    await asyncio.sleep(remaining)
                else:
                    await self._write(self._protocol.on_silence(), self._protocol.framing.keep_alive)

    async def _follow_progress(self) -> None:
        with suppress(ConnectionError):
            while self._protocol.request.wants_progress and self._activity.stage != "decode":
                await asyncio.sleep(_PROGRESS_SECONDS)
                await self._report_progress()

    async def _report_progress(self) -> None:
        progress = self._activity.progress if self._protocol.request.wants_progress else None
        if progress and progress != self._reported and (progress.processed or self._response.prepared):
            self._reported = progress
            await self._write(self._protocol.on_progress(progress))

    async def _write(self, chunks: Chunks, text: str = "") -> None:
        async with self._writing:
            text += "".join(map(self._protocol.framing.frame, chunks))
            if not self._response.prepared:
                is_open = self._may_shorten and not self._activity.served_as
                self._response.headers.update({KEPT_HEADER: PENDING} if is_open else _kept(self._activity))
                await self._response.prepare(self._http)
            if text:
                self._last_sent = time.monotonic()
                await self._response.write(text.encode())
