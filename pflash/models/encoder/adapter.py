"""An adapter teaches an encoder another job in few weights: it adds a product of low rank to each matrix of a block."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Factors(NamedTuple):
    up: NDArray[np.float32]  # [rows][rank]
    down: NDArray[np.float32]  # [rank][columns]


Adapter = Mapping[str, Factors]  # by the matrix's name
