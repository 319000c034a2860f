"""Runs the drafter over a prompt and returns each token's share of the query's attention."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.cancellation import Cancellation
from pflash.errors import CompressionError
from pflash.models.devices import Device
from pflash.models.model_file import ModelFile
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt
from pflash.scoring.heads import HeadSpec, choose_head, load_head
from pflash.scoring.lexical import Lexicon
from pflash.scoring.query import Query
from pflash.scoring.sessions import Session, Sessions
from pflash.scoring.whole_prompt import WholePromptReader
from pflash.scoring.windows import WindowReader


@dataclass(frozen=True)
class Scores:
    mass: NDArray[np.float64]  # per drafter token; sums to 1
    reused_tokens: int = 0  # that an earlier request had read


class Scorer:
    def __init__(self, drafter: ModelFile, device: Device, spec: HeadSpec | None = None, sessions: int = 0) -> None:
        self.tokenizer = drafter.tokenizer
        self.spec = spec or choose_head(drafter)
        self._lexicon = Lexicon(drafter.tokenizer)
        self._context = drafter.shape.context
        decoder, head = load_head(drafter, self.spec, device.backend)
        self._whole_prompt = WholePromptReader(decoder, head, device.chunk_tokens)
        self._windows = WindowReader(decoder, head, self._context)
        self._sessions = Sessions(sessions)

    def score(self, prompt: Prompt, query: Query, pinned: Mask, cancellation: Cancellation) -> Scores:
        reader = self._windows if self.spec.in_windows or len(prompt) > self._context else self._whole_prompt
        for _attempt in range(2):
            try:
                scores = self._scores(reader.read(prompt, query, self._sessions, cancellation), query, pinned)
                if np.isfinite(scores.mass).all():
                    return scores
                failure = "nonfinite_scores", "the drafter's attention is not finite"
            except _native.NativeError as error:
                failure = "compress_failed", str(error)
            self.forget()  # the sessions may be spoilt, or hold the memory that was missing
        raise CompressionError(*failure)

    def forget(self) -> None:
        self._sessions.recent.clear()

    def _scores(self, session: Session, query: Query, pinned: Mask) -> Scores:
        main = query.windows[0].rows
        keys = np.ones(len(session.tokens), np.bool_)
        keys[main.begin : main.end if query.open_suffix else None] = False
        mass = np.zeros(len(keys))
        for window, slots in zip(query.windows, session.query_slots, strict=True):
            visible = keys.copy()
            visible[window.rows.begin : window.rows.end] = False
            mass += window.weight * session.reading.mass(*slots, visible)
        mass **= self.spec.sharpness
        mass /= mass.sum()
        # Most attention goes to pins, the first token above all. Words share out only what is left.
        if query.wording and (material := keys & ~pinned).any():
            by_words = self._lexicon.mass(session.tokens, query.wording, material)[material] * mass[material].sum()
            mass[material] += self.spec.lexical_weight * (by_words - mass[material])
        return Scores(mass, session.reused_tokens)
