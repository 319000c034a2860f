"""The drafter reads independent windows, so time is linear and its working memory flat. Keys are reused by content."""

from itertools import accumulate, pairwise

import numpy as np

from pflash import _native
from pflash.cancellation import Cancellation
from pflash.models.tokenizer import Tokens
from pflash.prompt.prompt import Prompt, Span
from pflash.scoring.query import Query
from pflash.scoring.sessions import Session, Sessions

_WINDOW_TOKENS = 1024
_OVERLAP = 16  # a window's first few tokens attract attention for being first, so they are read but not scored


class WindowReader:
    def __init__(self, decoder: _native.Decoder, head: _native.Head, context: int, keeps_features: bool) -> None:
        self._decoder, self._head, self._keeps_features = decoder, head, keeps_features
        self._size = max(1, min(_WINDOW_TOKENS, context - 1 - _OVERLAP))

    def read(self, prompt: Prompt, query: Query, sessions: Sessions, cancellation: Cancellation) -> Session:
        ends = accumulate((window.rows.size for window in query.windows), initial=0)
        slots = [Span(*pair) for pair in pairwise(ends)]
        session = Session(
            _native.Reading(self._head, len(prompt), slots[-1].end, self._keeps_features), prompt.tokens, slots
        )
        windows = [(rows, _with_lead_in(prompt, rows, _OVERLAP)) for rows in self._key_windows(prompt)]

        for rows, tokens in self._reuse_keys(session, windows, sessions):
            cancellation.check()
            self._read_apart(session, tokens, keys=rows)
            session.windows[_content(rows, tokens)] = rows.begin
        for window, span in zip(query.windows, slots, strict=True):
            cancellation.check()
            self._read_apart(session, _with_lead_in(prompt, window.rows, min(window.lead_in, self._size)), queries=span)
        return session

    def _key_windows(self, prompt: Prompt) -> list[Span]:
        """The grid starts afresh with each long message, so that its windows are the same wherever it stands."""
        contents = (prompt.token_span(turn.content) for turn in prompt.rendering.turns)
        anchors = sorted({0, *(rows.begin for rows in contents if rows.size > self._size), len(prompt)})
        cuts = [cut for begin, end in pairwise(anchors) for cut in range(begin, end, self._size)]
        return [Span(*pair) for pair in pairwise([*cuts, len(prompt)])]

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

    def _read_apart(
        self, session: Session, tokens: Tokens, keys: Span | None = None, queries: Span | None = None
    ) -> None:
        """Each window has a pass to itself: in a batch, its last bits would depend on the batch's size."""
        slots = np.full((2, len(tokens)), -1, np.int32)
        for side, span in zip(slots, (keys, queries), strict=True):
            if span:
                side[-span.size :] = np.arange(*span)
        session.reading.read([_native.Feed(self._decoder.new_sequence(), tokens)], slots[0], slots[1])


def _with_lead_in(prompt: Prompt, rows: Span, lead_in: int) -> Tokens:
    """A sequence's first token soaks up attention, whatever it is, so the prompt's own first token leads."""
    start = max(0, rows.begin - lead_in)
    return np.concatenate([prompt.tokens[: min(start, 1)], prompt.tokens[start : rows.end]])


def _content(rows: Span, tokens: Tokens) -> bytes:
    return np.append(tokens, np.int32(rows.size)).tobytes()
