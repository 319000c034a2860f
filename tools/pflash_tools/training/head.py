"""Trains a head: attention first, then the ranker on top of it."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import torch

from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.probes import SegmentProbe
from pflash_tools.training.attention import AttentionHead, train_attention
from pflash_tools.training.examples import Examples, held_out
from pflash_tools.training.ranking import RankerData, survival, train_ranker

_FOLDS, _PASSES = 2, 3
_VALIDATED_RATIOS = (0.12, 0.25)
DEFAULTS = {
    "query_parser": "latest_user",  # it was trained on the question's own tokens
    "segment_tokens": "128",
    "fallback_spread": "off",
    "adaptive_budget": "1",
    "recall_floor": "3",
}


@dataclass(frozen=True)
class TrainedHead:
    network: AttentionHead
    spec: HeadSpec
    validation: dict[str, float]


def train_head(examples: Examples, start: HeadSpec, probe: SegmentProbe | None, chance: random.Random) -> TrainedHead:
    """The ranker must learn how good attention is on text that it was not trained on. So each fold of the documents is
    scored by a head that was trained on the others, and the final head is the mean of those."""
    learned, unseen = held_out(examples.documents)
    capture, data = examples.capture, RankerData(examples, probe, chance)
    sample = np.concatenate([item.captured.features[::50] for item in learned])
    network = AttentionHead(capture.drafter, start, sample, capture.sink(learned[0].captured.prompt.tokens[0]))
    folds, ranked = [copy.deepcopy(network) for _ in range(_FOLDS)], []
    for number, head in enumerate(folds):
        train_attention(head, [item for at, item in enumerate(learned) if at % _FOLDS != number], _PASSES, chance)
        ranked += [one for item in learned[number::_FOLDS] for one in data.of(item, head, is_training=True)]
    for side, change in network.changes.items():
        change.data = torch.stack([head.changes[side].data for head in folds]).mean(0)

    ranker = train_ranker(ranked, examples.steps, chance)
    checked = [one for item in unseen for one in data.of(item, network, is_training=False)]
    validation = {
        f"all gold kept at {ratio}, {name}": share
        for ratio in _VALIDATED_RATIOS
        for name, share in survival(checked, ranker, ratio).items()
    }
    taps = {network.block: tuple(range(capture.drafter.shape.attention.heads))}
    return TrainedHead(
        network, HeadSpec(taps, True, projections={network.block: network.projections()}, ranker=ranker), validation
    )
