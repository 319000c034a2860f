"""Labelled sentences: the model-labelled requests in `requests/`, their variants, and what public sets add."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from string import ascii_lowercase
from typing import NamedTuple

from pflash.compression.calibration.lookups import standard_modules
from pflash.compression.judging.sentences import split_sentences
from pflash_tools.corpus.records import DataSet, Question

JOBS = ("work", "everything")

_FOLDER = Path(__file__).parent / "requests"
_HEADING = re.compile(r"\[(\w+) (\w+)\]")
_SLOT = re.compile(r"\{([a-z]+)\}")
_ASKING = ("passages", *JOBS)
_FILLINGS = 3  # of a line with slots
_FROM_EACH_SET = {"passages": 2000, "everything": 200, "other": 2500}
_LONGEST = 400  # characters, as many as the judge reads of a sentence
_ITEM_MARKS = ("1. ", "2. ", "3. ", "1) ", "2) ", "- ", "* ")
_ENCIPHERED = 0.05  # of the lines
_RARE = ("small_talk", "follow_up", "pointer", "standing")  # these labels get more variants
# Public sets say where an answer is, not what must be read to be sure of it. These words leave that in doubt.
_DOUBTFUL = re.compile(
    r"\b(most|least|\w{3,}est|all|every|each|list|total|times|some|main|key|are the|were the)\b|^write", re.IGNORECASE
)
# "Where did he go?" has as many answers as the text cares to give, and an age is worked out from two dates.
_OPEN = re.compile(r"^(who|what|where|how) (did|does|do|will)( \S+){2,4}$|\bhow old\b", re.IGNORECASE)
_FACT = re.compile(r"(^|, (tell me )?)(when|who|where|(in )?(what|which) (year|city)|how (old|long))\b", re.IGNORECASE)
_WHOLE = re.compile(
    r"\b(summar[iy]\w*|discuss\w*|said|think|rewrite|translate|classify|convert|list|extract all)\b", re.IGNORECASE
)


class Example(NamedTuple):
    text: str
    label: str
    language: str
    wording: str  # the line that it was made from
    is_variant: bool = False
    is_public: bool = False


def written_examples() -> list[Example]:
    """A file is a language. `[LABEL TOPIC]` heads its requests, and `[slot NAME]` what may stand for `{NAME}`."""
    return [example for path in sorted(_FOLDER.glob("*.txt")) for example in _language(path)]


def public_examples(sets: Sequence[DataSet]) -> list[Example]:
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for data in sets:
        for question in data.questions:
            if label := _question_label(question):
                found[label, data.name].append(_as_typed(question.question))
            chance = random.Random(question.question)
            passage = chance.choice(question.passages)
            sentences = [text for text in split_sentences(passage.text) if not text.endswith("?")]
            chosen = chance.sample(sentences, min(3, len(sentences)))
            found["other", data.name] += [*chosen, *(_fragment(text, chance) for text in chosen[:1]), passage.title]
        for record in data.requests:
            found["other", data.name] += [text for text in split_sentences(record.context)[:2] if text[-1] != "?"]
            if record.context and len(split_sentences(record.request)) == 1:
                if _WHOLE.search(record.request):
                    found["everything", data.name].append(record.request)
                elif _FACT.search(record.request) and not _is_doubtful(record.request):
                    found["passages", data.name].append(record.request)
    # Python's library and manual are material that is full of imperatives.
    modules = random.Random(0).sample(standard_modules(), 40)
    found["other", "library"] = [text for path in modules for text in split_sentences(path.read_text("latin-1"))]
    found["other", "reference"] = [text for topic in topics.values() for text in split_sentences(topic)]
    return [
        Example(text, label, "en", text, is_public=True)
        for (label, _), texts in found.items()
        for text in _some([text for text in texts if 2 < len(text) < _LONGEST], _FROM_EACH_SET[label])
    ]


def _some(texts: list[str], count: int) -> list[str]:
    distinct = sorted(set(texts))
    return random.Random(0).sample(distinct, min(count, len(distinct)))


def _as_typed(question: str) -> str:
    """Half of the search queries get a capital and a question mark."""
    return f"{question.capitalize()}?" if question.islower() and question[-1] != "?" and len(question) % 2 else question


def _question_label(question: Question) -> str | None:
    if len(question.gold) > 2:
        return "everything"
    return None if _is_doubtful(question.question) else "passages"


def _is_doubtful(question: str) -> bool:
    return bool(_DOUBTFUL.search(question) or _OPEN.search(question))


def _language(path: Path) -> Iterator[Example]:
    sections: dict[tuple[str, ...], list[str]] = {}
    for line in filter(None, path.read_text("utf-8").splitlines()):
        if heading := _HEADING.fullmatch(line):
            lines = sections.setdefault(heading.groups(), [])
        else:
            lines.append(line)
    slots = {name: lines for (label, name), lines in sections.items() if label == "slot"}
    plain = [
        Example(text, label, path.stem, line, is_variant=number > 0)
        for (label, _), lines in sections.items()
        for line in (lines if label != "slot" else ())
        for number, text in enumerate(_filled(line, slots))
    ]
    yield from plain
    lookups = [example.text for example in plain if example.label == "passages"]
    for example in plain:
        if not example.is_variant:
            for text in _variants(example, slots, lookups):
                yield example._replace(text=text, is_variant=True)
            if example.text.isascii() and (chance := random.Random(example.wording)).random() < _ENCIPHERED:
                yield example._replace(text=_enciphered(example.text, chance), label="other", is_variant=True)


def _filled(line: str, slots: dict[str, list[str]]) -> list[str]:
    """The same topics and names fill the requests of every label, so that they say nothing of the need."""
    chance = random.Random(line)
    texts = (_SLOT.sub(lambda slot: chance.choice(slots[slot[1]]), line) for _ in range(_FILLINGS))
    return list(dict.fromkeys(texts))


def _variants(example: Example, slots: dict[str, list[str]], lookups: list[str]) -> Iterator[str]:
    chance, text = random.Random(example.text), example.text
    inner = text[0].lower() + text[1:]
    if chance.random() < 0.5:
        yield _mistyped(text.lower().strip("¿¡?!.。？ "), chance)
    if example.label in _RARE:
        bare = text.rstrip(".!。！")
        yield from (bare.lower(), bare[:1].upper() + bare[1:] + ("" if bare.endswith(("?", "？")) else "."))
    if example.label == "other" and len(text.encode()) > 40:
        yield _fragment(text, chance)
    if example.label not in _ASKING:
        return
    if chance.random() < 0.1:
        yield chance.choice(_ITEM_MARKS) + text
    if "before" in slots and chance.random() < 0.4:
        yield chance.choice(slots["before"]).format(inner)
    is_order = text.endswith(".") and not re.match(r"(I|My|The|In|It|There|We|You|Don|Based|Using|Out)\b", text)
    if "asking" in slots and is_order and chance.random() < 0.5:
        yield chance.choice(slots["asking"]).format(inner)
    if "joint" in slots and chance.random() < 0.3:  # beside a lookup, a request needs what it needs alone
        first, second = chance.sample([text, chance.choice(lookups)], 2)
        yield chance.choice(slots["joint"]).format(first.rstrip("?.。？ "), second[0].lower() + second[1:])


def _enciphered(text: str, chance: random.Random) -> str:
    """What the judge cannot read is no lookup and no idle remark. A few words of it must show that."""
    letters = str.maketrans(ascii_lowercase, "".join(chance.sample(ascii_lowercase, len(ascii_lowercase))))
    return " ".join(text.lower().translate(letters).split()[: chance.randint(2, 10)])


def _fragment(text: str, chance: random.Random) -> str:
    """As the ends of a paste are cut."""
    joint = " " * (" " in text)
    words = text.split() if joint else list(text)
    size = chance.randint(len(words) // 3, len(words)) or 1
    return joint.join(chance.choice([words[:size], words[-size:]]))


def _mistyped(text: str, chance: random.Random) -> str:
    if len(text) < 15 or chance.random() < 0.5:
        return text
    at = chance.randrange(1, len(text) - 2)
    return (
        text[:at]
        + chance.choice([text[at + 1] + text[at], text[at + 1], text[at] + text[at : at + 2]])
        + text[at + 2 :]
    )
