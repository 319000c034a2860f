"""A few blocks of each published Gemma and its projector, at their real widths, on a card against the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from pflash.models.layers import Experts
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import TYPE_NAMED
from pflash.models.vision.projector import Projector
from pflash.models.vision.shape import VisionShape
from pflash_tools.gemma_shapes import gemma
from pflash_tools.synth import synthesize
from pflash_tools.synth_projectors import synthesize_projector
from support.decoding import load, random_tokens
from support.seeded_towers import drawing, logits_with_images

SIGLIP = VisionShape("gemma3", 1152, 1, 16, 4304, 14, 4, 64, 0)
LARGE = VisionShape("gemma4v", 1152, 1, 16, 4304, 16, 3, 1024, 0, is_standardised=True)
SMALL = VisionShape("gemma4v", 768, 1, 12, 3072, 16, 3, 1024, 0)
UNIFIED = VisionShape("gemma4uv", 3840, 0, 0, 0, 48, 1, 1120, 0)
BORROWING, MIXED = {"borrowers": 2, "input_width": 256}, {"experts": Experts(16, 8, 704, fused=True)}
SIZES = {
    "3, 4B": (SIGLIP, "gemma3", 2560, [10240] * 2, (8, 4, 256), (8, 4, 256), 1024, {}),
    "3, 27B": (SIGLIP, "gemma3", 5376, [21504] * 2, (32, 16, 128), (32, 16, 128), 1024, {}),
    "4, E2B": (SMALL, "gemma4", 1536, [6144] * 2 + [12288] * 2, (8, 1, 256), (8, 1, 512), 512, BORROWING),
    "4, E4B": (SMALL, "gemma4", 2560, [10240] * 4, (8, 2, 256), (8, 2, 512), 512, BORROWING),
    "4, 12B": (UNIFIED, "gemma4", 3840, [15360] * 2, (16, 8, 256), (16, 1, 512), 1024, {}),
    "4, 26B": (LARGE, "gemma4", 2816, [2112] * 2, (16, 8, 256), (16, 2, 512), 1024, MIXED),
    "4, 31B": (LARGE, "gemma4", 5376, [21504] * 2, (32, 16, 256), (32, 4, 512), 1024, {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SIZES)
def test_an_image_and_text_past_the_window(name, gpu, cpu, tmp_path):
    tower, *sizes, more = SIZES[name]
    shape, paths = gemma(*sizes, interval=2, vocabulary=2048, **more), (tmp_path / "m.gguf", tmp_path / "p.gguf")
    synthesize(shape, paths[0], TYPE_NAMED["Q4_K"])
    synthesize_projector(replace(tower, output_width=shape.width), paths[1], TYPE_NAMED["F16"])
    projector, text = Projector(paths[1], ModelFile(paths[0])), random_tokens(850, 1500) + 20
    parts = [text[:30], drawing(300, 200), text[30:]]
    got, wanted = (
        logits_with_images(load(paths[0], it), projector.load(it.backend), projector, parts, decoded=4)[2]
        for it in (gpu, cpu)
    )
    errors = np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    # The CPU rounds activations to 8 bits. Where a router's choice is close, a row may differ by more.
    assert max(np.median(rows) for rows in (errors, errors[40:240], errors[-4:])) < 0.03
    assert errors.max() < (0.5 if shape.experts else 0.05)
