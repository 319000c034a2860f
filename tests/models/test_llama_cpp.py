"""llama.cpp as an independent reader of our files, and writer of files for us."""

import subprocess

import gguf
import numpy as np
import pytest

from pflash import _native
from pflash.models.gguf_file import GgufFile
from pflash.runtime.devices import Device
from pflash_tools.synth import preset, synthesize
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.gguf_editing import dequantized, finish
from support.llama_cpp import MARKS, PROMPT, assert_same_greedy_start

pytestmark = MARKS


@pytest.mark.hub
@pytest.mark.parametrize("type_name", ["f16", "bf16", "q8_0", "q4_0"])
def test_converted_smollm_starts_the_same(smollm, cpu, type_name):
    assert_same_greedy_start(smollm("135M", type_name), cpu, 4)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen35"])
def test_every_converted_architecture_starts_the_same(seeded, cpu, name):
    assert_same_greedy_start(seeded(name).gguf, cpu, 8)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4-mixture", "gemma4-small"])
def test_so_does_every_gemma_past_its_window(seeded, cpu, name):
    assert len(set(assert_same_greedy_start(seeded(name).gguf, cpu, 8, PROMPT * 9))) > 4


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1"])
def test_we_load_what_llama_quantize_writes(seeded, cpu, tmp_path, recipe):
    path = tmp_path / "quantised.gguf"
    subprocess.run(["llama-quantize", seeded("qwen35").gguf, path, recipe], check=True, capture_output=True)
    assert recipe.removesuffix("_M") in {tensor.type.name for tensor in GgufFile(path).tensors.values()}
    assert_agrees_with_its_f32_copy(path, cpu)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.long),
        {"attn_q": "IQ1_S", "attn_k": "IQ1_M", "attn_v": "NVFP4", "ffn_gate": "IQ1_M"},
    ],
)
def test_a_mix_of_the_smallest_types_from_llama_quantize(cpu, tmp_path, changes):
    mix = {
        "attn_q": "IQ2_XXS",
        "attn_k": "IQ2_XS",
        "attn_v": "IQ2_S",
        "attn_output": "IQ3_XXS",
        "ffn_gate": "IQ3_S",
        "ffn_up": "MXFP4",
        "ffn_down": "Q3_K",
        "token_embd": "Q2_K",
    } | changes
    source, path, importance = (tmp_path / name for name in ("f16.gguf", "mixed.gguf", "importance.gguf"))
    shape = preset("llama", (4, 2, 64, 64), blocks=1, ffn_width=256, vocabulary=512, tied=True)
    synthesize(shape, source, gguf.GGMLQuantizationType.F16)
    write_even_importance(source, importance)
    choices = [word for name, kind in mix.items() for word in ("--tensor-type", f"{name}={kind}")]
    command = ["llama-quantize", "--imatrix", importance, *choices, source, path, "Q2_K", "1"]
    subprocess.run(command, check=True, capture_output=True)
    written = {name.split(".")[-2]: tensor.type.name for name, tensor in GgufFile(path).tensors.items()}
    assert mix.items() <= written.items()
    assert_agrees_with_its_f32_copy(path, cpu)


def write_even_importance(model, path):
    """The IQ2 types are not written without an importance matrix."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in GgufFile(model).tensors.items():
        writer.add_tensor(f"{name}.in_sum2", np.ones((1, tensor.shape[-1]), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((1, 1), np.float32))
    finish(writer)


def assert_agrees_with_its_f32_copy(path, cpu):
    tokens = random_tokens(16)
    exact = Device(_native.open_cpu(2, "reference"), is_gpu=False)
    wanted = all_logits(load(dequantized(path, path.with_name("f32.gguf")), cpu), tokens)
    assert worst_row_error(all_logits(load(path, exact), tokens, decoded=2), wanted) < 2e-3
