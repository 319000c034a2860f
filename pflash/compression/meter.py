"""Stands between one request and the models, and reports what the request cost."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from pflash.compression.assets.head import HeadSpec
from pflash.compression.judging.classifier import Embed
from pflash.compression.judging.judgement import Judgement
from pflash.compression.scoring.inquiry import Task
from pflash.compression.second_encoding import SecondEncoding
from pflash.compression.selection.scores import Scores
from pflash.compression.views.scene import Outcome, Scene, Served
from pflash.compression.views.view import View
from pflash.models.tokenizer import Tokenizer, Tokens, shared_length
from pflash.prompt.chat import Chat
from pflash.prompt.prompt import Prompt
from pflash.prompt.renderer import Renderer
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.side_process import SideProcess

Judge = Callable[[Chat, Embed | None], Judgement]


class Scoring(Protocol):
    """A drafter, or a recording of one."""

    tokenizer: Tokenizer
    spec: HeadSpec

    def score(self, task: Task, cancellation: Cancellation) -> Scores: ...
    def forget(self) -> None: ...


class Meter:
    """The `Models` of a scene."""

    def __init__(
        self,
        renderer: Renderer,
        scorer: Scoring,
        judge: Judge,
        second: SecondEncoding | None,
        restorable: Callable[[Tokens], int],
        cancellation: Cancellation,
        sides: Sequence[SideProcess],
    ) -> None:
        self.renderer, self.cancellation, self.sides = renderer, cancellation, sides
        self.scores: Scores | None = None
        self.judgement: Judgement | None = None
        self._judge = judge
        self.lookups: dict[int, int] = {}
        self._scorer, self._second, self._restorable = scorer, second, restorable
        self._costs = {"scorer_forward_ms": 0.0, "drafter_input_tokens": 0, "scorer_resume": 0, "scorer_new_tokens": 0}
        self._started = time.perf_counter()
        self._read_at: float | None = None  # when the drafter's last pass ended

    def for_drafter(self, prompt: Prompt) -> Prompt:
        if self._second:
            return self._second.of(prompt.rendering)
        return Prompt.of_text(prompt.rendering, self.renderer.tokenizer) if prompt.images else prompt

    def judge(self, chat: Chat) -> Judgement:
        embed = getattr(self._scorer, "embed", None)
        self.judgement = self._judge(chat, embed and (lambda texts: embed(texts, self.cancellation)))
        return self.judgement

    def score(self, task: Task) -> Scores:
        started = time.perf_counter()
        self.scores = scores = self._scorer.score(task, self.cancellation)
        forward_ms = scores.forward_ms or 1000 * (time.perf_counter() - started)
        self._read_at = started + forward_ms / 1000
        self._costs["scorer_forward_ms"] += forward_ms
        self._costs["drafter_input_tokens"] += len(task.prompt)
        self._costs["scorer_resume"] += scores.reused_tokens
        self._costs["scorer_new_tokens"] += len(task.prompt) - scores.reused_tokens
        return scores

    def restorable(self, tokens: Tokens) -> int:
        return self.lookups.setdefault(len(tokens), self._restorable(tokens))

    def report(self, scene: Scene, outcome: Outcome, parent: View | None) -> dict[str, Any]:
        report: dict[str, Any] = outcome.report | self._costs | {"compressed_tokens": len(outcome.served.prompt)}
        for key in report.keys() & {"unified", "view"}:
            report[key] = outcome.report[key] | _continuity(scene, outcome.served, parent)
        if self.judgement and "unified" in report and scene.settings.safeguards:
            report["unified"] |= {"judgement": self.judgement.report()}
        now = time.perf_counter()
        return report | {
            "compress_ms": 1000 * (now - self._started),
            "select_ms": 1000 * (now - (self._read_at or now)),
        }


def _continuity(scene: Scene, served: Served, parent: View | None) -> dict[str, Any]:
    """How the served prompt relates to the turn before."""
    reused = 0
    if parent:
        earlier = replace(scene.chat, messages=scene.chat.messages[: parent.length])
        before = scene.models.renderer.prompt(parent.apply(earlier))
        reused = min(shared_length(before.tokens, served.prompt.tokens), before.boundaries()[-1])
    counts = {"reused_tokens": reused, "new_tokens": len(served.prompt) - reused}
    return {"turn": len(served.view.turn_ends), "lineage": served.view.lineage or None} | counts
