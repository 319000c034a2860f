"""From a chat to the prompt that the target reads: render, admit, score, select, assemble."""

import logging
import math
import time
from dataclasses import dataclass

from pflash.cancellation import Cancellation
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.models.devices import Device
from pflash.models.model_file import ModelFile
from pflash.prompt.chat import Chat
from pflash.prompt.pins import droppable_turns, pinned_tokens
from pflash.prompt.prompt import Prompt, Span
from pflash.prompt.renderer import Renderer
from pflash.scoring.query import find_query
from pflash.scoring.scorer import Scorer
from pflash.selection.budget import keep_ratio, kept_share
from pflash.selection.candidates import Candidates
from pflash.views.admission import Room, should_compress
from pflash.views.fitting import Served, fit_under_ceiling
from pflash.views.view import View

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compression:
    compress_ms: float
    scorer_forward_ms: float
    drafter_input_tokens: int
    compressed_tokens: int
    keep_ratio: float
    lowered_to_fit: bool


@dataclass(frozen=True)
class Prepared:
    raw_tokens: int
    served: Served
    compression: Compression | None = None
    fallback_reason: str | None = None


class Pipeline:
    def __init__(self, renderer: Renderer, drafter: ModelFile | None, device: Device) -> None:
        """`renderer` is the target's. Without a drafter, every prompt is served raw."""
        self._renderer = renderer
        self._scorer = Scorer(drafter, device) if drafter else None
        self._same_tokens = drafter is not None and drafter.vocabulary == renderer.tokenizer.vocabulary

    def prepare(self, chat: Chat, settings: Settings, room: Room, cancellation: Cancellation) -> Prepared:
        raw = self._renderer.prompt(chat)
        prepared = Prepared(len(raw), Served(chat, raw))
        if self._scorer and should_compress(raw, settings, room):
            try:
                prepared = self._compress(self._scorer, chat, raw, settings, room, cancellation)
            except CompressionError as error:
                if settings.fail_closed or not room.fits(len(raw)):
                    raise
                log.warning("%s; serving the raw prompt", error)
                prepared = Prepared(len(raw), Served(chat, raw), fallback_reason=error.reason)
        if not room.fits(len(prepared.served.prompt)):
            raise room.overflow(len(raw))
        return prepared

    def _compress(
        self, scorer: Scorer, chat: Chat, raw: Prompt, settings: Settings, room: Room, cancellation: Cancellation
    ) -> Prepared:
        started = time.perf_counter()
        prompt = raw if self._same_tokens else Prompt.encode(raw.rendering, scorer.tokenizer)
        settings = scorer.spec.tuned(settings)
        query = find_query(prompt, settings)
        droppable = droppable_turns(prompt, settings.skeleton_tokens)
        pinned = pinned_tokens(prompt, droppable, query.pins)

        ratio = keep_ratio(settings, len(raw))
        share = kept_share(pinned, ratio, settings)
        limit = len(raw) if room.fits(len(raw)) else room.comfortable_prompt_tokens
        lowered = math.floor(share * len(raw)) > limit
        if lowered:
            share = limit / len(raw)
        if share >= 1:
            return Prepared(len(raw), Served(chat, raw))

        scoring_started = time.perf_counter()
        mass = scorer.score(prompt, query, cancellation)
        scoring_seconds = time.perf_counter() - scoring_started

        def assemble(kept: list[Span]) -> Served:
            served = View.of(chat, prompt, droppable, kept).apply(chat, settings.paragraph_join)
            return Served(served, self._renderer.prompt(served))

        candidates = Candidates.of(prompt, mass, pinned, settings)
        served = fit_under_ceiling(candidates, math.floor(share * len(prompt)), math.floor(share * len(raw)), assemble)
        elapsed = time.perf_counter() - started
        report = Compression(
            1000 * elapsed,
            1000 * scoring_seconds,
            len(prompt),
            len(served.prompt),
            share if lowered else ratio,
            lowered,
        )
        return Prepared(len(raw), served, report)
