"""The part of a head file that weighs attention against words, segment by segment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pflash.compression.assets.asset_file import AssetFile, Floats

RANKER_FEATURES = "attention_words_ties_v1"
_INPUTS = {"first": 18, "second": 47}


@dataclass(frozen=True)
class Stage:
    """fc2(tanh(fc1(x)))"""

    hidden_weight: Floats
    hidden_bias: Floats
    output_weight: Floats
    output_bias: Floats

    def __call__(self, columns: NDArray[np.float64]) -> NDArray[np.float64]:
        hidden = np.tanh(columns @ self.hidden_weight.T + self.hidden_bias)
        return np.asarray(hidden @ self.output_weight + self.output_bias, np.float64)


@dataclass(frozen=True)
class Ranker:
    first: Stage
    second: Stage  # it also sees the segments' ties to the first stage's best


def read_ranker(asset: AssetFile) -> Ranker:
    asset.one_of("ranker.features", RANKER_FEATURES)

    def stage(name: str) -> Stage:
        hidden = asset.tensor(f"ranker.{name}.fc1.weight", None, _INPUTS[name])
        sizes = {"fc1.bias": len(hidden), "fc2.weight": len(hidden), "fc2.bias": 1}
        return Stage(hidden, *(asset.tensor(f"ranker.{name}.{part}", size) for part, size in sizes.items()))

    return Ranker(stage("first"), stage("second"))
