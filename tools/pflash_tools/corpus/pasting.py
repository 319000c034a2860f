"""Messages in which a known request stands before, after or amid pasted material. Spans are bytes."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pflash.prompt.prompt import Span
from pflash_tools.corpus.composing import ALL_STYLES, choose_style, lay_out
from pflash_tools.corpus.records import DataSet, Passage, Question
from pflash_tools.corpus.structure import Structured, markdown_units

PLACES = ("after", "before", "amid")
_LABELS = ("Question: ", "Question: ", "Q: ", "Task: ", "My question: ", "Query: ", "Request: ", "Instruction: ")
_LONGEST_REQUEST = 400  # characters; a longer one usually carries its material inline
_BYTES_BEFORE, _BYTES_AFTER = (150, 400, 700, 1500), (60, 120, 300)


@dataclass(frozen=True)
class Pasted:
    text: bytes
    request: Span
    starts: tuple[int, ...]  # of the material's units, and of the request


def paste(material: bytes, starts: Sequence[int], request: str, at: int, separator: str = "\n\n") -> Pasted:
    """`at` is one of `starts`, or the material's length."""
    before, after, gap = material[:at].rstrip(), material[at:], separator.encode()
    opening = before + gap if before else b""
    span = Span(len(opening), len(opening) + len(request.encode()))
    text = opening + request.encode() + (gap + after if after else b"")
    shift = len(text) - len(material)
    return Pasted(text, span, tuple(sorted({span.begin, *(s + shift * (s >= at) for s in starts)})))


def place_of(place: str, material: bytes, starts: Sequence[int], chance: random.Random) -> int:
    inner = starts[max(1, len(starts) // 5) : len(starts) - len(starts) // 5]
    return 0 if place == "before" else chance.choice(inner) if place == "amid" and inner else len(material)


def pasted_requests(
    sets: Sequence[DataSet], others: Sequence[Structured], count: int, chance: random.Random
) -> Iterator[Pasted]:
    """Short ones, because the drafter is causal and reads in windows: only the text near a request matters to it."""
    questions = [question for data in sets for question in data.questions]
    asks = [[(q.question, "") for q in data.questions] + _short_requests(data) for data in sets]
    contexts = [r.context for data in sets for r in data.requests if r.context.strip()]
    with_questions = [data.questions for data in sets if data.questions]
    for _ in range(count):
        (index,) = chance.choices(range(len(sets)), [len(options) ** 0.25 for options in asks])
        request, context = chance.choice(asks[index])
        draw = chance.random()
        if context.strip() and draw < 0.7:
            material = markdown_units(context.strip())
        elif sets[index].questions and draw < 0.7:
            material = _passages_of(sets[index].questions, chance)
        elif questions and draw > 0.9:
            material = _answered_questions(chance.sample(questions, min(4, len(questions))), chance)
        elif with_questions and chance.random() < 0.6:
            material = _passages_of(chance.choice(with_questions), chance)
        else:
            material = markdown_units(chance.choice(contexts)) if contexts and draw < 0.5 else chance.choice(others)
        yield _near(material, _reworded(request, chance), chance)


def _short_requests(data: DataSet) -> list[tuple[str, str]]:
    """Those that come with material count twice, because they are what the probe is for."""
    short = [(r.request, r.context) for r in data.requests if len(r.request) <= _LONGEST_REQUEST]
    return short + [pair for pair in short if pair[1]]


def _passages_of(questions: Sequence[Question], chance: random.Random) -> Structured:
    passages: list[Passage] = []
    for question in chance.sample(questions, min(8, len(questions))):
        first = chance.randrange(len(question.passages))
        passages += question.passages[first : first + 40]
        if sum(len(passage.text) for passage in passages) > max(_BYTES_BEFORE):
            break
    document = lay_out(passages, choose_style(passages, ALL_STYLES, chance))
    return Structured.of(document.text, document.starts)


def _answered_questions(questions: Sequence[Question], chance: random.Random) -> Structured:
    """Material that itself asks questions."""
    form = chance.choice(["Q: {}\nA: {}", "### {}\n{}", "- {} {}", '"{}" she asked. {}', "Interviewer: {}\nGuest: {}"])
    entries = (form.format(q.question, " ".join(q.passages[q.gold[0]].text.split()[:25])) for q in questions)
    return markdown_units(chance.choice(["FAQ", "Common questions", "From the forum"]) + "\n" + "\n\n".join(entries))


def _reworded(request: str, chance: random.Random) -> str:
    draw = chance.random()
    if draw < 0.15:
        request = request.rstrip("?.")
    elif draw < 0.22:
        request = request.rstrip("?.").lower()
    elif draw < 0.4 and request[-1].isalnum():
        request = request[0].upper() + request[1:] + "?"
    return (chance.choice(_LABELS) if chance.random() < 0.2 else "") + (request or "?")


def _near(material: Structured, request: str, chance: random.Random) -> Pasted:
    text, starts, separator = material.text, list(material.starts) or [0], chance.choice(["\n\n"] * 4 + ["\n"])
    if chance.random() < 0.12:  # no separators at all
        text, separator = re.sub(rb"\s+", b" ", text), " "
        starts = [0, *(match.end() for match in re.finditer(rb"[.!?] ", text))]
    at = 0
    if chance.random() < 0.8:
        wanted = chance.choice(_BYTES_BEFORE)
        at = min([*starts[1:], len(text)], key=lambda start: abs(start - wanted))
    end = text.find(b" ", at + chance.choice(_BYTES_AFTER))
    text = text if end < 0 else text[:end]
    return paste(
        text, [start for start in starts if start < len(text)] if separator != " " else [], request, at, separator
    )
