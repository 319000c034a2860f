"""Which sentence holds the answer. Where no segment stands out, the same budget buys many more guesses this way."""

import numpy as np

from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.evidence import Evidence
from pflash.compression.scoring.pieces import Spans
from pflash.compression.selection.scores import Mass
from pflash.prompt.prompt import Prompt, Span

# Of a log-linear model: the cosine in standard deviations, then the logarithms of attention and of segment relevance.
_MEANING, _ATTENTION, _RELEVANCE = 1.15, 0.2, 0.45
_BEFORE, _AFTER = 0.35, 0.1  # of the neighbours' cosines: an answer often follows the sentence that names its subject
_GAP_TOKENS = 12  # a sentence that is kept alone also costs a marker
_COVERED = 0.85  # of the probability
_MOST_LEADS, _LEAST_GAIN = 120, 0.5  # a lead's own density, as a multiple of its segment's


class Sentences:
    def __init__(self, prompt: Prompt, evidence: Evidence, pieces: Spans) -> None:
        """A token belongs to the piece that holds its last byte: its first may be a space."""
        self._begins, self._ends = (np.searchsorted(prompt.offsets, pieces, "right") - 1).T
        self._lengths = np.maximum(self._ends - self._begins, 1)
        self._segments = np.maximum(np.searchsorted(evidence.edges[:, 0], pieces.mean(axis=1), "right") - 1, 0)
        self._shares = self._lengths / evidence.lengths[self._segments] ** 0.4

    def span(self, index: int) -> Span:
        return Span(int(self._begins[index]), int(self._begins[index] + self._lengths[index]))

    def likeliest(self, probabilities: Mass, count: int) -> list[Span]:
        best = np.argpartition(-probabilities, min(count, len(probabilities)) - 1)[:count]
        return [self.span(at) for at in best[np.argsort(-probabilities[best], kind="stable")].tolist()]

    def per_token(self, values: Floats, tokens: int) -> Floats:
        """Their mean outside the sentences."""
        edges = np.concatenate([[0], np.column_stack([self._begins, self._ends]).ravel(), [tokens]])
        filled = np.full(len(edges) - 1, values.mean(), np.float32)
        filled[1::2] = values
        return np.repeat(filled, np.diff(np.maximum.accumulate(edges)))

    def probabilities(self, cosines: Floats, attention: Mass, relevance: Mass) -> Mass:
        """They sum to 1. `relevance` is by segment."""
        totals = np.append(0, np.cumsum(attention))
        density = np.maximum(totals[self._ends] - totals[self._begins], 0) / self._lengths
        nearness = (cosines - cosines.mean()) / (cosines.std() + 1e-3)
        logits = _MEANING * nearness + _ATTENTION * np.log(density + 1e-9)
        logits += _RELEVANCE * np.log(relevance[self._segments] + 1e-4)
        logits[1:] += _BEFORE * np.maximum(nearness[:-1], 0)
        logits[:-1] += _AFTER * np.maximum(nearness[1:], 0)
        weights: Mass = np.exp(logits - logits.max()) * self._shares
        return weights / float(weights.sum())

    def spread(self, probabilities: Mass) -> float:
        """The share of the tokens that it takes to hold most of the probability."""
        costs = self._lengths + _GAP_TOKENS
        order = np.argsort(-probabilities / costs, kind="stable")
        count = np.searchsorted(np.cumsum(probabilities[order]), _COVERED) + 1
        return float(costs[order[:count]].sum() / self._lengths.sum())

    def raised(self, densities: Mass, probabilities: Mass) -> tuple[Mass, list[Span]]:
        """The tokens' densities with those of their sentences added, and the sentences that this sets apart."""
        own, steps = probabilities / (self._lengths + _GAP_TOKENS), np.zeros(len(densities) + 1)
        np.add.at(steps, self._begins, own)
        np.add.at(steps, self._ends, -own)
        apart = np.flatnonzero(own > _LEAST_GAIN * densities[self._begins + self._lengths // 2])
        leads = apart[np.argsort(-own[apart], kind="stable")[:_MOST_LEADS]]
        raised = densities + np.maximum(np.cumsum(steps[:-1]), 0) * (densities > 0)
        return raised, [self.span(at) for at in leads.tolist()]
