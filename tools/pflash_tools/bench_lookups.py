"""Random weights and random text show no evidence, so they would be served whole. Here every stage does its work, and
then its verdict is replaced by that of a lookup whose answer was found."""

from dataclasses import replace
from typing import Any

import numpy as np

from luce_server.assembly import open_service
from luce_server.service import Service
from pflash.compression.judging.classifier import Embed
from pflash.compression.judging.judge import judge
from pflash.compression.judging.judgement import Judgement
from pflash.compression.meter import Scoring
from pflash.compression.pipeline import Pipeline
from pflash.compression.scoring.inquiry import Task
from pflash.compression.selection.scores import Scores
from pflash.config.settings import Settings
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Span
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.memory import tune_memory

_PASSAGES, _PASSAGE_TOKENS = 6, 48


def open_lookup_service(model: str, settings: Settings) -> Service:
    """Every request gets just the keep ratio."""
    never_wider = settings.user_set | {"fallback_spread", "adaptive_budget"}
    settings = replace(settings, fallback_spread=None, adaptive_budget=False, user_set=never_wider)
    service = open_service(model, settings, lookup_pipeline)
    tune_memory()
    return service


def lookup_pipeline(renderer: Renderer, scorer: Scoring | None, *rest: Any) -> Pipeline:
    """The request is the last line of the last message."""
    return Pipeline(renderer, _Confident(scorer) if scorer else None, *rest, judge=_as_lookup)  # type: ignore[misc]


def _as_lookup(chat: Chat, embed: Embed | None) -> Judgement:
    judge(chat, embed)
    return Judgement("passages", 1.0, "request", chat.messages[-1].text.rpartition("\n")[2])


class _Confident:
    def __init__(self, scorer: Scoring) -> None:
        self._scorer, self.tokenizer, self.spec = scorer, scorer.tokenizer, scorer.spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scorer, name)

    def forget(self) -> None:
        self._scorer.forget()

    def score(self, task: Task, cancellation: Cancellation) -> Scores:
        scores, rows = self._scorer.score(task, cancellation), np.flatnonzero(~task.pinned)
        if not task.settings.safeguards:
            return scores
        begins = rows[: -_PASSAGE_TOKENS : len(rows) // _PASSAGES + 1].tolist()
        evidence = scores.evidence or tuple(Span(begin, begin + _PASSAGE_TOKENS) for begin in begins)
        return replace(scores, evidence=evidence, is_confident=True, wanted_share=0, needed_part=1)
