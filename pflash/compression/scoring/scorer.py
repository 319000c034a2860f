"""The drafter as the pipeline uses it: a way of scoring, tried again if it fails, and the memory that it holds."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pflash import _native
from pflash.compression.assets.loading import Assets
from pflash.compression.scoring.embedder import Embedder
from pflash.compression.scoring.head_scorer import HeadScorer
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.sessions import Sessions
from pflash.compression.selection.scores import Scores
from pflash.compression.strategies import strategies
from pflash.config.settings import Settings
from pflash.engine.limits import SHORT_TOKENS
from pflash.engine.scheduler import Job, Priority, Scheduler
from pflash.errors import CompressionError
from pflash.models.encoder.encoder import Encoder, Vectors
from pflash.models.model_file import ModelFile
from pflash.prompt.prompt import Prompt
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device


class Embed(Protocol):
    def __call__(self, texts: Sequence[str], cancellation: Cancellation) -> Vectors: ...


class Method(Protocol):
    heads: list[_native.Head]
    sessions: Sessions

    def score(self, task: Task, job: Job) -> Scores: ...


class Scorer:
    def __init__(self, drafter: ModelFile, device: Device, assets: Assets, settings: Settings) -> None:
        """`settings` decide what is loaded; a task's own may differ in everything else."""
        self.tokenizer, self.spec = drafter.tokenizer, assets.head
        self.embedder = Embedder(Encoder(assets.encoder, device)) if assets.encoder else None
        self.embed = self.embedding_by(Scheduler())
        method = strategies(settings).scoring_method or HeadScorer
        self._method: Method = method(drafter, device, assets, settings, self.embedder)
        self.heads = self._method.heads

    def warm_up(self, settings: Settings) -> None:
        """Loads a card's kernels and sizes its scratch memory, so that no request waits for either."""
        tokens = np.resize(self.tokenizer.encode("Ready.")[0], min(SHORT_TOKENS + 1, settings.max_raw_tokens))
        with Scheduler().job() as job:
            if isinstance(self._method, HeadScorer) and len(tokens) > 1:
                self._method.warm_up(Prompt.of_tokens(tokens.tolist(), self.tokenizer), settings, job)
            if self.embedder:
                self.embedder.embed(["Ready."], job, adapted=self.embed is not None)
        self.forget()

    def score(self, task: Task, cancellation: Cancellation) -> Scores:
        """Without letting anyone else use the device."""
        with Scheduler().job(cancellation=cancellation) as job:
            return self.score_as(job, task)

    def score_as(self, job: Job, task: Task) -> Scores:
        for _attempt in range(2):
            try:
                scores = self._method.score(task, job)
                if all(np.isfinite(mass).all() for mass in (scores.mass, scores.second_mass) if mass is not None):
                    return scores
                failure = "nonfinite_scores", "the drafter's attention is not finite"
            except _native.NativeError as error:
                failure = "compress_failed", str(error)
            self.forget()  # the sessions may be spoilt, or hold the memory that was missing
        raise CompressionError(*failure)

    def embedding_by(self, scheduler: Scheduler) -> Embed | None:
        """For the judge. Each call is a job of that scheduler. The encoder never leaves the device, so nothing is
        parked for it."""
        if not (embedder := self.embedder) or not embedder.encoder.model.adapter:
            return None

        def embed(texts: Sequence[str], cancellation: Cancellation) -> Vectors:
            tokens = sum(map(len, texts)) // 4
            try:
                with scheduler.job(Priority.of(tokens), tokens, cancellation) as job:
                    return embedder.embed(texts, job, adapted=True)
            except _native.NativeError as error:
                raise CompressionError("compress_failed", str(error)) from None

        return embed

    def tidy(self, settings: Settings) -> None:
        """Gives device memory back, and files what the encoder read. Call it after the reply, when nobody waits."""
        self._method.sessions.offload_idle(settings.offload_pinned)
        if self.embedder:
            self.embedder.file()
        for head in self.heads if settings.trim_pool else ():
            head.release_scratch()

    def offload_sessions(self, pinned: bool) -> None:
        self._method.sessions.offload_all(pinned)

    def forget(self) -> None:
        self._method.sessions.recent.clear()
        if self.embedder:
            self.embedder.forget()
