"""Layer specs, from the table of architectures to the native decoder."""

from dataclasses import replace

import numpy as np
import pytest

from pflash.errors import ModelError
from pflash.models.architectures import ARCHITECTURES
from pflash.models.layers import DeltaNet, Experts
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import TYPE_NAMED
from pflash_tools.synth import PRESETS, preset, synthesize
from support.gguf_editing import rewrite


@pytest.mark.parametrize("name", [name for name, row in ARCHITECTURES.items() if not row.has_windows])
def test_the_layers_of_every_row_come_back_from_a_file(tmp_path, name):
    row = ARCHITECTURES[name]
    experts = Experts(4, 2, 32, 64 * row.has_shared_expert) if row.has_experts else None
    shape = preset(name, (2, 1, 64, 32), blocks=3, width=64, ffn_width=32, vocabulary=300, experts=experts)
    if row.has_delta_nets:  # in an order that no interval describes
        mixers = [shape.attention, DeltaNet(1, 2, 16, 16), shape.attention]
        shape = replace(shape, layers=row.layers(mixers, shape.layers[0].feed_forward))
    synthesize(shape, tmp_path / "model.gguf", TYPE_NAMED["F16"])
    assert ModelFile(tmp_path / "model.gguf").shape == replace(shape, epsilon=np.float32(shape.epsilon))


@pytest.mark.parametrize("name", ["tiny-gemma3", "tiny-gemma4-moe", "tiny-gemma4-e"])
def test_so_do_those_with_windows(synthetic, name):
    assert ModelFile(synthetic(name)).shape == replace(PRESETS[name], epsilon=np.float32(PRESETS[name].epsilon))


def test_a_model_without_any_attention_is_refused(synthetic, tmp_path):
    path = rewrite(synthetic("tiny-qwen35"), tmp_path / "model.gguf", {"qwen35.full_attention_interval": 9})
    with pytest.raises(ModelError, match="none of its blocks has attention"):
        ModelFile(path)
