"""PFLASH_SELECT_QUERY_PARSER=probe: the lines and sentences that the request probe takes for the user's own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.inquiry import Asked, Inquiry, MessageRows, rows_of
from pflash.compression.scoring.prose import asks, edge_paragraphs
from pflash.compression.scoring.query import GUESS_WEIGHT, QueryWindow, holds
from pflash.compression.scoring.questions import ASIDE
from pflash.prompt.prompt import Prompt, Span

_LONGEST_LINE = 320  # bytes; a longer one is read as sentences
_UNBROKEN_BYTES, _RUN_LEVEL = 2000, 0.3
_CLOSING_TOKENS, _CLOSING_WEIGHT = 2, 0.4
_SURE = 0.5
_EDGE_GAIN, _EDGE_LEAST = 1.25, 0.2  # requests stand first or last more often than not, also in unknown languages
_MOST_QUESTIONS, _LEAST_WEIGHT = 3, 0.25
_SHORT_EDGE, _MOST_PINNED = 32, 512  # tokens


def scored_sentences(prompt: Prompt, content: Span, logits: Floats) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """[sentences, 2] in tokens, and how likely each is to be the request. `content` is bytes."""
    probabilities = 0.5 + 0.5 * np.tanh(logits.astype(np.float64) / 2)
    sentences = _sentences(prompt, content)
    if prompt.rendering.text.count(b"\n", *content) * _UNBROKEN_BYTES < content.size:
        sentences = np.array(
            [part for rows in sentences.tolist() for part in _split_at_run(Span(*rows), probabilities)]
        )
    totals, (begins, ends) = np.append(0, np.cumsum(probabilities)), sentences.T
    # The drafter is causal, so only the last tokens have seen all of a sentence.
    closing = (totals[ends] - totals[np.maximum(begins, ends - _CLOSING_TOKENS)]) / _CLOSING_TOKENS
    return sentences, (1 - _CLOSING_WEIGHT) * (totals[ends] - totals[begins]) / (
        ends - begins + 1
    ) + _CLOSING_WEIGHT * closing


def _sentences(prompt: Prompt, content: Span) -> NDArray[np.int64]:
    found = np.array(_native.lines_or_sentences(prompt.text_of(content), _LONGEST_LINE))
    begins, ends = content.begin + found if found.size else np.array([content]).T
    return np.stack([np.searchsorted(prompt.offsets, begins, "right") - 1, np.searchsorted(prompt.offsets, ends)], 1)


def _split_at_run(rows: Span, probabilities: NDArray[np.float64]) -> list[Span]:
    """In text without line breaks a request can run on into the material, so its likeliest stretch stands apart."""
    gains = np.append(0, np.cumsum(probabilities[slice(*rows)] - _RUN_LEVEL))
    end = int((gains - np.minimum.accumulate(gains)).argmax())
    begin = int(gains[: end + 1].argmin())
    inner = [rows.begin + at for at in (begin, end) if min(at, rows.size - at, end - begin) > _CLOSING_TOKENS]
    return [Span(*pair) for pair in pairwise([rows.begin, *inner, rows.end])]


@dataclass(frozen=True)
class _Found:
    questions: list[QueryWindow]  # the likeliest first
    pins: list[Span]  # the most needed first
    ranked_first: Span

    @property
    def is_sure(self) -> bool:
        return self.questions[0].weight >= _SURE**2


def ask_by_sentences(inquiry: Inquiry) -> Asked:
    task = inquiry.task
    users = [message for message in inquiry.messages if message.role == "user"][::-1]
    latest, *earlier = (_find(inquiry, message) for message in users)
    # A message that asks nothing, straight after one that does, is that one's material.
    if earlier and users[1].number + 1 == users[0].number and earlier[0].is_sure and not latest.is_sure:
        asking = earlier.pop(0)
        edges = [rows for rows in latest.pins if rows.size <= _SHORT_EDGE and set(rows) & set(users[0].rows)]
        latest = replace(asking, pins=asking.pins + edges)
    questions = latest.questions.copy()
    if any(holds(users[0].rows, window.rows) for window in task.query.windows[1:]):
        # The judge has found the request. Where the probe differs, it has mostly taken a question of the material.
        questions = [
            replace(it, weight=min(it.weight, GUESS_WEIGHT if at else ASIDE)) for at, it in enumerate(questions)
        ]
    for window in task.query.windows[1:]:
        same = [at for at, it in enumerate(questions) if holds(it.rows, window.rows)]
        if same:
            questions[same[0]] = replace(questions[same[0]], weight=window.weight)
        else:
            questions.append(window)
    wanted = latest.pins.copy()
    for age, found in enumerate(earlier, start=1):
        if found.is_sure:
            rows, weight = found.questions[0].rows, latest.questions[0].weight * 0.5**age
            wanted.append(rows)  # or it would be the best match for any question like it
            questions += [QueryWindow(rows, weight)] * (age <= task.settings.history_queries)

    pins, room = latest.pins[:1], min(_MOST_PINNED, (task.budget - inquiry.mandatory_tokens()) // 2)
    for span in list(dict.fromkeys(wanted))[1:]:
        if not task.pinned[slice(*span)].all() and len(rows_of([*pins, span])) <= room:
            pins.append(span)
    details = {
        "ranked_first": latest.ranked_first,
        "questions": [{"span": question.rows, "weight": question.weight} for question in questions],
        "pin": pins,
    }
    return Asked(pins=tuple(pins), questions=tuple(questions), details=details)


def _find(inquiry: Inquiry, message: MessageRows) -> _Found:
    prompt, settings = inquiry.task.prompt, inquiry.task.settings
    if message.rows.size <= settings.query_tokens:
        return _Found([QueryWindow(message.rows, 1)], [message.rows], message.rows)

    content = prompt.spans[message.number].content
    sentences, scores = scored_sentences(prompt, content, inquiry.logits)
    ranked_first = Span(*sentences[scores.argmax()].tolist())
    for edge in {0, len(scores) - 1}:
        is_question = asks(prompt.text_of(prompt.byte_span(Span(*sentences[edge])))[-4:])
        scores[edge] = min(1, max(scores[edge] * _EDGE_GAIN, _SURE if is_question else _EDGE_LEAST))

    requests = [
        (rows, score) for rows, score in _requests(sentences, scores) if score**2 >= _LEAST_WEIGHT * scores.max() ** 2
    ]
    questions = [
        QueryWindow(Span(max(rows.begin, rows.end - settings.query_tokens), rows.end), score**2)
        for rows, score in requests[:_MOST_QUESTIONS]
    ]
    guesses = 0 if settings.safeguards and settings.ratio_is_explicit else _MOST_QUESTIONS  # a ceiling pays for them
    likely = [rows for at, (rows, score) in enumerate(requests) if at < guesses or score >= _SURE]
    pins = [questions[0].rows, *likely]
    paragraphs = edge_paragraphs(prompt.text_of(content))
    for part, cap in zip(paragraphs, (settings.query_head_tokens, settings.query_tail_tokens), strict=True):
        rows = prompt.token_span(Span(content.begin + part.begin, content.begin + part.end))
        holds_request = any(rows.begin <= other.begin < rows.end for other in likely)
        if rows.size <= (cap if holds_request else _SHORT_EDGE):
            pins.append(rows)
    return _Found(questions, pins, ranked_first)


def _requests(sentences: NDArray[np.int64], scores: NDArray[np.float64]) -> Iterator[tuple[Span, float]]:
    """The best few, each with the neighbours that belong to it."""
    free = np.ones(len(scores), np.bool_)
    for best in np.argsort(-scores, kind="stable")[:16].tolist():
        if free[best]:
            first = last = best
            while first and free[first - 1] and scores[first - 1] >= _SURE:
                first -= 1
            while last + 1 < len(scores) and free[last + 1] and scores[last + 1] >= _SURE:
                last += 1
            free[first : last + 1] = False
            yield Span(int(sentences[first, 0]), int(sentences[last, 1])), float(scores[best])
