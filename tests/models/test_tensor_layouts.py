"""Stacked and scaled tensors, against the same weights stored plainly."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.loading import decoder_weights
from pflash.models.model_file import ModelFile
from pflash.models.prediction_block import prediction_block_fault
from support.constructed import with_prediction_block
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.gguf_editing import decoded_elsewhere, rewrite

ONE = StoredTensor.from_floats([1])


def fused(source, target, endings=("weight", "bias")):
    stored, changes = GgufFile(source).tensors, {}
    for name, query in stored.items():
        if ".attn_q." in name and name.endswith(endings):
            names = [name.replace("attn_q", f"attn_{side}") for side in "qkv"]
            data = np.concatenate([stored[part].data for part in names], axis=2 - len(query.shape))
            shape = (sum(stored[part].shape[0] for part in names), *query.shape[1:])
            changes |= dict.fromkeys(names) | {name.replace("_q", "_qkv"): replace(query, shape=shape, data=data)}
    assert changes
    return rewrite(source, target, tensors=changes)


def logits_of(path, device):
    return all_logits(load(path, device), random_tokens(12), decoded=2)


@pytest.mark.parametrize("endings", [("weight", "bias"), ("weight",)])
@pytest.mark.parametrize("preset", ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-qwen35"])
def test_fused_qkv_changes_nothing(synthetic, fastest, tmp_path, preset, endings):
    path = synthetic(preset, "q8_0")
    wanted = logits_of(path, fastest)
    np.testing.assert_array_equal(logits_of(fused(path, tmp_path / "fused.gguf", endings), fastest), wanted)


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's programs are not on PATH")
def test_llama_cpp_reads_stacks_and_scales_as_we_do(synthetic, cpu, tmp_path):
    scales = {f"blk.{block}.ffn_up.scale": StoredTensor.from_floats([0.2]) for block in (0, 2)}
    scales["blk.1.ffn_down.scale"] = StoredTensor.from_floats([5])
    scaled = rewrite(synthetic("tiny-qwen3", "nvfp4"), tmp_path / "scaled.gguf", tensors=scales)
    path = fused(scaled, tmp_path / "fused.gguf")
    theirs = subprocess.run(["llama-simple", "-m", path, "-n", "1", "Once upon"], check=True, capture_output=True)
    tokenizer = ModelFile(path).tokenizer

    def best(file):
        return tokenizer.token_bytes(int(all_logits(load(file, cpu), tokenizer.encode("Once upon")[0])[-1].argmax()))

    assert theirs.stdout == b"Once upon" + best(path) + b"\n"
    assert best(path) != best(synthetic("tiny-qwen3", "nvfp4"))


def test_the_prediction_block_may_be_fused_and_scaled(synthetic, tmp_path):
    plain = with_prediction_block(synthetic("tiny-qwen35"), tmp_path / "plain.gguf", np.ones((256, 512)))
    halved = {f"blk.8.{name}.scale": StoredTensor.from_floats([0.5]) for name in ("attn_qkv", "nextn.eh_proj")}
    model = ModelFile(rewrite(fused(plain, tmp_path / "fused.gguf"), tmp_path / "scaled.gguf", tensors=halved))
    assert prediction_block_fault(model) is None
    got, wanted = (decoder_weights(file, None, True) for file in (model, ModelFile(plain)))
    for role in ("next.mixer_in", "next.token_in", "next.hidden_in"):
        for ours, theirs in zip(got[role], wanted[role], strict=True):
            assert ours.scale == 0.5
            np.testing.assert_array_equal(ours.data, theirs.data)


@pytest.mark.parametrize("type_name", ["nvfp4", "f8_e4m3"])
def test_each_matrix_takes_its_own_scale(synthetic, cpu, fastest, tmp_path, type_name):
    path, random = synthetic("tiny-qwen35", type_name), np.random.default_rng(0)
    beside, within = {}, {}
    for name, tensor in GgufFile(path).tensors.items():
        if tensor.type.name == type_name.upper():
            scale = random.uniform(0.3, 1.5)
            beside[name.replace(".weight", ".scale")] = StoredTensor.from_floats([scale])
            beside[name.replace(".weight", ".input_scale")] = StoredTensor.from_floats([0.01])
            within[name] = StoredTensor.from_floats(decoded_elsewhere(tensor) * scale)
    wanted = logits_of(rewrite(path, tmp_path / "within.gguf", tensors=within), cpu)
    got = logits_of(rewrite(path, tmp_path / "beside.gguf", tensors=beside), fastest)
    assert worst_row_error(got, wanted) < 0.1 < 0.5 < worst_row_error(logits_of(path, cpu), wanted)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.ffn_up.scale": StoredTensor.from_floats(np.ones(512))}, r"scale blk.0.ffn_up.scale.*\(512,\)"),
        ({"blk.0.ffn_up.scale": StoredTensor.from_floats([np.nan])}, "blk.0.ffn_up.scale is nan"),
        ({"blk.0.ffn_norm.scale": ONE}, "it has a tensor blk.0.ffn_norm.scale"),
        ({"blk.0.ffn_up.fp8_block_scale": ONE}, "it has a tensor blk.0.ffn_up.fp8_block_scale"),
        ({"blk.1.attn_k.scale": ONE}, "it has a tensor blk.1.attn_k.scale"),
        ({"blk.1.attn_k.weight": ONE}, "both blk.1.attn_qkv.weight and blk.1.attn_k.weight"),
        ({"blk.1.attn_qkv.bias": ONE}, r"blk.1.attn_qkv.bias has shape \(1,\).*\(512,\)"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(synthetic, tmp_path, tensors, message):
    path = fused(synthetic("tiny-qwen2", "q8_0"), tmp_path / "fused.gguf")
    with pytest.raises(ModelError, match=message):
        ModelFile(rewrite(path, tmp_path / "bad.gguf", tensors=tensors))
