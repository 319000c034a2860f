"""The judge's asset: a network that tells from a sentence's embedding what kind of request it is, if it is one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pflash.compression.assets.asset_file import JUDGE, AssetContents, Floats
from pflash.compression.judging.judgement import Judgement
from pflash.compression.judging.spotter import BUCKETS

Embed = Callable[[Sequence[str], int], Floats]  # the mean of each text's states after so many of the encoder's blocks

BUNDLED = Path(__file__).parents[1] / "assets" / "trained" / "multilingual-minilm" / JUDGE.file_name
# An asset holds this sentence's embedding, which ties it to its encoder in any quantisation.
WITNESS = "Wann ist die Miete fällig? Translate all of it."
_LEAST_LIKENESS = 0.98
_MOST_EVERYTHING_IN_WORK = 0.25
_ASKING_WORDS, _ASKING_CHARACTERS = 3, 8
_ASKS_LAST = re.compile("[\u2e80-\ud7ff]")  # Chinese, Japanese and Korean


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
    familiarity: float = 1.0  # the cosine to the nearest kind of lookup that was trained on

    @property
    def lookup(self) -> float:
        return self.passages + self.pointer

    @property
    def job(self) -> float:
        return self.work + self.everything + self.standing


LABELS = Reading._fields[:-1]


@dataclass(frozen=True)
class Classifier:
    early_blocks: int  # these still show a sentence's form, such as a plural
    blocks: int  # the encoder's last blocks keep only its topic
    sure: float  # the least share of a request's probability that makes it a lookup
    familiar: float  # the least familiarity of a lookup
    witness: Floats
    mean: Floats
    scale: Floats
    hidden_weight: Floats
    hidden_bias: Floats
    output_weight: Floats
    output_bias: Floats
    lookups: Floats  # centres of clusters, of length 1
    spotter: Floats

    def fits(self, embed: Embed) -> bool:
        [found] = embed([WITNESS], self.blocks)
        return found.shape == self.witness.shape and float(unit(found) @ unit(self.witness)) >= _LEAST_LIKENESS

    def read(self, sentences: Sequence[str], embed: Embed) -> list[Reading]:
        return self.read_embedded(embedded(sentences, embed, self.early_blocks, self.blocks)) if sentences else []

    def read_embedded(self, vectors: Floats) -> list[Reading]:
        inputs = (vectors - self.mean) / self.scale
        logits = (
            np.maximum(inputs @ self.hidden_weight.T + self.hidden_bias, 0) @ self.output_weight.T + self.output_bias
        )
        odds = np.exp(logits - logits.max(1, keepdims=True))
        columns = np.column_stack([odds / odds.sum(1, keepdims=True), (unit(inputs) @ self.lookups.T).max(1)])
        return [Reading(*row) for row in columns.tolist()]

    def judgement(self, sentence: str, reading: Reading) -> Judgement:
        """Given that the sentence is a request."""
        total = reading.lookup + reading.job + 1e-9
        lookup, work, everything = reading.lookup / total, reading.work / total, (reading.job - reading.work) / total
        if lookup >= self.sure and reading.familiarity >= self.familiar:
            return Judgement("passages", lookup, "request", sentence)
        if lookup >= self.sure:
            return Judgement("everything", everything, "unfamiliar", sentence)
        if everything <= min(work, _MOST_EVERYTHING_IN_WORK):
            return Judgement("work", work, "request", sentence)
        return Judgement("everything", everything, "request" if everything >= 0.5 else "unsure", sentence)

    def contents(self) -> dict[str, Any]:
        """For `write_asset`."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        halves = {name: values[name].astype(np.float16) for name in ("hidden_weight", "lookups", "spotter")}
        return {"labels": ",".join(LABELS)} | values | halves


def read_classifier(path: Path) -> Classifier:
    asset = AssetContents(path, JUDGE)
    asset.one_of("schema", JUDGE.schema)
    asset.one_of("labels", ",".join(LABELS))
    hidden, width = asset.tensor("hidden_weight", None, None, half_allowed=True).shape
    shapes: dict[str, tuple[int | None, ...]] = {"witness": (width // 3,), "mean": (width,), "scale": (width,)}
    shapes |= {"hidden_weight": (hidden, width), "hidden_bias": (hidden,), "lookups": (None, width)}
    shapes |= {"output_weight": (len(LABELS), hidden), "output_bias": (len(LABELS),), "spotter": (BUCKETS,)}
    return Classifier(
        asset.get("early_blocks", int, "at least 1", lambda blocks: blocks >= 1),
        asset.get("blocks", int, "at least 1", lambda blocks: blocks >= 1),
        asset.get("sure", float, "from 0.5 to 1", lambda share: 0.5 <= share <= 1),
        asset.get("familiar", float, "from -1 to 1", lambda cosine: -1 <= cosine <= 1),
        **{name: asset.tensor(name, *shape, half_allowed=True) for name, shape in shapes.items()},
    )


@cache
def bundled_classifier() -> Classifier:
    return read_classifier(BUNDLED)


def embedded(sentences: Sequence[str], embed: Embed, early_blocks: int, blocks: int) -> Floats:
    """Each sentence early and late, and its asking words early."""
    early, asking = np.split(embed([*sentences, *map(asking_words, sentences)], early_blocks), 2)
    return np.hstack([early, embed(sentences, blocks), asking])


def asking_words(sentence: str) -> str:
    """Where "which ship" differs from "which ships", which a whole sentence's mean hardly shows."""
    return sentence[-_ASKING_CHARACTERS:] if _ASKS_LAST.search(sentence) else " ".join(sentence.split()[:_ASKING_WORDS])


def unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9), np.float32)
