"""Trains the segment probe and the request probe."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pflash.compression.assets.probes import EXTRACTION, SEEDED_RULE
from pflash.compression.scoring.request_sentences import scored_sentences
from pflash_tools.corpus.composing import Document
from pflash_tools.corpus.pasting import Pasted
from pflash_tools.corpus.structure import Structured, markdown_units
from pflash_tools.training.capture import Captured, Features
from pflash_tools.training.examples import Examples, held_out
from pflash_tools.training.fitting import fit, floats, tensor, weights_of

_EPSILON, _DROPOUT = 1e-5, 0.1
_SEGMENT_HIDDEN, _TAPS, _CROP, _CROPS_A_STEP, _SEGMENT_STEPS = 96, 9, 128, 20, 1500
_SEGMENT_RULES = {"threshold": 0.5, "min_segment": 20, "max_segment": 400, "oversize_split": "line_aligned"}
_REQUEST_HIDDEN, _ROWS_A_STEP, _REQUEST_STEPS, _MINING_EVERY, _MINED_TEXTS = 192, 256, 3000, 100, 10


class Probe(nn.Module):
    """Its layers have the names that the files give them."""

    def __init__(self, sample: Features, hidden: int, exact_gelu: bool) -> None:
        super().__init__()
        width = sample.shape[1]
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(width, _EPSILON), nn.Linear(width, hidden), nn.Linear(hidden, 1)
        self._gelu = nn.GELU("none" if exact_gelu else "tanh")
        # A few of the residual's dimensions dwarf the others, so the norm starts by standardising each.
        normed = nn.functional.layer_norm(tensor(sample), (width,))
        self.norm.weight.data = 1 / normed.std(0).clamp(min=1e-3)
        self.norm.bias.data = -normed.mean(0) * self.norm.weight.data
        self.norm.requires_grad_(False)

    def hidden(self, features: Tensor) -> Tensor:
        values: Tensor = self._gelu(self.fc1(self.norm(features)))
        return nn.functional.dropout(values, _DROPOUT, self.training)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.fc2(self.hidden(features))[..., 0]
        return logits


class SegmentNetwork(Probe):
    def __init__(self, sample: Features) -> None:
        super().__init__(sample, _SEGMENT_HIDDEN, exact_gelu=False)
        self.conv = nn.Conv1d(1, 1, _TAPS, padding="same")
        parts = {"fc2": nn.Linear(_SEGMENT_HIDDEN, 1), "conv": nn.Conv1d(1, 1, _TAPS, padding="same")}
        self.subunit = nn.ModuleDict(parts)

    def forward(self, features: Tensor) -> Tensor:
        """From [texts, tokens, width] to [texts, 2, tokens]: units, then their parts."""
        hidden = self.hidden(features)
        raw = ((self.fc2(hidden).mT, self.conv), (self.subunit["fc2"](hidden).mT, self.subunit["conv"]))
        return torch.cat([values + conv(values) for values, conv in raw], dim=1)


@dataclass(frozen=True)
class Trained:
    network: Probe
    contents: dict[str, Any]  # of its file
    validation: dict[str, float]


def train_segment_probe(examples: Examples, chance: random.Random) -> Trained:
    documents = [(_units_of(item.document), item.captured) for item in examples.documents]
    structured = chance.sample(examples.structured, len(examples.structured))  # or all of one kind would be held out
    kinds = [
        held_out([(read.features, _boundary_labels(text, read)) for text, read in texts])
        for texts in (documents, structured)
    ]
    network = SegmentNetwork(_sample([features for learned, _ in kinds for features, _ in learned], chance))

    def loss_at(_: int) -> Tensor:
        texts = [chance.choice(kinds[number % 2][0]) for number in range(_CROPS_A_STEP)]
        size = min(_CROP, *(len(features) for features, _ in texts))
        crops = [slice(begin := chance.randint(0, len(features) - size), begin + size) for features, _ in texts]
        inputs, labels = (
            tensor(np.stack([text[side][crop] for text, crop in zip(texts, crops, strict=True)])) for side in (0, 1)
        )
        losses = nn.functional.binary_cross_entropy_with_logits(network(inputs), labels.mT, reduction="none")
        edge = min(_TAPS // 2, (size - 1) // 2)  # there the convolution lacks its neighbours
        return 20 * (losses[:, 0] + 0.2 * losses[:, 1])[:, edge : size - edge].mean()

    fit("training the segment probe", network.parameters(), loss_at, examples.steps(_SEGMENT_STEPS), 3e-3, 0.05)
    network.eval().requires_grad_(False)
    validation = {}
    for name, (_, unseen) in zip(("passages", "code, Markdown and JSON"), kinds, strict=True):
        found = np.concatenate([floats(network(tensor(features)[None]))[0, 0, 1:] > 0 for features, _ in unseen])
        true = np.concatenate([labels[1:, 0] for _, labels in unseen])
        validation[f"F1 of unit starts in {name}"] = 2 * (found & true).sum() / max(1, found.sum() + true.sum())
    weights = {name: values.ravel() if "conv" in name else values for name, values in weights_of(network).items()}
    return Trained(
        network, {"block": examples.capture.block, "norm_eps": _EPSILON} | _SEGMENT_RULES | weights, validation
    )


def _units_of(document: Document) -> Structured:
    """Passages. Without titles, nothing tells one of them from a paragraph."""
    has_titles = document.bodies[0].begin > 0
    paragraphs = () if has_titles else markdown_units(document.text.decode()).starts
    return Structured.of(document.text, sorted({*document.starts, *paragraphs}))


def _boundary_labels(text: Structured, read: Captured) -> NDArray[np.bool_]:
    labels = np.zeros((len(read.features) + 1, 2), np.bool_)
    labels[read.tokens_at(text.starts)] = True
    labels[read.tokens_at(text.splits), 1] = True
    return labels[:-1]


def _sample(texts: Sequence[Features], chance: random.Random) -> Features:
    return np.concatenate([features[::8] for features in chance.sample(texts, min(len(texts), 24))])


def train_request_probe(examples: Examples, chance: random.Random) -> Trained:
    """Long material has thousands of chances to outscore the request, so its likeliest tokens are shown most."""
    learned, unseen = held_out(examples.requests)
    materials = [
        held_out(texts)
        for texts in ([i.captured for i in examples.documents], [r for _, r in examples.structured])
        if texts
    ]
    material = [read.features for texts, _ in materials for read in texts]
    flags = [_request_labels(*pair) for pair in learned]
    asked, around = (
        np.concatenate([read.features[own == side] for (_, read), own in zip(learned, flags, strict=True)])
        for side in (True, False)
    )
    network, draw, hard = (
        Probe(_sample(material, chance), _REQUEST_HIDDEN, True),
        np.random.default_rng(0),
        [around[:1]],
    )

    def loss_at(step: int) -> Tensor:
        if step % _MINING_EVERY == 0:
            rows = np.concatenate(
                [*chance.choices(material, k=_MINED_TEXTS), around[draw.integers(len(around), size=8192)]]
            )
            with torch.no_grad():
                hard[0] = np.concatenate([hard[0], rows[np.argsort(floats(network(tensor(rows))))[-len(rows) // 30 :]]])
        pools = (asked, around, hard[0], chance.choice(material))
        logits = network(tensor(np.concatenate([pool[draw.integers(len(pool), size=_ROWS_A_STEP)] for pool in pools])))
        return nn.functional.binary_cross_entropy_with_logits(
            logits, (torch.arange(len(logits)) < _ROWS_A_STEP).float()
        )

    fit("training the request probe", network.parameters(), loss_at, examples.steps(_REQUEST_STEPS), 2e-3, 0.1)
    network.eval().requires_grad_(False)
    rivals = np.array([_sentences(network, read)[1].max() for read in materials[0][1]])
    alone, in_long = np.mean([_wins(network, *pair, rivals) for pair in unseen], axis=0)
    weights = weights_of(network)
    keys: dict[str, Any] = {"block": examples.capture.block, "norm_eps": _EPSILON, "tau": 0.0, "ranks_sentences": True}
    keys |= {"extraction_version": EXTRACTION, "candidate_rule": SEEDED_RULE}
    keys |= {"checkpoint_sha256": hashlib.sha256(b"".join(part.tobytes() for part in weights.values())).hexdigest()}
    return Trained(network, keys | weights, {"request ranked first": alone, "the same beside a long text": in_long})


def _request_labels(pasted: Pasted, read: Captured) -> NDArray[np.bool_]:
    first, last = read.tokens_at([pasted.request.begin, pasted.request.end - 1])
    return np.isin(np.arange(len(read.features)), np.arange(first, last + 1))


def _sentences(network: Probe, read: Captured) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    logits = np.pad(floats(network(tensor(read.features))), (read.rows.begin, 0))
    sentences, scores = scored_sentences(read.prompt, read.prompt.rendering.spans[-1].content, logits)
    return sentences - read.rows.begin, scores


def _wins(network: Probe, pasted: Pasted, read: Captured, rivals: NDArray[np.float64]) -> tuple[float, float]:
    sentences, scores = _sentences(network, read)
    is_first = _request_labels(pasted, read)[slice(*sentences[scores.argmax()])].mean() > 0.5
    return is_first, is_first * (scores.max() > rivals).mean()
