"""RoPE scaling against `transformers`, through conversion and from metadata as other converters write it."""

import shutil
import subprocess

import pytest

from pflash.models.model_file import ModelFile
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.gguf_editing import rewrite
from support.seeded_models import CONFIGS, save_seeded_model

ORIGINAL = {"original_max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
SCALINGS = {
    "llama3": (
        "llama",
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    ),
    "linear": ("llama", {"rope_type": "linear", "factor": 4.0}),
    "yarn": ("qwen2", YARN),
    "yarn on a part of each head": ("qwen35", YARN),
    "yarn with its own bounds": ("qwen3", YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3}),
    "yarn with two strengths": ("llama", YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}),
}
TOKENS = random_tokens(200)


def scaled_model(name, folder, **changes):
    architecture, scaling = SCALINGS[name]
    config = CONFIGS[architecture]()
    config.rope_parameters |= scaling
    config.update(changes)
    return save_seeded_model(architecture, folder, config)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SCALINGS)
def test_a_converted_model_agrees_with_transformers(seeded, request, tmp_path, name, where):
    device, model = request.getfixturevalue(where), scaled_model(name, tmp_path)
    wanted = model.logits(TOKENS)
    assert worst_row_error(seeded(SCALINGS[name][0]).logits(TOKENS), wanted) > 0.04, "the scaling must matter"
    logits = all_logits(load(model.gguf, device), TOKENS, decoded=4)
    assert worst_row_error(logits, wanted) < (2e-2 if device.is_gpu else 5e-3)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("yarn", {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 1024}),
        ("linear", {"scale_linear": 4.0}),
        (
            "yarn with its own bounds",
            {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 1024}
            | {"scaling.yarn_beta_fast": 8.0, "scaling.yarn_beta_slow": 2.0, "scaling.yarn_attn_factor": 1.3},
        ),
    ],
)
def test_metadata_alone_turns_scaling_on(seeded, cpu, tmp_path, name, keys):
    architecture = SCALINGS[name][0]
    metadata = {f"{architecture}.rope.{key}": value for key, value in keys.items()}
    path = rewrite(seeded(architecture).gguf, tmp_path / "scaled.gguf", metadata)
    assert worst_row_error(all_logits(load(path, cpu), TOKENS), scaled_model(name, tmp_path).logits(TOKENS)) < 5e-3


def test_yarn_lengthens_the_context(tmp_path):
    assert ModelFile(scaled_model("yarn", tmp_path, max_position_embeddings=1024).gguf).shape.context == 4096


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's programs are not on PATH")
@pytest.mark.parametrize("name", ["llama3", "yarn with two strengths"])
def test_llama_cpp_reads_our_scaling_the_same_way(tmp_path, name):
    model, prompt = scaled_model(name, tmp_path), "The three primary colours are red, yellow and blue. " * 5
    theirs = subprocess.run(["llama-simple", "-m", model.gguf, "-n", "8", prompt], check=True, capture_output=True)
    tokenizer = ModelFile(model.gguf).tokenizer
    tokens = tokenizer.encode(prompt)[0].tolist()
    for _ in range(8):
        tokens.append(int(model.logits(tokens)[-1].argmax()))
    assert theirs.stdout == b"".join(map(tokenizer.token_bytes, tokens)) + b"\n"
