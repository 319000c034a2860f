"""Fits the judge's classifier, its clusters of lookups and its spotter."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pflash.compression.assets.asset_file import Floats
from pflash.compression.judging.classifier import LABELS, Classifier, unit
from pflash.compression.judging.spotter import BUCKETS, byte_runs
from pflash_tools.training.fitting import fit, floats, tensor
from pflash_tools.training.judge.examples import Example

EARLY_BLOCKS, BLOCKS = 4, 9
_SURE = 0.8  # a job that is taken for a lookup costs an answer, and the reverse only time
_HIDDEN, _BATCH, _PASSES, _CLUSTERS = 192, 256, 20, 256


def fit_classifier(examples: Sequence[Example], vectors: Floats, members: int, scale: float) -> Classifier:
    """The mean of several networks' logits is one wider network. `familiar`, `witness` and `spotter` stay open."""
    mean, spread = vectors.mean(0), vectors.std(0) + 1e-6
    inputs, labels = (vectors - mean) / spread, np.array([LABELS.index(example.label) for example in examples])
    layers = [_fit_network(tensor(inputs), torch.from_numpy(labels), seed, scale) for seed in range(members)]
    return Classifier(
        early_blocks=EARLY_BLOCKS,
        blocks=BLOCKS,
        sure=_SURE,
        familiar=-1.0,
        witness=mean,
        mean=mean,
        scale=spread,
        hidden_weight=np.concatenate([floats(first.weight) for first, _ in layers]),
        hidden_bias=np.concatenate([floats(first.bias) for first, _ in layers]),
        output_weight=np.concatenate([floats(second.weight) / members for _, second in layers], 1),
        output_bias=np.mean([floats(second.bias) for _, second in layers], 0),
        lookups=_centres(unit(inputs[np.isin(labels, [LABELS.index("passages"), LABELS.index("pointer")])])),
        spotter=np.zeros(BUCKETS, np.float32),
    )


def fit_spotter(examples: Sequence[Example], scale: float) -> Floats:
    runs = [torch.from_numpy(byte_runs(example.text.encode() + b"\n").astype(np.int64)) for example in examples]
    is_request = tensor(np.array([example.label != "other" for example in examples]))
    weights, chance = torch.zeros(BUCKETS, 1, requires_grad=True), np.random.default_rng(0)

    def loss_at(_: int) -> Tensor:
        batch = chance.integers(len(runs), size=_BATCH)
        sizes = torch.tensor([len(runs[index]) for index in batch])
        joined = torch.cat([runs[index] for index in batch])
        sums = functional.embedding_bag(joined, weights, sizes.cumsum(0) - sizes, mode="sum")[:, 0]
        return functional.binary_cross_entropy_with_logits(sums / sizes.sqrt(), is_request[batch])

    fit("spotter", [weights], loss_at, _steps(len(runs), scale) // 4 + 1, 0.05, 0.02)
    return floats(weights[:, 0])


def _fit_network(inputs: Tensor, labels: Tensor, seed: int, scale: float) -> tuple[nn.Linear, nn.Linear]:
    torch.manual_seed(seed)
    first, second = nn.Linear(inputs.shape[1], _HIDDEN), nn.Linear(_HIDDEN, len(LABELS))
    network = nn.Sequential(nn.Dropout(0.2), first, nn.ReLU(), nn.Dropout(0.3), second)

    def loss_at(_: int) -> Tensor:
        batch = torch.randint(len(inputs), (_BATCH,))
        return functional.cross_entropy(network(inputs[batch]), labels[batch], label_smoothing=0.01)

    fit("classifier", network.parameters(), loss_at, _steps(len(inputs), scale), 3e-3, 0.05)
    return first, second


def _steps(examples: int, scale: float) -> int:
    return max(40, round(scale * _PASSES * examples / _BATCH))


def _centres(points: Floats) -> Floats:
    """k-means by cosine."""
    centres = np.random.default_rng(0).permutation(points)[:_CLUSTERS]
    for _ in range(5):
        sums = np.zeros_like(centres)
        np.add.at(sums, (points @ centres.T).argmax(1), points)
        centres = unit(sums[sums.any(1)])
    return centres
