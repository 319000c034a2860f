"""Conversations whose last message asks something new, refers back to an earlier question, or is vague."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pflash_tools.corpus.records import Question

_REFERRING = (
    "Answer my earlier question again.",
    "Are you sure? Check the text once more.",
    "Go back to what I asked first.",
    "That is wrong. Try again.",
    "Can you give more detail on that?",
    "Where does it say so?",
    "Now answer the question above.",
    "Please quote the evidence for your answer.",
)
_VAGUE = (
    "Summarise all of this.",
    "What do you make of it?",
    "Anything else worth knowing?",
    "Give me an overview.",
    "What are the main points?",
    "Review the whole text.",
    "Tell me everything that matters here.",
    "Any thoughts?",
)
_REPLIES = ("I am not sure.", "Let me look at the text.", "The text does not make that clear.")
_PASSAGE_CHARACTERS = 400


@dataclass(frozen=True)
class FollowUp:
    messages: list[dict[str, str]]
    referred: str  # the earlier question, if the last message needs it
    is_vague: bool


def follow_ups(questions: Sequence[Question], count: int, chance: random.Random) -> Iterator[FollowUp]:
    for number in range(count):
        first, other = chance.choices(questions, k=2)
        parts = [item.passages[item.gold[0]].text[:_PASSAGE_CHARACTERS] for item in (first, other)]
        parts.insert(chance.randrange(3), first.question)
        last = (other.question, chance.choice(_REFERRING), other.question, chance.choice(_VAGUE))[number % 4]
        turns = zip(
            ("user", "assistant", "user"),
            ("\n\n".join(parts), chance.choice((*_REPLIES, *first.answers[:1])), last),
            strict=True,
        )
        messages = [{"role": role, "content": content} for role, content in turns]
        yield FollowUp(messages, first.question if last in _REFERRING else "", last in _VAGUE)
