"""Trains the reranker. It has to suit any drafter, so it sees attention of every quality, and none that was trained."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pflash.compression.assets.asset_file import RERANKER, Floats
from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.loading import Assets
from pflash.compression.assets.probes import SegmentProbe
from pflash.compression.assets.ranker import DIRECT_COLUMNS, MEANING_COLUMNS, Ranker
from pflash.compression.assets.reranker import Reranker, read_reranker
from pflash.compression.assets.writing import reranker_contents, write_asset
from pflash.compression.scoring.evidence import Evidence
from pflash.compression.scoring.lexical import Lexicon
from pflash.compression.scoring.meaning import Meaning
from pflash.compression.scoring.pieces import Spans, as_read, pieces_of
from pflash.compression.selection.scores import Mass
from pflash.models.encoder.encoder import Encoder
from pflash.prompt.pins import with_pins
from pflash.prompt.prompt import Span
from pflash.runtime.progress import progress
from pflash_tools.corpus.composing import Document
from pflash_tools.training.attention import AttentionHead
from pflash_tools.training.capture import Capture, Captured, Features
from pflash_tools.training.examples import Examples, held_out
from pflash_tools.training.fitting import floats
from pflash_tools.training.ranking import SMALL_TALK, Ranked, segment_cuts, survival, train_ranker
from pflash_tools.training.reranker_examples import as_if_translated, reranker_documents

_BLIND_SHARE = 0.12  # of questions get another's attention, as in a language that the drafter hardly knows
_MEANINGLESS_SHARE = 0.1  # get another's vector, as when all hangs on a name or a code that the encoder does not know
_POWERS = (0.8, 1.6)  # heads differ in how sharp they are
_TRANSLATION_NOISE = 0.25  # a translation's vector is near the original's, but not on it
_UNANSWERABLE = 2  # remarks a document, and as many questions about another
_JOINED, _JOINED_QUESTIONS = 6, 80  # documents that also make one long one
_STEP_SHARE = 0.4  # of a ranker's, if it starts from one
_VALIDATED_RATIO = 0.25
_LEAST_MARGIN = 0.05  # of an answer's cosine over chance
_GAP = b"\n\n"


class _Ask(NamedTuple):
    set_name: str
    text: str
    features: Features
    vector: Floats
    gold: tuple[Span, ...]  # bytes of the document


@dataclass(frozen=True)
class _Read:
    """A document after the drafter and the encoder have read it."""

    text: bytes
    captured: Captured
    pieces: Spans  # bytes of the document
    vectors: Floats
    asks: list[_Ask]


class RerankerData:
    def __init__(self, capture: Capture, start: HeadSpec, probe: SegmentProbe | None, encoder: Encoder) -> None:
        self._capture, self._probe, self._encoder, self._chance = capture, probe, encoder, random.Random(0)
        self._rarity = Lexicon(capture.drafter.tokenizer).rarity
        self._first = capture.prompt(b"Hello").tokens[0]
        features = capture.questions(self._first, SMALL_TALK)
        remarks = zip(SMALL_TALK, features, capture.vectors(encoder, SMALL_TALK), strict=True)
        self._small_talk = [_Ask("", *remark, ()) for remark in remarks]
        self.nearest: dict[bool, list[float]] = {False: [], True: []}  # cosines, by whether there was an answer
        self._head = AttentionHead(capture.drafter, start, np.concatenate(features), capture.sink(self._first))

    def read(self, name: str, document: Document) -> _Read:
        """Every second question is also asked as if it were translated."""
        capture, text, texts = self._capture, document.text, [ask.question for ask in document.asks]
        pieces = pieces_of(text, [Span(0, len(text))])
        vectors = capture.vectors(self._encoder, [*as_read(text, pieces), *texts])
        features, asks = capture.questions(self._first, texts), []
        for ask, rows, vector in zip(document.asks, features, vectors[len(pieces) :], strict=True):
            set_name = name if ask.gold[0] < len(document.starts) else "paraphrases"
            asks.append(_Ask(set_name, ask.question, rows, vector, tuple(document.bodies[at] for at in ask.gold)))

        ciphers = random.Random(text)
        translated = [as_if_translated(each, text, ciphers) for each in texts[::2]]
        for plain, each, rows in zip(asks[::2], translated, capture.questions(self._first, translated), strict=True):
            vector = self._with_noise(plain.vector, vectors[len(pieces) :])
            asks.append(_Ask(f"{plain.set_name}, translated", each, rows, vector, plain.gold))
        return _Read(text, capture.text(text), pieces, vectors[: len(pieces)], asks)

    def ranked(self, documents: Sequence[_Read]) -> Iterator[Ranked]:
        chance = self._chance
        for document in documents:
            others = [
                ask for other in documents if other.asks[0].set_name != document.asks[0].set_name for ask in other.asks
            ]
            others = [ask for ask in others if not ask.set_name.startswith("paraphrases")]
            idle = chance.sample(self._small_talk, _UNANSWERABLE) + chance.sample(
                others, min(len(others), _UNANSWERABLE)
            )
            asks = document.asks + [ask._replace(set_name=document.asks[0].set_name, gold=()) for ask in idle]
            yield from self._ranked(replace(document, asks=asks))
        count = len(documents) // _JOINED
        for first in range(count):
            yield from self._ranked(self._joined(documents[first::count]))

    def _joined(self, documents: Sequence[_Read]) -> _Read:
        """The drafter reads in windows, so a long text costs no second reading."""
        text = _GAP.join(document.text for document in documents)
        prompt = self._capture.prompt(text)
        content = prompt.rendering.spans[-1].content
        rows = prompt.token_span(content)
        places = np.maximum(prompt.offsets[slice(*rows)] - content.begin, 0)
        features, pieces, asks = [], [], list[_Ask]()
        for document, shift in zip(
            documents, accumulate((len(it.text + _GAP) for it in documents), initial=0), strict=False
        ):
            own = places[(shift <= places) & (places < shift + len(document.text + _GAP))] - shift
            read = document.captured
            features.append(read.features[np.minimum(read.tokens_at(own.tolist()), read.rows.size - 1)])
            pieces.append(document.pieces + shift)
            asks += [ask._replace(gold=_shifted(ask.gold, shift)) for ask in document.asks]
        asks = self._chance.sample(asks, min(len(asks), _JOINED_QUESTIONS))
        vectors = np.concatenate([document.vectors for document in documents])
        return _Read(text, Captured(prompt, rows, np.concatenate(features)), np.concatenate(pieces), vectors, asks)

    def _ranked(self, document: _Read) -> Iterator[Ranked]:
        """Each question over the probe's segments, and over those that follow the text."""
        chance, read, asks = self._chance, document.captured, document.asks
        with torch.no_grad():
            by_head = list(map(floats, self._head.by_head(read.features, [ask.features for ask in asks])))
        material = with_pins(np.zeros(len(read.prompt), np.bool_), [read.rows])
        wording = [ask.text.encode() for ask in asks]
        for probe in (self._probe, None):
            evidence = Evidence(read.prompt, segment_cuts(read, ~material, probe), material, wording, self._rarity)
            edges = evidence.edges - read.prompt.rendering.spans[-1].content.begin
            meaning = Meaning(edges, document.pieces, document.vectors)
            for number, ask in enumerate(asks):
                gold = np.zeros(len(edges), np.bool_)
                for begin, end in ask.gold:
                    gold |= (edges[:, 0] < end) & (edges[:, 1] > begin)
                heads = chance.choice(by_head) if chance.random() < _BLIND_SHARE else by_head[number]
                direct = evidence.direct(number, self._attention(heads, read.rows, len(material)))
                cosines = meaning.cosines(ask.vector)
                self.nearest[bool(ask.gold)].append(float(cosines.plain.max()))
                if chance.random() < _MEANINGLESS_SHARE:
                    cosines = meaning.cosines(chance.choice(asks).vector)
                yield Ranked(ask.set_name, evidence, number, meaning.beside(direct, cosines), gold)

    def _attention(self, by_head: Floats, rows: Span, length: int) -> Mass:
        """Of a few heads. The first are the drafter's best, and half of the choices are among those."""
        chance, mass = self._chance, np.zeros(length)
        options = range(len(by_head) if chance.random() < 0.5 else (len(by_head) + 1) // 2)
        chosen = chance.sample(options, chance.randint((len(options) + 2) // 3, len(options)))
        sharpened = by_head[chosen].mean(0, dtype=np.float64) ** chance.uniform(*_POWERS)
        mass[slice(*rows)] = sharpened / sharpened.sum()
        return mass

    def _with_noise(self, vector: Floats, others: Floats) -> Floats:
        plus, minus = (others[self._chance.randrange(len(others))] for _ in range(2))
        noise = _TRANSLATION_NOISE * (plus / np.linalg.norm(plus) - minus / np.linalg.norm(minus))
        return np.asarray(vector + noise * np.linalg.norm(vector), np.float32)


def _shifted(spans: Sequence[Span], shift: int) -> tuple[Span, ...]:
    return tuple(Span(begin + shift, end + shift) for begin, end in spans)


def train_reranker(examples: Examples, start: HeadSpec, assets: Assets, encoder: Encoder, folder: Path) -> None:
    """`assets` are the drafter's own, which give the segments and the weights to begin with."""
    capture, chance = examples.capture, random.Random(0)
    torch.manual_seed(0)
    probe = assets.segment_probe if max(assets.head.taps) == capture.block else None
    source = RerankerData(capture, start, probe, encoder)
    documents = list(reranker_documents(examples.sets, capture.drafter.tokenizer, examples.tokens, examples.scale))
    parts = held_out([source.read(*item) for item in progress(documents, "reading documents")])
    learned, unseen = (list(source.ranked(part)) for part in parts)
    first = assets.head.ranker and blind_to_meaning(assets.head.ranker)

    def steps(count: int) -> int:
        return examples.steps(round(count * _STEP_SHARE) if first else count)

    by_chance, of_answers = (float(np.median(source.nearest[has_answer])) for has_answer in (False, True))
    made = Reranker(train_ranker(learned, steps, chance, first), by_chance, max(of_answers, by_chance + _LEAST_MARGIN))
    write_asset(path := folder / RERANKER.file_name, RERANKER, None, reranker_contents(made, encoder.fingerprint))
    print(
        f"{path}: {path.stat().st_size / 1e6:.2f} MB; cosines of {by_chance:.3f} by chance, {of_answers:.3f} of answers"
    )
    answerable = [item for item in unseen if item.gold.any()]
    for name, share in survival(answerable, read_reranker(path, encoder.model).networks, _VALIDATED_RATIO).items():
        print(f"  held out, all gold kept at {_VALIDATED_RATIO}, {name}: {share:.3f}")


def blind_to_meaning(ranker: Ranker) -> Ranker:
    """A head's ranker as the start of a reranker: it has learned ties from many more questions."""
    first, second = (
        replace(stage, hidden_weight=np.insert(stage.hidden_weight, [DIRECT_COLUMNS] * MEANING_COLUMNS, 0, axis=1))
        for stage in (ranker.first, ranker.second)
    )
    return Ranker(first, second)
