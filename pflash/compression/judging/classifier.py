"""The judge's asset: an adapter for the encoder, and a layer that tells from a sentence's vector what it asks for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pflash.compression.assets.asset_file import JUDGE, AssetContents, Floats
from pflash.compression.judging.judgement import Judgement
from pflash.compression.judging.spotter import BUCKETS
from pflash.models.encoder.adapter import Adapter, Factors

Embed = Callable[[Sequence[str]], Floats]  # by the encoder with the judge's adapter

BUNDLED = Path(__file__).parents[1] / "assets" / "trained" / "granite-107m" / JUDGE.file_name
_MOST_EVERYTHING_IN_WORK = 0.25


class Reading(NamedTuple):
    """Probabilities of what a sentence is."""

    other: float  # material, background, or how to word the answer
    small_talk: float
    follow_up: float  # "Go on.", "And in French?"
    pointer: float  # a lookup of what is described next: "Which function does this?"
    passages: float
    work: float
    everything: float
    standing: float  # an order for all that will be sent

    @property
    def lookup(self) -> float:
        return self.passages + self.pointer

    @property
    def job(self) -> float:
        return self.work + self.everything + self.standing


LABELS = Reading._fields


@dataclass(frozen=True)
class Classifier:
    encoder: str  # its fingerprint
    sure: float  # the least share of a request's probability that makes it a lookup
    adapter: Adapter
    output_weight: Floats
    output_bias: Floats
    spotter: Floats

    def read(self, sentences: Sequence[str], embed: Embed) -> list[Reading]:
        if not sentences:
            return []
        logits = embed(sentences) @ self.output_weight.T + self.output_bias
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return [Reading(*row) for row in (odds / odds.sum(1, keepdims=True)).tolist()]

    def judgement(self, sentence: str, reading: Reading) -> Judgement:
        """Given that the sentence is a request."""
        total = reading.lookup + reading.job + 1e-9
        lookup, work, everything = reading.lookup / total, reading.work / total, (reading.job - reading.work) / total
        if lookup >= self.sure:
            return Judgement("passages", lookup, "request", sentence)
        if everything <= min(work, _MOST_EVERYTHING_IN_WORK):
            return Judgement("work", work, "request", sentence)
        return Judgement("everything", everything, "request" if everything >= 0.5 else "unsure", sentence)

    def contents(self) -> dict[str, Any]:
        """For `write_asset`."""
        contents: dict[str, Any] = {"labels": ",".join(LABELS), "encoder": self.encoder, "sure": self.sure}
        contents |= {"output_weight": self.output_weight, "output_bias": self.output_bias}
        halves = {"spotter": self.spotter}
        for name, factors in self.adapter.items():
            halves |= {f"{name}.up": factors.up, f"{name}.down": factors.down}
        return contents | {name: values.astype(np.float16) for name, values in halves.items()}


def read_classifier(path: Path) -> Classifier:
    asset = AssetContents(path, JUDGE)
    asset.one_of("schema", JUDGE.schema)
    asset.one_of("labels", ",".join(LABELS))
    adapter = {}
    for name in sorted(name.removesuffix(".up") for name in asset.tensor_names() if name.endswith(".up")):
        up = asset.tensor(f"{name}.up", None, None, half_allowed=True)
        adapter[name] = Factors(up, asset.tensor(f"{name}.down", up.shape[1], None, half_allowed=True))
    return Classifier(
        asset.get("encoder", str),
        asset.get("sure", float, "from 0.5 to 1", lambda share: 0.5 <= share <= 1),
        adapter,
        asset.tensor("output_weight", len(LABELS), None),
        asset.tensor("output_bias", len(LABELS)),
        asset.tensor("spotter", BUCKETS, half_allowed=True),
    )


@cache
def bundled_classifier() -> Classifier:
    return read_classifier(BUNDLED)
