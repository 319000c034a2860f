"""Packs passages into long documents that several questions share. Spans are bytes."""

import random
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pflash.models.tokenizer import Tokenizer
from pflash.prompt.prompt import Span
from pflash_tools.corpus.records import Passage, Question


class Style(NamedTuple):
    before: str
    after: str
    separator: str


PLAIN_STYLES = (
    Style("{title}\n", "", "\n\n"),
    Style("Document [{number}] (Title: {title}) ", "", "\n"),
    Style("## {title}\n\n", "", "\n\n"),
    Style("Title: {title}\n", "", "\n\n"),
)
ALL_STYLES = (
    *PLAIN_STYLES,
    Style("", "", "\n\n"),
    Style("{title}: ", "", "\n"),
    Style("{title}: ", "", "\n\n"),
    Style("# {title}\n", "", "\n\n"),
    Style("[{number}] {title}\n", "", "\n\n"),
    Style('<source name="{title}">\n', "\n</source>", "\n"),
    Style("Passage {number}:\n{title}\n", "", "\n\n"),
    Style("### {title}\n", "\n\n---", "\n\n"),
)
_DIALOGUE_STYLES = (Style("{title}: ", "", "\n"), Style("{title}: ", "", "\n\n"))
_DIALOGUE_BYTES = 80  # the median passage of a transcript is shorter


@dataclass(frozen=True)
class Ask:
    question: str
    answers: tuple[str, ...]
    gold: tuple[int, ...]  # passages of the document


@dataclass(frozen=True)
class Document:
    text: bytes
    starts: tuple[int, ...]  # of each passage, with its title
    bodies: tuple[Span, ...]  # each passage's own text
    asks: tuple[Ask, ...]
    is_dialogue: bool = False


def lay_out(passages: Sequence[Passage], style: Style, asks: Sequence[Ask] = ()) -> Document:
    text, starts, bodies = b"", [], []
    for number, passage in enumerate(passages, start=1):
        text += style.separator.encode() if text else b""
        starts.append(len(text))
        text += style.before.format(title=passage.title, number=number).encode() if passage.title else b""
        bodies.append(Span(len(text), len(text) + len(passage.text.encode())))
        text += (passage.text + (style.after if passage.title else "")).encode()
    return Document(text, tuple(starts), tuple(bodies), tuple(asks), style in _DIALOGUE_STYLES and _talks(passages))


def choose_style(passages: Sequence[Passage], styles: Sequence[Style], chance: random.Random) -> Style:
    return chance.choice(_DIALOGUE_STYLES if _talks(passages) else styles)


def _talks(passages: Sequence[Passage]) -> bool:
    return _is_one_text(passages) and statistics.median(len(passage.text) for passage in passages) < _DIALOGUE_BYTES


def _is_one_text(passages: Sequence[Passage]) -> bool:
    """The sections of a story and the turns of a meeting repeat their titles. Search results do not."""
    return 2 * len({passage.title for passage in passages}) <= len(passages)


@dataclass(frozen=True)
class _Source:
    passages: tuple[Passage, ...]
    questions: list[Question]


class Composer:
    def __init__(self, tokenizer: Tokenizer, tokens: int, styles: Sequence[Style], seed: str) -> None:
        self._tokens, self._styles, self._chance = tokens, styles, random.Random(seed)
        self._count = cache(lambda text: len(tokenizer.encode(text)[0]))

    def documents(self, questions: Sequence[Question], per_document: int) -> Iterator[Document]:
        """Each question is asked once. The other questions' passages fill a document up to its length."""
        grouped: dict[tuple[Passage, ...], list[Question]] = {}
        for question in self._chance.sample(questions, len(questions)):
            grouped.setdefault(question.passages, []).append(question)
        waiting = deque(_Source(*item) for item in grouped.items())
        while waiting:
            style = choose_style(waiting[0].passages, self._styles, self._chance)
            yield self._document(waiting, list(grouped), per_document, style)

    def _document(
        self, waiting: deque[_Source], fillers: list[tuple[Passage, ...]], per_document: int, style: Style
    ) -> Document:
        room, used = self._tokens, set()
        runs: list[list[tuple[Passage, list[int]]]] = []  # each passage with the questions that it is gold for
        asked: list[Question] = []

        def add(passages: tuple[Passage, ...], part: range, questions: list[Question]) -> None:
            nonlocal room
            numbered = list(enumerate(questions, len(asked)))
            run = [(passages[at], [n for n, question in numbered if at in question.gold]) for at in part]
            runs.extend([run] if _is_one_text(passages) else [[item] for item in run])
            room -= sum(self._size(passages[at], style) for at in part)
            used.add(passages)
            asked.extend(questions)

        while waiting and len(asked) < per_document and waiting[0].passages not in used:
            source = waiting[0]
            if asked and sum(self._size(passage, style) for passage in source.passages) > room:
                break
            waiting.popleft()
            part = self._around(source.passages, source.questions[0].gold, room, style)
            inside = [q for q in source.questions if all(at in part for at in q.gold)][: per_document - len(asked)]
            add(source.passages, part, inside)
            if left := [question for question in source.questions if all(question is not q for q in inside)]:
                waiting.append(_Source(source.passages, left))

        for passages in self._chance.sample(fillers, len(fillers)):
            if passages not in used:
                if self._size(passages[0], style) > room:
                    break
                add(passages, self._around(passages, (0,), room, style), [])

        self._chance.shuffle(runs)
        placed = [item for run in runs for item in run]
        asks = [
            Ask(question.question, question.answers, tuple(at for at, (_, of) in enumerate(placed) if number in of))
            for number, question in enumerate(asked)
        ]
        return lay_out([passage for passage, _ in placed], style, asks)

    def _around(self, passages: Sequence[Passage], gold: Sequence[int], room: int, style: Style) -> range:
        """As many neighbouring passages as fit, with the gold ones at a random place among them."""
        begin, end, leftward = min(gold), max(gold) + 1, self._chance.random()
        room -= sum(self._size(passage, style) for passage in passages[begin:end])
        while begin or end < len(passages):
            goes_left = begin and (end == len(passages) or self._chance.random() < leftward)
            room -= self._size(passages[begin - 1 if goes_left else end], style)
            if room < 0:
                break
            begin, end = (begin - 1, end) if goes_left else (begin, end + 1)
        return range(begin, end)

    def _size(self, passage: Passage, style: Style) -> int:
        frame = style.before.format(title=passage.title, number=10) + "x" + style.after if passage.title else "x"
        return self._count(passage.text) + self._count(frame + style.separator + "x") - 2
