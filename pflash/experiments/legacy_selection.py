"""Selection without a mode: both ends, anchors of the closing words, repeated tokens, and only then the scores."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pflash.compression.scoring.query import Query, QueryWindow, find_query
from pflash.compression.selection.scores import Mass
from pflash.compression.selection.segments import Cuts, grid_cuts
from pflash.compression.views.scene import Scene
from pflash.config.settings import Settings
from pflash.models.tokenizer import Tokens
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt, Span

CHUNK_TOKENS = 32
_FIRST_CHUNKS, _LAST_CHUNKS = 8, 24
_CLOSING_TOKENS, _PHRASE_TOKENS = 96, 4
_REPEATS = range(4, 33)


def find_legacy_query(prompt: Prompt, settings: Settings) -> Query:
    """Real attention is causal, so after a tool result only the prompt's end can see all that may be dropped."""
    query = find_query(prompt, replace(settings, query_parser="latest_user", history_queries=0))
    if not query.open_suffix:
        return query
    return Query((QueryWindow(Span(max(0, len(prompt) - settings.query_tokens), len(prompt)), 1),), query.pins, False)


def keep_tokens(scene: Scene, ratio: float) -> tuple[Cuts, Mask]:
    tokens = scene.prompt.tokens
    return grid_cuts(len(tokens), CHUNK_TOKENS), choose_legacy(tokens, scene.mass, ratio, scene.settings)


def choose_legacy(tokens: Tokens, mass: Mass, ratio: float, settings: Settings) -> Mask:
    """Per token. Anchors may exceed the ratio."""
    cuts = grid_cuts(len(tokens), CHUNK_TOKENS)
    count = len(cuts) - 1
    wanted = max(1, int(count * ratio))
    first, last = _FIRST_CHUNKS, _LAST_CHUNKS
    if wanted <= first + last:
        ends = max(1, wanted - 1)
        first, last = ends // 4, ends - ends // 4
    kept = np.zeros(count, np.bool_)
    kept[:first] = kept[-last:] = True

    radius, hits = (2, 8) if count < 1024 else (4, 16) if count < 2048 else (8, 32)
    radius = radius if settings.anchor_radius is None else settings.anchor_radius
    for chunk in _anchor_chunks(tokens, hits if settings.anchor_hits is None else settings.anchor_hits):
        kept[max(0, chunk - radius) : chunk + radius + 1] = True

    by_score = np.argsort(-np.add.reduceat(mass, cuts[:-1]) / np.diff(cuts), kind="stable")
    queue = np.concatenate([_repeated_token_chunks(tokens), by_score])
    queue = queue[np.sort(np.unique(queue, return_index=True)[1])]
    kept[queue[~kept[queue]][: max(0, wanted - int(kept.sum()))]] = True
    return np.repeat(kept, np.diff(cuts))


def _anchor_chunks(tokens: Tokens, most_hits: int) -> Iterator[int]:
    if len(tokens) < _CLOSING_TOKENS + _PHRASE_TOKENS:
        return
    phrases = sliding_window_view(tokens[:-_CLOSING_TOKENS], _PHRASE_TOKENS)
    for phrase in sliding_window_view(tokens[-_CLOSING_TOKENS:], _PHRASE_TOKENS):
        places = np.flatnonzero(tokens[: len(phrases)] == phrase[0])
        places = places[(phrases[places] == phrase).all(axis=1)]
        if len(places) <= most_hits:
            yield from (places // CHUNK_TOKENS).tolist()


def _repeated_token_chunks(tokens: Tokens) -> NDArray[np.int64]:
    """The most frequent token's first; of equally frequent ones, the lower id's."""
    before = tokens[:-_CLOSING_TOKENS]
    counts = np.bincount(before)[before]
    places = np.flatnonzero((counts >= _REPEATS.start) & (counts < _REPEATS.stop))
    return places[np.lexsort((places, before[places], -counts[places]))] // CHUNK_TOKENS
