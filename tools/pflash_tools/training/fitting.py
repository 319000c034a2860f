"""What the PyTorch trainers share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pflash.compression.assets.asset_file import Floats
from pflash_tools.progress import progress


def tensor(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.array(values)).float()


def floats(values: Tensor) -> Floats:
    return values.detach().cpu().numpy().copy()


def weights_of(module: nn.Module) -> dict[str, Floats]:
    return {name: floats(values) for name, values in module.state_dict().items()}


def fit(
    what: str, parameters: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, rate: float, decay: float
) -> None:
    """AdamW, with a short warm-up and then a rate that falls to 0."""
    parameters = list(parameters)
    optimiser = torch.optim.AdamW(parameters, rate, weight_decay=decay)
    for step in progress(range(steps), what):
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1 - step / steps)
        optimiser.zero_grad()
        torch.autograd.backward(loss_at(step))
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
