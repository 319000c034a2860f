"""llama.cpp as an independent reader of our files, and writer of files for us."""

import shutil
import subprocess

import pytest

from pflash import _native
from pflash.models.devices import Device
from pflash.models.gguf_file import GgufFile
from pflash.models.model_file import ModelFile
from support.decoding import DECODE, all_logits, feed, load, random_tokens, worst_row_error
from support.gguf_editing import dequantized

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's programs are not on PATH"),
]

PROMPT = "The three primary colours are red,"


def assert_same_greedy_start(path, device, count):
    theirs = subprocess.run(["llama-simple", "-m", path, "-n", str(count), PROMPT], check=True, capture_output=True)

    tokenizer, decoder = ModelFile(path).tokenizer, load(path, device)
    sequence = decoder.new_sequence()
    tokens = [int(feed(decoder, sequence, tokenizer.encode(PROMPT)[0])[-1].argmax())]
    while len(tokens) < count:
        tokens.append(int(feed(decoder, sequence, tokens[-1:], DECODE)[0].argmax()))
    assert theirs.stdout == PROMPT.encode() + b"".join(map(tokenizer.token_bytes, tokens)) + b"\n"


@pytest.mark.hub
@pytest.mark.parametrize("type_name", ["f16", "bf16", "q8_0", "q4_0"])
def test_converted_smollm_starts_the_same(smollm, cpu, type_name):
    assert_same_greedy_start(smollm("135M", type_name), cpu, 4)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen35"])
def test_every_converted_architecture_starts_the_same(seeded, cpu, name):
    assert_same_greedy_start(seeded(name).gguf, cpu, 8)


@pytest.mark.parametrize("recipe", ["Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1"])
def test_we_load_what_llama_quantize_writes(seeded, cpu, tmp_path, recipe):
    path, tokens = tmp_path / "quantised.gguf", random_tokens(16)
    subprocess.run(["llama-quantize", seeded("qwen35").gguf, path, recipe], check=True, capture_output=True)
    assert recipe.removesuffix("_M") in {tensor.type.name for tensor in GgufFile(path).tensors.values()}

    exact = Device(_native.open_cpu(2, "reference"), is_gpu=False)
    wanted = all_logits(load(dequantized(path, tmp_path / "f32.gguf"), cpu), tokens)
    assert worst_row_error(all_logits(load(path, exact), tokens, decoded=2), wanted) < 2e-3
