"""The drafter reads independent windows, so time is linear and its working memory flat. Keys are reused by content."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.scoring.query import Query
from pflash.compression.scoring.sessions import Session, Sessions
from pflash.engine.scheduler import Job
from pflash.models.tokenizer import Tokens
from pflash.prompt.prompt import Prompt, Span

_WINDOW_TOKENS = 1024
OVERLAP = 16  # a window's first few tokens attract attention for being first, so they are read but not scored
# One window cannot keep a GPU busy, so there they share passes. Its library chooses the order of sums by a product's
# shape, so every such pass is filled to the same rows: then keys that were kept are those that a new reading gives.
GPU_PASS_ROWS, MOST_WINDOWS = 8192, 16
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


def window_size(context: int) -> int:
    return max(1, min(_WINDOW_TOKENS, context - 1 - OVERLAP))


def windows_of(tokens: Tokens, rows: Span, size: int) -> list[Span]:
    """Each has from half of `size` to all of it, and ends where a hash of the tokens is lowest. So after an edit or
    an inserted question the cuts soon fall on the same text again."""
    cuts, places = [rows.begin], np.arange(*rows)
    hashes = np.zeros(rows.size, np.uint64)
    for back, mixer in enumerate(_MIXERS):
        hashes += (tokens.take(places - back, mode="wrap").astype(np.uint64) + 1) * mixer
    while rows.end - cuts[-1] > size:
        last = cuts[-1] + size
        cuts.append(last - int(hashes[last - size // 2 - rows.begin : last + 1 - rows.begin][::-1].argmin()))
    return [Span(*pair) for pair in pairwise([*cuts, rows.end])]


class _KeyPass(NamedTuple):
    texts: list[Tokens]
    key_slots: NDArray[np.int32]
    query_slots: NDArray[np.int32]
    windows: dict[bytes, int]  # as a session has them


class WindowReader:
    def __init__(
        self, decoder: _native.Decoder, head: _native.Head, context: int, keeps_features: bool, pass_rows: int
    ) -> None:
        """With no `pass_rows`, each window has a pass to itself."""
        self._decoder, self._head, self._keeps_features = decoder, head, keeps_features
        self._size, self._pass_rows = window_size(context), pass_rows

    def read(
        self, prompt: Prompt, query: Query, sessions: Sessions, job: Job, meanwhile: Callable[[], object]
    ) -> Session:
        ends = accumulate((window.rows.size for window in query.windows), initial=0)
        slots = [Span(*pair) for pair in pairwise(ends)]
        spare = _WINDOW_TOKENS * query.is_left_to_probe
        with job.aside():
            windows = [(rows, with_lead_in(prompt, rows, OVERLAP)) for rows in self._key_windows(prompt)]
        reading = sessions.new_reading(self._head, len(prompt), slots[-1].end + spare, self._keeps_features)
        session = Session(reading, prompt.tokens, slots)

        unread = self._reuse_keys(session, windows, sessions)
        job.tokens_left = len(prompt) - session.reused_tokens
        passes = list(map(self._key_pass, self._passes(unread)))
        meanwhile()
        for each in passes:
            job.cancellation.check()
            feeds = [_native.Feed(self._decoder.new_sequence(), tokens) for tokens in each.texts]
            session.read(job, feeds, each.key_slots, each.query_slots, at_once=self._pass_rows > 0)
            session.windows |= each.windows
            del feeds  # or their pages would be held beside those of the next pass
        for window, span in zip(query.windows, slots, strict=True):
            job.cancellation.check()
            self._read_queries(job, session, with_lead_in(prompt, window.rows, min(window.lead_in, self._size)), span)
        return session

    def read_question(self, job: Job, session: Session, prompt: Prompt, rows: Span) -> Span:
        """Reads what the probe found once more, without the material around it. Returns its query slots, which the
        next call overwrites."""
        rows = Span(max(rows.begin, rows.end - self._size), rows.end)
        slots = Span(session.query_slots[-1].end, session.query_slots[-1].end + rows.size)
        self._read_queries(job, session, with_lead_in(prompt, rows, 0), slots)
        return slots

    def _key_windows(self, prompt: Prompt) -> list[Span]:
        """They start afresh with each long message, so that they are the same wherever it stands."""
        contents = (prompt.token_span(span.content) for span in prompt.rendering.spans)
        anchors = sorted({0, *(rows.begin for rows in contents if rows.size > self._size), len(prompt)})
        return [rows for pair in pairwise(anchors) for rows in windows_of(prompt.tokens, Span(*pair), self._size)]

    def _reuse_keys(
        self, session: Session, windows: list[tuple[Span, Tokens]], sessions: Sessions
    ) -> list[tuple[Span, Tokens]]:
        """Returns the windows that are left to read."""
        unread = []
        for rows, tokens in windows:
            content = _content(rows, tokens)
            if source := next((other for other in sessions.recent if content in other.windows), None):
                session.reading.copy_keys(source.reading, source.windows[content], rows.begin, rows.size)
                session.windows[content] = rows.begin
                session.reused_tokens += rows.size
            else:
                unread.append((rows, tokens))
        covered = (old for old in sessions.recent if 2 * len(old.windows.keys() & session.windows) > len(old.windows))
        sessions.add(session, in_place_of=next(covered, None))
        return unread

    def _passes(self, windows: list[tuple[Span, Tokens]]) -> Iterator[list[tuple[Span, Tokens]]]:
        batch: list[tuple[Span, Tokens]] = []
        for window in windows:
            is_full = sum(len(tokens) for _, tokens in [*batch, window]) > self._pass_rows
            if batch and (is_full or len(batch) == MOST_WINDOWS):
                yield batch
                batch = []
            batch.append(window)
        if batch:
            yield batch

    def _key_pass(self, windows: list[tuple[Span, Tokens]]) -> _KeyPass:
        texts = filled([tokens for _, tokens in windows], self._pass_rows)
        slots = np.full(sum(map(len, texts)), -1, np.int32)
        for (rows, _), end in zip(windows, accumulate(map(len, texts)), strict=False):
            slots[end - rows.size : end] = np.arange(*rows)
        known = {_content(rows, tokens): rows.begin for rows, tokens in windows}
        return _KeyPass(texts, slots, np.full_like(slots, -1), known)

    def _read_queries(self, job: Job, session: Session, tokens: Tokens, span: Span) -> None:
        """In a pass of their own, whose shape then depends on nothing else."""
        slots = np.full(len(tokens), -1, np.int32)
        slots[-span.size :] = np.arange(*span)
        feeds = [_native.Feed(self._decoder.new_sequence(), tokens)]
        session.read(job, feeds, np.full_like(slots, -1), slots, at_once=self._pass_rows > 0)


def filled(texts: list[Tokens], rows: int) -> list[Tokens]:
    """With windows of no use after them, up to so many rows in all."""
    spare = rows - sum(map(len, texts))
    return texts + [np.zeros(min(_WINDOW_TOKENS, spare - at), np.int32) for at in range(0, spare, _WINDOW_TOKENS)]


def with_lead_in(prompt: Prompt, rows: Span, lead_in: int) -> Tokens:
    """A sequence's first token soaks up attention, whatever it is, so the prompt's own first token leads."""
    start = max(0, rows.begin - lead_in)
    return np.concatenate([prompt.tokens[: min(start, 1)], prompt.tokens[start : rows.end]])


def _content(rows: Span, tokens: Tokens) -> bytes:
    return np.append(tokens, np.int32(rows.size)).tobytes()
