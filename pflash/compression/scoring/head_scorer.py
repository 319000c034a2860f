"""Runs the drafter over a prompt, finds the question, and returns each token's share of its attention."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from pflash.compression.assets.loading import Assets
from pflash.compression.assets.probes import RequestProbe
from pflash.compression.scoring.diagnostics import write_request_features
from pflash.compression.scoring.embedder import Embedder
from pflash.compression.scoring.fusion import Fusion, Reranking, texts_of
from pflash.compression.scoring.inquiry import Asked, Inquiry, Task, slots_of
from pflash.compression.scoring.lexical import Lexicon
from pflash.compression.scoring.native_head import load_head
from pflash.compression.scoring.piece_reader import PieceReader
from pflash.compression.scoring.query import Query, QueryWindow
from pflash.compression.scoring.questions import Attend, Question, parts_allowed, questions_without_probe, text_of
from pflash.compression.scoring.request_runs import ask_by_runs
from pflash.compression.scoring.request_sentences import ask_by_sentences
from pflash.compression.scoring.request_units import RankedUnits
from pflash.compression.scoring.sessions import Sessions
from pflash.compression.scoring.whole_prompt import WholePromptReader
from pflash.compression.scoring.windows import GPU_PASS_ROWS, WindowReader
from pflash.compression.selection.scores import Boundaries, Mass, Scores
from pflash.compression.strategies import strategies
from pflash.config.settings import Settings
from pflash.engine.scheduler import Job
from pflash.models.model_file import ModelFile
from pflash.prompt.pins import with_pins
from pflash.prompt.prompt import Prompt, Span
from pflash.runtime.devices import Device

Observer = Callable[[Inquiry, RequestProbe, Callable[[Asked], Scores], float], None]  # the last is forward_ms


class HeadScorer:
    def __init__(
        self, drafter: ModelFile, device: Device, assets: Assets, settings: Settings, embedder: Embedder | None = None
    ) -> None:
        self._assets, self._context, self._embedder = assets, drafter.shape.context, embedder
        observer = strategies(settings).observer
        self._observe = observer(settings) if observer else None
        uses_words = assets.head.lexical_weight or assets.head.ranker or assets.reranker
        self._lexicon = Lexicon(drafter.tokenizer) if uses_words else None
        decoder, head = load_head(drafter, assets.head, device.backend, assets.networks)
        keeps_features = partial(assets.keeps_features, settings)
        self._whole_prompt = WholePromptReader(decoder, head, device.chunk_tokens, keeps_features(False))
        self._windows = WindowReader(decoder, head, self._context, keeps_features(True), GPU_PASS_ROWS * device.is_gpu)
        self.heads = [head]
        self.sessions = Sessions(0 if assets.stage2 else settings.drafter_sessions)

    def score(self, task: Task, job: Job) -> Scores:
        started = time.perf_counter()
        with closing(PieceReader(task, job, self._embedder if self._assets.reranker else None)) as pieces:
            inquiry = self._read(task, job, pieces)
            if not np.isfinite(inquiry.window_mass).all():  # this also waits for the device
                return Scores(inquiry.window_mass)
            forward_ms = 1000 * (time.perf_counter() - started)
            scores = self._scores(job, inquiry, pieces, self._ask(job, inquiry))
            if self._observe and (probe := self._assets.request_probe):
                self._observe(inquiry, probe, partial(self._scores, job, inquiry, pieces), forward_ms)
        return replace(scores, forward_ms=forward_ms)

    def warm_up(self, prompt: Prompt, settings: Settings, job: Job) -> None:
        """Runs the kernels of `score`, but writes no trace."""
        query = Query((QueryWindow(Span(len(prompt) - 1, len(prompt)), 1),), (), False)
        task = Task(prompt, query, np.zeros(len(prompt), np.bool_), settings, 1)
        with closing(PieceReader(task, job, None)) as pieces:
            _ = self._read(task, job, pieces).window_mass

    def _read(self, task: Task, job: Job, pieces: PieceReader) -> Inquiry:
        length, assets = len(task.prompt), self._assets

        def meanwhile() -> None:
            thread = ThreadPoolExecutor(1, "meanwhile")
            thread.submit(task.meanwhile)
            thread.shutdown(wait=False)
            pieces.start()

        if assets.head.in_windows or length > self._context:
            session = self._windows.read(task.prompt, task.query, self.sessions, job, meanwhile)
        else:
            meanwhile()
            session = self._whole_prompt.read(task.prompt, task.query, self.sessions, job)
        outputs = [session.reading.probe_values(index) for index in range(len(assets.networks))]
        with job.aside():
            boundaries, logits = None, np.zeros(length, np.float32)
            if probe := assets.segment_probe:
                probabilities = probe.probabilities(outputs[0].reshape(-1, length))
                boundaries = Boundaries(probabilities[0], probabilities[-1], probe.rules)
            if assets.request_probe and assets.request_probe.network:
                logits = outputs[-1]
            return Inquiry(task, session, boundaries, logits)

    def _ask(self, job: Job, inquiry: Inquiry) -> Asked:
        settings, probe, stage2 = inquiry.task.settings, self._assets.request_probe, self._assets.stage2
        if ask := strategies(settings).ask:
            return ask(inquiry)
        if probe is None:
            return Asked()
        if settings.feature_trace:
            write_request_features(settings.feature_trace, inquiry)
        if settings.query_parser == "probe":
            with job.aside():
                asked = ask_by_sentences(inquiry) if inquiry.task.query.is_left_to_probe else Asked()
        else:
            asked = ask_by_runs(inquiry, probe, partial(stage2, inquiry) if stage2 else None)
            if settings.query_candidates or settings.query_pin:
                asked = RankedUnits(inquiry, settings).ask(asked)
        return replace(asked, details={"request_probe": asked.details})

    def _scores(self, job: Job, inquiry: Inquiry, pieces: PieceReader, asked: Asked) -> Scores:
        return replace(
            self._fused(job, inquiry, pieces, asked),
            reused_tokens=inquiry.session.reused_tokens,
            boundaries=inquiry.boundaries,
            pins=asked.pins,
            is_vague=asked.is_vague,
            details=asked.details,
        )

    def _fused(self, job: Job, inquiry: Inquiry, pieces: PieceReader, asked: Asked) -> Scores:
        """Most attention goes to pins, the first token above all. Words and meaning share out only what is left."""
        prompt, spec, reranker = inquiry.task.prompt, self._assets.head, self._assets.reranker
        questions, pinned = self._questions(job, inquiry, asked), with_pins(inquiry.task.pinned, asked.pins)
        with job.aside():
            material, weights = inquiry.keys & ~pinned, np.array([question.weight for question in questions])
            mass: Mass = (weights @ [question.attention for question in questions]) ** spec.sharpness
            mass /= mass.sum()
            if not self._lexicon or not material.any() or not np.isfinite(mass).all():
                return Scores(mass)
            if not (spec.ranker or reranker):
                if wording := [window.rows for window in asked.questions] or inquiry.task.query.wording:
                    by_words = self._lexicon.mass(prompt.tokens, wording, material)[material]
                    mass[material] += spec.lexical_weight * (by_words * mass[material].sum() - mass[material])
                return Scores(mass)
        embedded = pieces.within(material, texts_of(questions)) if reranker and self._embedder else None
        with job.aside():
            cuts = np.union1d(inquiry.segmenter.cuts(pinned), np.flatnonzero(np.diff(material)) + 1)
            fusion = Fusion(prompt, cuts, material, questions, self._lexicon.rarity, spec.ranker)
        reranking = Reranking(reranker, *embedded()) if reranker and embedded else None
        with job.aside():
            return fusion.scores(mass, reranking)

    def _questions(self, job: Job, inquiry: Inquiry, asked: Asked) -> list[Question]:
        prompt, in_parts = inquiry.task.prompt, self._assets.reranker is not None
        found = [
            Question.of(prompt, window, self._read_question(job, inquiry, window.rows, asked), most * in_parts)
            for window, most in zip(asked.questions, parts_allowed(asked.questions), strict=True)
        ]
        if in_parts and not found:
            found = questions_without_probe(inquiry, asked)
        return found or [Question(inquiry.mass(asked), text_of(prompt, inquiry.task.query.wording))]

    def _read_question(self, job: Job, inquiry: Inquiry, rows: Span, asked: Asked) -> Attend:
        """No question sees another, nor itself. The result holds until the next call."""
        visible = ~with_pins(~inquiry.keys, (window.rows for window in asked.questions))
        visible[0] = True
        reading = inquiry.session.reading
        if not inquiry.session.windows:
            return lambda part: reading.mass_of_rows(np.arange(*part), visible, False).astype(np.float64)
        slots = self._windows.read_question(job, inquiry.session, inquiry.task.prompt, rows)
        return lambda part: reading.mass(*slots_of(part, rows, slots), visible).astype(np.float64)
