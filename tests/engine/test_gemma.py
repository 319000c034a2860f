"""Gemma's decoders against `transformers`, on random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.errors import ModelError
from pflash.models.convert.conversion import convert
from pflash.models.fp8 import Fp8
from pflash.models.gguf_file import GgufFile
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from support.decoding import PREFILL, all_logits, feed, load, random_tokens, worst_row_error
from support.gguf_editing import rewrite
from support.seeded_gemmas import GEMMAS

TOKENS = random_tokens(640)
CUTS = (1, 70, 400, 600)  # one feed is longer than a ring has room for, and the ring goes round


def row_errors(got, wanted):
    return [worst_row_error(*rows) for rows in zip(got, wanted, strict=True)]


def assert_close(name, got, wanted, device):
    """In a mixture, rounding may tip a close choice of experts, and then the tokens that attend to that one differ."""
    assert np.quantile(row_errors(got, wanted), 0.5 if "mixture" in name else 1) < (2e-2 if device.is_gpu else 5e-3)


@pytest.mark.parametrize("name", GEMMAS)
def test_logits_past_the_window_agree_with_transformers(seeded, fastest, name):
    model = seeded(name)
    logits = all_logits(load(model.gguf, fastest), TOKENS, CUTS, decoded=6)
    assert_close(name, logits, model.logits(TOKENS), fastest)


@pytest.mark.parametrize("name", [name for name in GEMMAS if name.endswith("past-f16")])
def test_the_enlarged_weights_do_pass_f16(seeded, name):
    model, largest = seeded(name), []
    block = model.reference.model.layers[1]
    hooks = [
        part.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
        for part in (block.input_layernorm, block.mlp.down_proj)
    ]
    model.logits(TOKENS[:8])
    for hook in hooks:
        hook.remove()
    assert min(largest) > 65504


@pytest.mark.parametrize(("name", "in_full_layers"), [("gemma3", True), ("gemma4", False)])
def test_the_rows_of_an_image_see_all_of_it(seeded, fastest, name, in_full_layers):
    model, count, images = seeded(name), 300, {10: 30, 150: 90}  # the second is longer than the window
    values = np.random.default_rng(0).normal(size=(count, model.reference.config.hidden_size)).astype(np.float32)
    embeddings = _native.Embeddings(fastest.backend, values)
    inserts = [_native.Insert(embeddings, at, rows, at, 0, is_two_way=True) for at, rows in images.items()]
    decoder = load(model.gguf, fastest)
    feeds = [_native.Feed(decoder.new_sequence(), TOKENS[:count], count, inserts=inserts)]
    logits = _native.Pass(decoder, feeds, PREFILL).finish()

    with torch.no_grad():
        rows, causal = model.reference.model.embed_tokens(torch.tensor(TOKENS[:count])), torch.ones(count, count).tril()
        ahead = causal.clone()
        for at, length in images.items():
            rows[at : at + length] = torch.tensor(values[at : at + length])
            ahead[at : at + length, at : at + length] = 1
        seen = {
            "sliding_attention": ahead.triu(1 - model.reference.config.sliding_window),
            "full_attention": ahead if in_full_layers else causal,
        }
        masks = {kind: mask.log()[None, None] for kind, mask in seen.items()}
        assert_close(
            name, logits, model.reference(inputs_embeds=rows[None], attention_mask=masks).logits[0].numpy(), fastest
        )


def test_blocks_that_borrow_their_keys_need_not_run_for_earlier_tokens(seeded, fastest):
    decoder = load(seeded("gemma4-small").gguf, fastest)
    skipping, whole = decoder.new_sequence(), decoder.new_sequence()
    _native.Pass(decoder, [_native.Feed(skipping, TOKENS[:300])], PREFILL).finish()
    feed(decoder, whole, TOKENS[:300])
    assert_array_equal(feed(decoder, skipping, TOKENS[:4]), feed(decoder, whole, TOKENS[:4]))


@pytest.mark.parametrize("name", ["gemma4", "gemma4-small"])
@pytest.mark.parametrize(
    ("precision", "bound"), [({"kv": ("q8_0", "q8_0")}, 0.05), ({"fp8": Fp8(True, True)}, 0.3)], ids=["KV", "FP8"]
)
def test_lower_precision_stays_near(seeded, fastest, name, precision, bound):
    model, tokens = seeded(name), TOKENS[:340]
    if "fp8" in precision and not fastest.backend.multiplies_fp8:
        pytest.skip("this card has no FP8")
    logits = all_logits(load_decoder(ModelFile(model.gguf), fastest.backend, **precision), tokens, [310], decoded=2)
    assert bound / 20 < np.median(row_errors(logits, model.logits(tokens))[-40:]) < bound


def test_projections_that_borrowing_blocks_do_not_use_are_ignored(seeded, cpu, tmp_path):
    path = seeded("gemma4-small").gguf
    stored = GgufFile(path).tensors
    spare = {f"blk.4.attn_{name}.weight": stored[f"blk.0.attn_{name}.weight"] for name in ("k", "v", "k_norm")}
    older = rewrite(path, tmp_path / "older.gguf", tensors=spare)
    assert_array_equal(all_logits(load(older, cpu), TOKENS[:8]), all_logits(load(path, cpu), TOKENS[:8]))


@pytest.mark.parametrize(
    ("name", "dropped", "published"),
    [
        (
            "gemma3",
            ["rope_parameters", "layer_types", "rms_norm_eps", "tie_word_embeddings"],
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 512, "num_global_key_value_heads": 1}),
    ],
)
def test_a_configuration_in_its_published_form_converts_alike(seeded, tmp_path, name, dropped, published):
    folder = shutil.copytree(seeded(name).folder, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in config.items() if key not in dropped} | published
    (folder / "config.json").write_text(json.dumps({"model_type": name, "text_config": text}))
    convert(folder, tmp_path / "model.gguf", "f16", name)
    assert (tmp_path / "model.gguf").read_bytes() == seeded(name).gguf.read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention.sliding_window_pattern": [True] * 6}, "none of its blocks has attention to all tokens"),
        ({"attention.sliding_window_pattern": [True, False]}, "a valid number for each of 6 blocks"),
        ({"attention.shared_kv_layers": 5}, "borrow keys and values that no earlier block has"),
        ({"attention.head_count_kv": [2, 2, 1, 2, 2, 2]}, "layers of one kind differ"),
        ({"attn_logit_softcapping": 50.0}, "sets gemma4.attn_logit_softcapping"),
    ],
)
def test_metadata_that_cannot_be_right_is_refused(synthetic, tmp_path, changes, message):
    metadata = {f"gemma4.{key}": value for key, value in changes.items()}
    with pytest.raises(ModelError, match=message):
        ModelFile(rewrite(synthetic("tiny-gemma4-e"), tmp_path / "model.gguf", metadata))
