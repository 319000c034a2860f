"""Projector files, good and bad, and what they make of an image before the tower."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from transformers import Idefics3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from pflash import _native
from pflash.errors import ModelError
from pflash.models.convert.conversion import convert_projector
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import TYPE_NAMED
from pflash.models.vision.projector import Projector
from pflash.models.vision.resizing import resized
from pflash.models.vision.sizing import Sizer
from pflash_tools.synth_projectors import PROJECTOR_PRESETS, synthesize_projector
from support.commands import run_in_process
from support.gguf_editing import rewrite
from support.seeded_towers import drawing

QWEN, SMOL, GEMMA = (PROJECTOR_PRESETS[f"{name}-vision"] for name in ("qwen3.8-27b", "smollm2-135m", "gemma-4-31b"))
PRESETS = ("tiny-qwen35", "tiny-llama", "tiny-gemma3", "tiny-gemma4")
SIDES = st.integers(1, 32768) | st.integers(1, 2000)
ONE = StoredTensor.from_floats(np.ones(1))


def embeddings(path, model, device):
    projector = Projector(path, ModelFile(model), most_tokens=20)
    return projector.load(device.backend).encode(projector.patches(drawing(90, 70)), 0)[0].embeddings.read()


@given(SIDES, SIDES)
@example(1920, 1080)
@example(1, 30000)
@settings(max_examples=200)
def test_sizes_are_those_of_transformers(width, height):
    size, ratio = (width, height), max(width, height) / min(width, height)
    if ratio <= 200:  # or it refuses the image
        assert Sizer(QWEN, None, None).sizes(size) == [smart_resize(height, width, 32, 64 * 1024, 4096 * 1024)[::-1]]
    assert Sizer(GEMMA, None, None).sizes(size) == [get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)[::-1]]
    high, wide = get_resize_output_image_size(np.empty((0, height, width)), 2048)
    processor = Idefics3ImageProcessorPil()
    processor.resize = lambda image, size, resample: (size.width, size.height)
    assert Sizer(SMOL, None, None).sizes(size) == [
        (wide, high),
        processor.resize_for_vision_encoder(np.empty((0, high, wide)), 512),
    ]


@given(SIDES, SIDES, st.integers(1, 3000), st.integers(1, 3000), st.sampled_from([QWEN, GEMMA]))
@settings(max_examples=200)
def test_no_image_passes_the_bound_on_tokens(width, height, least, most, shape):
    ((wide, high),) = Sizer(shape, least, most).sizes((width, height))
    assert wide % shape.token_side == high % shape.token_side == 0
    assert 0 < wide * high <= max(4, most) * shape.token_side**2


def test_a_lower_bound_raises_the_usual_upper_one():
    assert Sizer(GEMMA, 1120, None).sizes((64, 64)) == [(33 * 48, 33 * 48)]


@pytest.mark.parametrize("resampling", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
def test_resizing_in_strips_changes_no_pixel(monkeypatch, resampling):
    seeded = np.random.default_rng(0)
    image = Image.fromarray(seeded.choice(np.array([0, 1, 90, 200, 255], np.uint8), (300, 400, 3)))
    sizes = [(400, 288), (512, 300), (400, 300), (200, 150), (800, 900), *seeded.integers(128, 600, (8, 2)).tolist()]
    monkeypatch.setattr("pflash.models.vision.resizing._threads", lambda: 3)
    for number, size in enumerate(map(tuple, sizes)):
        monkeypatch.setattr("pflash.models.vision.resizing._STRIP_PIXELS", (50_000, 200_000)[number % 2])
        wanted = image.resize((size[0], 300), resampling).resize(size, resampling)
        assert_array_equal(resized(image, size, resampling), wanted)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_dry_run_covers_any_image(seeing, preset):
    projector = Projector(seeing(preset)[1], ModelFile(seeing(preset)[0]), most_tokens=100)
    counting, real = _native.open_counting("cpu", False), _native.open_cpu(1, _native.cpu_kernel_sets()[0])
    projector.after_largest_image(counting)
    tower = projector.load(real)
    for size in ((1, 1), (1, 3000), (3000, 1), (300, 300), (640, 200)):
        patches = projector.patches(Image.new("RGB", size, "teal"))
        assert len(patches.layout.tokens) <= projector.most_tokens
        assert np.isfinite(tower.encode(patches, 0)[0].embeddings.read()).all()
    assert real.peak_bytes <= counting.peak_bytes


def test_the_quirks_of_published_files_change_nothing(seeing, cpu, tmp_path):
    model, path = seeing("tiny-llama")
    swapped = {}
    for name, tensor in GgufFile(path).tensors.items():
        swapped[name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")] = tensor
    assert_array_equal(
        embeddings(rewrite(path, tmp_path / "a", tensors=swapped), model, cpu), embeddings(path, model, cpu)
    )

    model, path = seeing("tiny-gemma4")
    keys = {
        "clip.projector_type": None,
        "clip.vision.projector_type": "gemma4v",
        "clip.vision.projector.scale_factor": None,
    }
    more = dict.fromkeys(["a.blk.0.attn_q.input_min", "mm.a.input_projection.weight", "v.blk.0.out_scale.weight"], ONE)
    assert_array_equal(embeddings(rewrite(path, tmp_path / "b", keys, more), model, cpu), embeddings(path, model, cpu))


@pytest.mark.parametrize(
    ("keys", "tensors", "problem"),
    [
        ({"general.architecture": "bert"}, {}, "is not a projector: its architecture is 'bert'"),
        ({"clip.projector_type": "pixtral"}, {}, "unsupported projector type 'pixtral'; supported: qwen3vl_merger"),
        ({"clip.use_silu": True}, {}, "its activation is SiLU"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "image_std must be a usable number"),
        ({"clip.vision.attention.head_count": 3}, {}, "does not make 3 heads"),
        ({"clip.vision.block_count": 10**6}, {}, "tensors are missing"),
        ({"clip.vision.patch_size": 0}, {}, "patch_size is 0"),
        ({}, {"mm.2.bias": None}, "tensor mm.2.bias is missing"),
        ({}, {"v.deepstack.1.fc1.bias": ONE}, "it has a tensor v.deepstack.1.fc1.bias"),
    ],
)
def test_a_bad_projector_is_refused_by_name(seeing, tmp_path, keys, tensors, problem):
    model, path = seeing("tiny-qwen35")
    with pytest.raises(ModelError, match=f"bad.gguf: .*{problem}"):
        Projector(rewrite(path, tmp_path / "bad.gguf", keys, tensors), ModelFile(model))


def test_another_models_projector_is_refused_by_name(seeing, synthetic, tmp_path):
    model, path = seeing("tiny-qwen35")
    wider = replace(PROJECTOR_PRESETS["tiny-qwen35-vision"], output_width=512)
    synthesize_projector(wider, tmp_path / "wider.gguf", TYPE_NAMED["F16"])
    sections = {"qwen35.rope.dimension_sections": [16, 8, 8, 0]}
    for projector, file, problem in (
        (seeing("tiny-llama")[1], ModelFile(model), "its type idefics3 serves llama, and the model is qwen35"),
        (tmp_path / "wider.gguf", ModelFile(model), "its embeddings are 512 wide, and the model's 256"),
        (path, ModelFile(synthetic("tiny-qwen35")), "the model has no token <.image_pad.>"),
        (path, ModelFile(model, sections), "the model shares its rotary pairs"),
    ):
        with pytest.raises(ModelError, match=f"{projector.name}: is not the projector of tiny-qwen35.*: {problem}"):
            Projector(projector, file)


def test_a_checkpoint_without_a_tower_has_no_projector(seeded, tmp_path):
    with pytest.raises(ModelError, match="has no vision tower"):
        convert_projector(seeded("llama").folder, tmp_path / "mmproj.gguf", "f16", "llama")


def test_the_commands_write_a_model_and_its_projector(seeded_tower, tmp_path):
    model, projector, checkpoint = tmp_path / "model.gguf", tmp_path / "mmproj.gguf", seeded_tower("llama")
    run_in_process("convert", checkpoint.folder, model, "--type", "q8_0", "--mmproj", projector)
    assert Projector(projector, ModelFile(model)).shape == checkpoint.projector().shape
    run_in_process("synth", "tiny-llama", model, "--image-tokens")
    run_in_process("synth", "tiny-llama-vision", projector)
    assert Projector(projector, ModelFile(model)).shape.most_tiles == 2
