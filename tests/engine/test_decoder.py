"""Logits against `transformers`, and tensor types against `gguf`."""

import numpy as np
import pytest
import torch
import transformers

from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.tensor_types import TENSOR_TYPES
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.gguf_editing import dequantized, rewrite
from support.seeded_models import CONFIGS

CHUNKS = (1, 3, 70, 256, 257)


@pytest.mark.parametrize("cuts", [(), CHUNKS], ids=["whole", "in chunks"])
@pytest.mark.parametrize("name", CONFIGS)
def test_seeded_models_agree_with_transformers(seeded, device, name, cuts):
    model, tokens = seeded(name), random_tokens(300)
    if name == "odd" and device.is_gpu:
        with pytest.raises(ModelError, match="on a GPU"):
            load(model.gguf, device)
        return
    logits = all_logits(load(model.gguf, device), tokens, cuts, decoded=6)
    assert worst_row_error(logits, model.logits(tokens)) < (2e-2 if device.is_gpu else 5e-3)


@pytest.mark.hub
@pytest.mark.parametrize("cuts", [(), (5, 64)], ids=["whole", "in chunks"])
def test_real_smollm_agrees_with_transformers(smollm, cpu, cuts):
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(repository).encode(transformers.pipeline.__doc__)[:120]
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        wanted = reference(torch.tensor([tokens])).logits[0]

    exact = all_logits(load(smollm("135M", "f16"), cpu), tokens, cuts, decoded=8)
    assert worst_row_error(exact, wanted.numpy()) < 1e-2
    quantised = torch.tensor(all_logits(load(smollm("135M"), cpu), tokens, cuts, decoded=8))
    divergence = torch.kl_div(quantised.log_softmax(-1), wanted.log_softmax(-1), log_target=True).sum(-1)
    assert divergence.mean() < 0.02


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=lambda kind: kind.name)
def test_every_type_means_what_gguf_says(synthetic, cpu, device, kind, tmp_path):
    path, tokens = synthetic("tiny-qwen2", kind.name), random_tokens(24)
    wanted = all_logits(load(dequantized(path, tmp_path / "f32.gguf"), cpu), tokens)
    logits = all_logits(load(path, device), tokens, decoded=3)
    # The fast kernels round activations to 8 bits.
    assert worst_row_error(logits, wanted) < (2e-3 if "reference" in device.backend.description else 5e-2)


def test_merged_tensors_and_a_prediction_block_change_nothing(seeded, device, tmp_path):
    path, tokens = seeded("qwen35").gguf, random_tokens(20)
    stored, changes = GgufFile(path).tensors, {}
    for block in (0, 1, 2, 4):
        for merged, names in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            parts = [stored[f"blk.{block}.{name}.weight"] for name in names]
            data = np.concatenate([part.data for part in parts])
            changes[f"blk.{block}.{merged}.weight"] = StoredTensor(parts[0].type, (len(data), 256), data)
            changes |= {f"blk.{block}.{name}.weight": None for name in names}
    changes["blk.5.nextn.enorm.weight"] = changes["blk.5.attn_norm.weight"] = stored["output_norm.weight"]
    metadata = {
        "qwen35.block_count": 6,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.full_attention_interval": 2,  # wrong, and overridden by the list
        "qwen35.attention.recurrent_layers": [True, True, True, False, True, False],
    }
    newer = rewrite(path, tmp_path / "newer.gguf", metadata, changes)
    np.testing.assert_array_equal(
        all_logits(load(newer, device), tokens, decoded=2), all_logits(load(path, device), tokens, decoded=2)
    )


def test_rope_factors_divide_the_frequencies(seeded, cpu, tmp_path):
    path, tokens = seeded("llama").gguf, random_tokens(80)
    factors = StoredTensor.from_floats(50 ** (np.arange(32) / 32))  # the same as a base 50 times larger
    by_factors = rewrite(path, tmp_path / "factors.gguf", tensors={"rope_freqs.weight": factors})
    by_base = rewrite(path, tmp_path / "base.gguf", {"llama.rope.freq_base": 500000.0})
    plain, scaled, wanted = (all_logits(load(file, cpu), tokens) for file in (path, by_factors, by_base))
    assert worst_row_error(scaled, wanted) < 2e-3 < worst_row_error(plain, wanted)
