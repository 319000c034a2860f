"""Joins attention, words and meaning into mass over tokens, the evidence, and a confidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pflash.compression.assets.asset_file import Floats
from pflash.compression.assets.ranker import Ranker
from pflash.compression.assets.reranker import Reranker
from pflash.compression.scoring.confidence import Finding, is_confident, needed_part, wanted_share
from pflash.compression.scoring.evidence import MATCHED_STEMS, Evidence
from pflash.compression.scoring.meaning import Meaning
from pflash.compression.scoring.pieces import Pieces
from pflash.compression.scoring.prose import asks
from pflash.compression.scoring.questions import ASIDE, Question
from pflash.compression.scoring.sentences import Sentences
from pflash.compression.selection.scores import Mass, Scores
from pflash.compression.selection.segments import Cuts
from pflash.prompt.pins import Mask
from pflash.prompt.prompt import Prompt, Span

_MOST_EVIDENCE, _LEAST_EVIDENCE = 6, 0.2  # segments a question, and their probability
_LEAST_SENTENCE = 0.25
_SEGMENTS_UP, _LEAST_UP = 3, 0.08  # the same, of the runners-up
_SENTENCES_UP = (0.1, 0.5), (8, 6)  # how many, by the share of the question's words that one segment has
_WITHOUT_A_RANKER = 10  # sentences: an untrained head is wrong more often
_FOR_A_CLAUSE = 3  # runners-up
_SURE = 0.7  # of a segment
_MENTIONS_SHARE, _MENTIONS_IF_SURE = 0.25, 0.08  # of the text
# Meaning counts for most where the question's words are nowhere to be found.
_RERANKER_WEIGHTS = (0, 0.3, 0.6), (0.7, 0.5, 0)  # by the share of them that is; the rest is the head's ranker's
_WORDS_IN_CODE = 6  # times their share: code has few of a question's words, and the encoder reads it badly
_SENTENCE_WEIGHT = 3.0  # beside segments of which none is likely


class Reranking(NamedTuple):
    reranker: Reranker
    pieces: Pieces
    vectors: Floats  # of `texts_of`


@dataclass(frozen=True)
class _Opinion:
    """How probably one question needs each segment, and what each sentence is worth beside them."""

    segments: Mass
    sentences: Mass
    finding: Finding
    mentions: list[Span]
    runners_up: list[Span]
    cosines: Floats  # by sentence


class Fusion:
    def __init__(
        self,
        prompt: Prompt,
        cuts: Cuts,
        material: Mask,
        questions: Sequence[Question],
        rarity: Callable[[str], float],
        ranker: Ranker | None,
    ) -> None:
        """`ranker` is the head's. This does all that needs no encoder, which is still at work."""
        self._prompt, self._questions = prompt, questions
        self._all = _with_parts(questions)
        self._evidence = evidence = Evidence(prompt, cuts, material, [each.text for each in self._all], rarity)
        self._direct = [evidence.direct(at, each.attention) for at, each in enumerate(self._all)]
        self._ranked = [evidence.relevance(ranker, *each) for each in enumerate(self._direct)] if ranker else []

    def scores(self, mass: Mass, reranking: Reranking | None) -> Scores:
        """The ranker or the reranker must be there."""
        evidence, likeliest = self._evidence, max(each.weight for each in self._questions)
        sentences = Sentences(self._prompt, evidence, reranking.pieces.spans) if reranking else None
        opinions = iter(self._opinions(reranking, sentences))
        by_segment, by_sentence, findings, found = [], [], [], dict[Span, float]()
        mentions, runners_up, cosines = set[Span](), set[Span](), []
        for question in self._questions:
            weight = question.weight / likeliest
            shares = [weight, *(weight * part.weight for part in question.parts)]
            own = [(share, next(opinions)) for share in shares]
            by_segment.append(np.max([share * it.segments for share, it in own], axis=0))
            by_sentence.append(np.max([share * it.sentences for share, it in own], axis=0))
            cosines.append(weight * own[0][1].cosines)
            if weight > ASIDE:
                findings += [it.finding for share, it in own if share == weight]
                mentions.update(span for share, it in own if share == weight for span in it.mentions)
                for share, it in own:
                    runners_up.update(it.runners_up[: None if share == weight else _FOR_A_CLAUSE])
            for share, opinion in own:
                found |= {span: max(p, found.get(span, 0)) for span, p in self._best(opinion, share, sentences)}

        densities = evidence.per_token(evidence.densities(np.sum(by_segment, axis=0)))
        leads, tokens = list[Span](), int(evidence.lengths.sum())
        if sentences:
            densities, leads = sentences.raised(densities, np.sum(by_sentence, axis=0))
        return Scores(
            _shared_out(densities, mass),
            evidence=tuple(sorted(found, key=lambda span: (-found[span], span))),
            leads=tuple(leads),
            nearness=sentences.per_token(np.sum(cosines, axis=0), len(mass)) if sentences else None,
            is_confident=is_confident(findings),
            wanted_share=wanted_share(findings, tokens),
            needed_part=needed_part(findings, tokens),
            mentions=tuple(sorted(mentions)),
            runners_up=tuple(sorted(runners_up)),
        )

    def _opinions(self, reranking: Reranking | None, sentences: Sentences | None) -> list[_Opinion]:
        evidence, opinions = self._evidence, []
        meaning = Meaning(evidence.edges, *reranking.pieces) if reranking else None
        for at, (question, direct) in enumerate(zip(self._all, self._direct, strict=True)):
            words = direct[:, MATCHED_STEMS].max() / 3
            segments = self._ranked[at] if self._ranked else np.zeros(len(direct))
            surest, by_sentence, nearness, spread = segments.max(), np.zeros(0), -np.inf, 0.0
            plain, runners_up = np.zeros(0, np.float32), []
            if reranking and meaning and sentences:
                cosines = meaning.cosines(reranking.vectors[at])
                plain = cosines.plain
                reranked = evidence.relevance(reranking.reranker.networks, at, meaning.beside(direct, cosines))
                matched = min(1, words * _WORDS_IN_CODE) if evidence.is_code and self._ranked else words
                weight = np.interp(matched, *_RERANKER_WEIGHTS) if self._ranked else 1
                segments = segments + weight * (reranked - segments)
                by_sentence = sentences.probabilities(plain, question.attention, segments)
                surest, spread = max(surest, reranked.max()), sentences.spread(by_sentence)
                guesses = round(float(np.interp(words, *_SENTENCES_UP))) if self._ranked else _WITHOUT_A_RANKER
                runners_up = sentences.likeliest(by_sentence, guesses)
                nearness = reranking.reranker.nearness(float(plain.max()))
                by_sentence *= _SENTENCE_WEIGHT * (1 - segments.max()) * (1 - matched) ** 2
            has_name = evidence.has_rare_name(at, question.text)
            finding = Finding(float(surest), float(words), nearness, spread, has_name, asks(question.text))
            mentions = evidence.mentions(direct, _MENTIONS_IF_SURE if surest >= _SURE else _MENTIONS_SHARE)
            runners_up += [span for span, chance in evidence.likeliest(segments, _SEGMENTS_UP) if chance >= _LEAST_UP]
            opinions.append(_Opinion(segments, by_sentence, finding, mentions, runners_up, plain))
        return opinions

    def _best(self, opinion: _Opinion, weight: float, sentences: Sentences | None) -> list[tuple[Span, float]]:
        """The evidence for one question. Its likeliest segment counts however unlikely, unless it is an aside."""
        best = self._evidence.likeliest(weight * opinion.segments, _MOST_EVIDENCE)
        least = min(_LEAST_EVIDENCE, best[0][1]) if weight > ASIDE else 2 * _LEAST_EVIDENCE
        best = [(span, chance) for span, chance in best if chance >= least]
        if sentences and weight > ASIDE:
            likely = np.flatnonzero(weight * opinion.sentences >= _LEAST_SENTENCE).tolist()
            best += [(sentences.span(at), weight * opinion.sentences[at]) for at in likely]
        return best


def texts_of(questions: Sequence[Question]) -> list[str]:
    return [each.text.decode(errors="ignore").strip() for each in _with_parts(questions)]


def _with_parts(questions: Sequence[Question]) -> list[Question]:
    return [each for question in questions for each in (question, *question.parts)]


def _shared_out(densities: Mass, mass: Mass) -> Mass:
    """`mass`, with what the tokens of the material hold of it dealt out again."""
    is_ranked = densities > 0
    result: Mass = np.where(is_ranked, densities / densities.sum() * max(mass[is_ranked].sum(), 1e-6), mass)
    return result / float(result.sum())
