"""The prompts of an evaluation: a document, and one question before, after or amid it. Spans are bytes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

from pflash.errors import RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.prompt import Span
from pflash_tools.corpus.composing import PLAIN_STYLES, Ask, Composer, Document
from pflash_tools.corpus.pasting import paste, place_of
from pflash_tools.corpus.records import DataSet, Passage, Question

_DIALOGUE_BYTES = 512  # single turns are too short for BM25, so it ranks runs of them


@dataclass(frozen=True)
class CasePlan:
    tokens: int
    questions: int  # a set
    documents: int | None  # a set
    per_document: int
    places: Sequence[str]
    seed: int


@dataclass(frozen=True)
class Case:
    set_name: str
    place: str
    text: bytes
    request: Span
    passages: tuple[Span, ...]  # with their titles
    gold: tuple[Span, ...]
    answers: tuple[str, ...]


def cases_of(data: DataSet, tokenizer: Tokenizer, plan: CasePlan) -> list[Case]:
    """Those that share a document are neighbours, so the caches help. A request's evidence is its context."""
    pasted = [(item.request, Passage(text=item.context)) for item in data.requests if item.context.strip()]
    questions = data.questions + [Question(question=text, passages=(context,), gold=(0,)) for text, context in pasted]
    if not questions:
        raise RequestError(f"{data.name} has no question, and no request with a context")
    composer = Composer(tokenizer, plan.tokens, PLAIN_STYLES, f"{data.name} {plan.seed}")
    chance, places = random.Random(plan.seed), cycle(plan.places)
    cases: list[Case] = []
    for document in islice(composer.documents(questions, plan.per_document), plan.documents):
        placed = sorted(
            zip(document.asks[: plan.questions - len(cases)], places, strict=False), key=lambda pair: pair[1]
        )
        cases += [_case(data.name, document, ask, place, chance) for ask, place in placed]
        if len(cases) == plan.questions:
            break
    return cases


def _case(name: str, document: Document, ask: Ask, place: str, chance: random.Random) -> Case:
    at = place_of(place, document.text, document.starts, chance)
    pasted = paste(document.text, document.starts, ask.question, at)
    shift = len(pasted.text) - len(document.text)
    bodies = (document.bodies[index] for index in ask.gold)
    gold = tuple(
        Span(begin + shift, end + shift) if begin >= at else Span(begin, end) for begin, end in bodies if end > begin
    )
    cuts = [0]
    for cut in (*pasted.starts, len(pasted.text)):
        is_edge = cut == len(pasted.text) or pasted.request.begin in (cuts[-1], cut)
        if cut > cuts[-1] and (is_edge or not document.is_dialogue or cut - cuts[-1] >= _DIALOGUE_BYTES):
            cuts.append(cut)
    passages = tuple(Span(*pair) for pair in pairwise(cuts) if pair[0] != pasted.request.begin)
    return Case(name, place, pasted.text, pasted.request, passages, gold, ask.answers)
