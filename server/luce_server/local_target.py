"""Generates a reply with our own engine."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from luce_server.exchange import Accepted, Event, Request, Stopwatch
from luce_server.launch import Launch
from luce_server.local_reply import LocalReply
from luce_server.monitor import Activity
from luce_server.request_defaults import with_defaults
from luce_server.shortening import how_served
from luce_server.target import Answer, Route, room_in
from luce_server.workers import Workers
from pflash.compression.pipeline import Prepared
from pflash.compression.views.room import Room
from pflash.engine.engine import Engine
from pflash.engine.sampling import Sampling, suppressing_bias, unguided_fields
from pflash.errors import RequestError, SettingsError
from pflash.models.tokenizer import Bounds, Tokens
from pflash.prompt.chat import Chat
from pflash.prompt.renderer import Renderer
from pflash.replies.constraint import Constraint
from pflash.replies.grammar import Grammars
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device

log = logging.getLogger(__name__)


class LocalTarget:
    def __init__(self, launch: Launch, renderer: Renderer, engine: Engine, device: Device) -> None:
        model, settings = launch.model, launch.settings
        self._settings, self._tokenizer, self._dialect = settings, renderer.tokenizer, renderer.template.dialect
        self._renderer = renderer
        self._recommended, self._vocabulary_size = Sampling.recommended_by(model.file), model.shape.vocabulary
        self._unguided, self._suppressing = (
            unguided_fields(model.file),
            suppressing_bias(model.file, self._vocabulary_size),
        )
        self.recommended = asdict(self._recommended) | self._unguided
        self._grammars = Grammars(self._tokenizer, self._dialect, self._vocabulary_size)
        self._compilers = ThreadPoolExecutor(4, "grammar")  # their own, so that no free reply waits behind them
        self.engine, self.context, self._workers = engine, engine.context, Workers("request", engine.tidy)
        self.description = f"{model.file.path.name} on {device.backend.description}"
        if self._dialect.call_format is None:
            log.warning("the chat template's format of tool calls is not supported; calls will come back as text")

    async def start(self) -> None:
        try:
            await self.accept(with_defaults(Request("", Chat(())), self._settings))
        except RequestError as error:
            raise SettingsError(f"--default-grammar or --default-json-schema cannot be used: {error}") from None

    async def accept(self, request: Request) -> Answer:
        if reason := request.needs_vision or "; ".join(request.lacking):
            raise RequestError(reason)
        if bad := [token for token in request.sampling.get("logit_bias", ()) if token >= self._vocabulary_size]:
            raise RequestError(f"logit_bias names token {bad[0]}, but the model has {self._vocabulary_size} tokens")
        constraint, compile_it = None, partial(self._grammars.constraint, request.shape, request.tools)
        if not request.shape.is_free:
            constraint = await asyncio.get_running_loop().run_in_executor(self._compilers, compile_it)
        return lambda *given: self._workers.results(partial(self._answer, request, constraint, *given))

    def chat_of(self, request: Request) -> Chat:
        """With the template's switches for reasoning. The client's own variables have the last word."""
        thinking, chat = request.thinking, request.chat
        options = thinking.template_options
        if thinking.effort and (effort := self._dialect.nearest_effort(thinking.effort)):
            options["reasoning_effort"] = effort
        if not (request.opens_reply or request.continued):
            options["add_generation_prompt"] = False
        # Tools stay in the prompt, and so in the cache, wherever a call can be prevented by other means.
        hides_tools = request.shape.calls == "none" and self._dialect.call_tags.opening not in self._tokenizer.reserved
        return replace(
            chat, tools=None if hides_tools else chat.tools, template_options=options | dict(chat.template_options)
        )

    def room_for(self, request: Request) -> Room:
        return room_in(self.context, request)

    def restorable(self, tokens: Tokens) -> int:
        return self.engine.cache.restorable(tokens)

    def choices(self) -> dict[str, int]:
        return {}

    def routes(self) -> dict[str, Route]:
        return {}

    def facts(self) -> dict[str, Any]:
        return {"prefix_cache": {"snapshots": len(self.engine.cache)}, "capabilities": asdict(self._dialect)}

    def forget(self) -> None:
        self.engine.forget()

    async def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        await self._workers.close()

    def _answer(
        self,
        request: Request,
        constraint: Constraint | None,
        prepared: Prepared,
        activity: Activity,
        cancellation: Cancellation,
    ) -> Iterator[Event]:
        prompt = prepared.served.prompt
        if request.continued:
            prompt = self._renderer.continuing(
                prepared.served.chat, request.continued, Bounds(self.context, cancellation)
            )
        tokens, raw_tokens = prompt.tokens, prepared.raw_tokens + len(prompt) - len(prepared.served.prompt)
        if len(tokens) == 0:
            raise RequestError("the prompt is empty")
        if len(tokens) >= self.context:
            raise Room(self.context, None).overflow(raw_tokens)
        yield Accepted(raw_tokens)

        wanted = request.max_tokens or self._settings.default_max_tokens
        limit, watch = min(wanted, self.context - len(tokens)), Stopwatch(request.received)
        reply = LocalReply(
            request, self._tokenizer, self._dialect, self._settings, prompt.rendering.text, constraint, limit
        )
        unguided = self._unguided if self._unguided.keys().isdisjoint(request.sampling) else {}
        sampling = replace(self._recommended, **unguided, **request.sampling)
        sampling = replace(sampling, logit_bias={**sampling.logit_bias, **self._suppressing})

        if prepared.abandoned is not None:
            self.engine.drop_branch(prepared.abandoned, tokens)
        with self.engine.admitted(tokens, limit, cancellation) as reservation:
            activity.enter("prefill", cancellation)
            prefilled = self.engine.prefill(
                tokens, prompt.boundaries(), limit, cancellation, reservation, prompt.images
            )
            activity.tokens["cached"] = prefilled.cached_tokens
            prefilled = replace(prefilled, raw_prompt=prepared.raw)
            generated = self.engine.decode(prefilled, sampling, limit, cancellation, reply.steering, reply.watch)
            with closing(generated):
                for token in generated:
                    watch.tick()
                    yield from reply.add(token)
                    if reply.has_ended:
                        break
            timings = watch.timings(len(tokens), prefilled.cached_tokens, reply.tokens, prepared.report)
            timings |= how_served(prepared)
            timings |= {"draft_tokens": prefilled.tally.guessed, "accepted_draft_tokens": prefilled.tally.accepted}
            del prefilled  # its pages go back before the next request is let in

        finished = reply.finished(raw_tokens, timings | {"max_tokens": limit})
        yield (
            replace(finished, reason="context")
            if finished.reason == "length" and reply.tokens == limit < wanted
            else finished
        )
