"""Fits the judge's adapter, its last layer and its spotter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pflash.compression.assets.asset_file import Floats
from pflash.compression.judging.classifier import LABELS, Classifier
from pflash.compression.judging.spotter import BUCKETS, byte_runs
from pflash.models.encoder.adapter import Adapter, Factors
from pflash.models.encoder.encoder import Encoder
from pflash_tools.training.adapted_encoder import PADDING, AdaptedEncoder
from pflash_tools.training.fitting import fit, floats, tensor
from pflash_tools.training.judge.examples import JOBS, Example

_Ids = NDArray[np.int32]

_SURE = 0.8  # a job that is taken for a lookup costs an answer, and the reverse only time
_RANK, _BATCH, _RATE, _DECAY, _SMOOTHING = 16, 256, 2e-3, 0.01, 0.02
_MEMBERS, _PASSES, _SPOTTER_PASSES = 3, 4, 8
_DROPPED, _ASKING_TOKENS = 0.1, 3  # the share of tokens left out in each pass, and the first ones, which always stay


class Member(NamedTuple):
    adapter: Adapter
    weight: Floats
    bias: Floats


def fit_classifier(examples: Sequence[Example], encoder: Encoder, scale: float) -> Classifier:
    """Members that start alike and see the examples in other orders make different mistakes, and their mean fewer."""
    members = [_fit_member(examples, encoder, scale, seed) for seed in range(_MEMBERS)]
    adapter = {
        name: Factors(
            np.hstack([member.adapter[name].up / len(members) for member in members]),
            np.vstack([member.adapter[name].down for member in members]),
        )
        for name in members[0].adapter
    }
    weight, bias = np.mean([it.weight for it in members], 0), np.mean([it.bias for it in members], 0)
    return Classifier(encoder.fingerprint, _SURE, adapter, weight, bias, _fit_spotter(examples, scale))


def _fit_member(examples: Sequence[Example], encoder: Encoder, scale: float, seed: int) -> Member:
    """On a GPU, if PyTorch finds one."""
    torch.manual_seed(0)
    chance, device = np.random.default_rng(seed), "cuda" if torch.cuda.is_available() else "cpu"
    pieces = encoder.cut([example.text for example in examples])
    tokens = np.split(pieces.tokens, np.cumsum(pieces.lengths)[:-1])
    labels = np.repeat([LABELS.index(example.label) for example in examples], pieces.counts)
    batches = _batches(pieces.lengths, chance, scale)
    adapted, output = AdaptedEncoder(encoder.model, _RANK, device), nn.Linear(encoder.width, len(LABELS), device=device)

    def loss_at(step: int) -> Tensor:
        rows = [torch.from_numpy(_thinned(tokens[index], chance)) for index in batches[step]]
        logits = output(adapted(nn.utils.rnn.pad_sequence(rows, True, PADDING).to(device)))
        wanted = torch.from_numpy(labels[batches[step]]).to(device)
        return functional.cross_entropy(logits, wanted, label_smoothing=_SMOOTHING)

    fit("adapter", [*adapted.parameters(), *output.parameters()], loss_at, len(batches), _RATE, _DECAY)
    return Member(adapted.adapter(), floats(output.weight), floats(output.bias))


def _batches(lengths: NDArray[np.int64], chance: np.random.Generator, scale: float) -> list[NDArray[np.intp]]:
    """Each of about one length, so that little is padding."""
    batches: list[NDArray[np.intp]] = []
    while len(batches) < (steps := _steps(len(lengths), scale * _PASSES)):
        order = np.argsort(lengths * chance.uniform(0.85, 1.15, len(lengths)))
        parts = np.array_split(order, -(-len(order) // _BATCH))
        batches += [parts[index] for index in chance.permutation(len(parts))]
    return batches[:steps]


def _thinned(tokens: _Ids, chance: np.random.Generator) -> _Ids:
    """No single word of a topic must decide."""
    is_kept = chance.random(len(tokens)) >= _DROPPED
    is_kept[:_ASKING_TOKENS] = is_kept[-1] = True
    return tokens[is_kept]


def _fit_spotter(examples: Sequence[Example], scale: float) -> Floats:
    """Orders count thrice: they are the hardest to tell from a manual's sentences, and the costliest to miss."""
    examples = [*examples, *2 * [it for it in examples if it.label in JOBS and not it.text.endswith(("?", "？"))]]
    runs = [torch.from_numpy(byte_runs(example.text.encode() + b"\n").astype(np.int64)) for example in examples]
    is_request = tensor(np.array([example.label != "other" for example in examples]))
    weights, chance = torch.zeros(BUCKETS, 1, requires_grad=True), np.random.default_rng(0)

    def loss_at(_: int) -> Tensor:
        batch = chance.integers(len(runs), size=_BATCH)
        sizes = torch.tensor([len(runs[index]) for index in batch])
        joined = torch.cat([runs[index] for index in batch])
        sums = functional.embedding_bag(joined, weights, sizes.cumsum(0) - sizes, mode="sum")[:, 0]
        return functional.binary_cross_entropy_with_logits(sums / sizes.sqrt(), is_request[batch])

    fit("spotter", [weights], loss_at, _steps(len(runs), scale * _SPOTTER_PASSES), 0.05, 0.02)
    return floats(weights[:, 0])


def _steps(examples: int, passes: float) -> int:
    return max(1, round(passes * examples / _BATCH))
