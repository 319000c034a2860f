"""The encoder in PyTorch, frozen, with an adapter that can learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pflash.models.encoder.adapter import Adapter, Factors
from pflash.models.encoder.file import EncoderFile
from pflash.models.encoder.shape import POSITIONS, TOKEN_TYPES
from pflash_tools.training.fitting import floats, tensor

PADDING = -1


class AdaptedEncoder(nn.Module):
    def __init__(self, model: EncoderFile, rank: int, device: str) -> None:
        super().__init__()
        self._shape, sizes = model.shape, model.shape.block_matrices()
        self._tensors = {name: tensor(stored.floats()).to(device) for name, stored in model.tensors.items()}
        self._places = {name: at for at, name in enumerate(sizes)}
        self._downs = nn.ParameterList(torch.randn(rank, columns) / columns**0.5 for _, columns in sizes.values())
        self._ups = nn.ParameterList(torch.zeros(rows, rank) for rows, _ in sizes.values())
        self.to(device)

    def adapter(self) -> Adapter:
        return {name: Factors(floats(self._ups[at]), floats(self._downs[at])) for name, at in self._places.items()}

    def forward(self, tokens: Tensor) -> Tensor:
        """From [text][token], with PADDING after each text, to [text][width]."""
        shape, is_token = self._shape, tokens != PADDING
        states = self._tensors["token_embd.weight"][tokens] + self._tensors[POSITIONS][: tokens.shape[1]]
        states = self._norm("token_embd_norm", states + (self._tensors[TOKEN_TYPES][0] if shape.token_types else 0))
        for block in (f"blk.{index}." for index in range(shape.blocks)):
            queries, keys, values = (
                self._linear(f"{block}attn_{side}", states).view(*tokens.shape, shape.heads, -1).transpose(1, 2)
                for side in "qkv"
            )
            mixed = functional.scaled_dot_product_attention(queries, keys, values, is_token[:, None, None])
            result = self._linear(f"{block}attn_output", mixed.transpose(1, 2).flatten(2))
            states = self._norm(f"{block}attn_output_norm", states + result)
            result = self._linear(f"{block}ffn_down", functional.gelu(self._linear(f"{block}ffn_up", states)))
            states = self._norm(f"{block}layer_output_norm", states + result)
        if shape.pooling == "first":
            return states[:, 0]
        return (states * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)

    def _linear(self, name: str, inputs: Tensor) -> Tensor:
        at = self._places[f"{name}.weight"]
        frozen = functional.linear(inputs, self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"])
        return frozen + functional.linear(functional.linear(inputs, self._downs[at]), self._ups[at])

    def _norm(self, name: str, states: Tensor) -> Tensor:
        weight, bias = (self._tensors[f"{name}.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(states, weight.shape, weight, bias, self._shape.epsilon)
