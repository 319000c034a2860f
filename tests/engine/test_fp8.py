"""The FP8 switches against `transformers`, with weights and activations that PyTorch rounds."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.errors import ModelError
from pflash.models.fp8 import Fp8
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.runtime.devices import open_device
from support.decoding import all_logits, random_tokens, worst_row_error

FLAGS = {
    "weights": {"fp8_weights": "1"},
    "pow2": {"fp8_weights": "1", "fp8_scales": "pow2"},
    "best": {"fp8_weights": "1", "fp8_scales": "best"},
    "not the head": {"fp8_weights": "1", "fp8_head": "off"},
    "not the delta net": {"fp8_weights": "1", "fp8_linear_attention": "off"},
    "prefill": {"fp8_prefill": "on"},
    "prefill, pow2": {"fp8_prefill": "on", "fp8_scales": "pow2"},
    "prefill, not the delta net": {"fp8_prefill": "on", "fp8_linear_attention": "off"},
    "everything": {"fp8_prefill": "on", "fp8_weights": "1", "fp8_scales": "best"},
}


def switches(name):
    return Fp8.of(resolve_settings(FLAGS[name]))


def rounded_block(block, rule):
    tight = block.abs().max() / 448
    power = torch.tensor(2.0 ** math.ceil(math.log2(tight)))
    scales = {"amax": [tight], "pow2": [power], "best": [tight, power]}[rule]
    tries = [(block * (1 / scale)).to(torch.float8_e4m3fn).float() * scale for scale in scales]
    return min(tries, key=lambda tried: (tried - block).double().square().sum())


def rounded(matrix, rule, per_row):
    height, width = (1, matrix.shape[1]) if per_row else (128, 128)
    bands = ([rounded_block(block, rule) for block in band.split(width, 1)] for band in matrix.split(height))
    return torch.cat([torch.cat(blocks, 1) for blocks in bands])


def rounded_logits(model, fp8, tokens):
    reference = copy.deepcopy(model.reference)
    with torch.no_grad():
        for name, layer in reference.named_modules():
            is_head, is_delta = name == "lm_head", "linear_attn" in name
            if not isinstance(layer, torch.nn.Linear) or (is_delta and not fp8.linear_attention):
                continue
            if is_head and not (fp8.weights and fp8.head):
                continue
            layer.weight.copy_(rounded(layer.weight, fp8.scales, per_row=is_head or is_delta or fp8.prefill))
            if fp8.prefill and not is_head:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0][0], "amax", per_row=True)[None])
        return reference(torch.tensor(tokens)[None]).logits[0].numpy()


def load(path, device, fp8):
    if fp8.prefill and not device.backend.multiplies_fp8:
        pytest.skip("this card or kernel set has no FP8 products")
    return load_decoder(ModelFile(path), device.backend, fp8=fp8)


@pytest.mark.parametrize(
    ("architecture", "name"), [("llama", "weights"), ("llama", "not the head"), *(("qwen35", name) for name in FLAGS)]
)
def test_logits_are_those_of_a_rounded_model(seeded, fastest, architecture, name):
    model, fp8, tokens = seeded(architecture), switches(name), random_tokens(24)
    wanted = rounded_logits(model, fp8, tokens)
    logits = all_logits(load(model.gguf, fastest, fp8), tokens, (7,), decoded=0 if fp8.prefill else 4)
    # An activation near a tie can round either way, and later layers then round differently too. With F16 activations
    # many do, so on a GPU the logits need only be clearly nearer to these than to those of any one other switch.
    if fp8.prefill and fastest.is_gpu:
        others = [
            replace(fp8, prefill=False, weights=True),
            replace(fp8, linear_attention=not fp8.linear_attention),
            replace(fp8, scales="amax" if fp8.scales == "pow2" else "pow2"),
        ]
        rivals = [model.logits(tokens), *(rounded_logits(model, other, tokens) for other in others)]
        assert np.linalg.norm(logits - wanted) < 0.8 * min(np.linalg.norm(logits - rival) for rival in rivals)
    else:
        effect = worst_row_error(model.logits(tokens), wanted)
        assert worst_row_error(logits, wanted) < (0.5 if fp8.prefill else 0.05) * effect


def test_decode_keeps_its_precision_under_fp8_prefill(seeded, fastest):
    path, tokens = seeded("qwen35").gguf, random_tokens(5)

    def decoded(fp8):
        decoder = load(path, fastest, fp8)
        return _native.Pass(decoder, [_native.Feed(decoder.new_sequence(), tokens, 5)], _native.Phase.DECODE).finish()

    assert np.array_equal(decoded(switches("prefill")), decoded(Fp8()))


def test_quantised_and_narrow_tensors_keep_their_type(synthetic, seeded, cpu):
    for path in (synthetic("tiny-llama", "q8_0"), seeded("odd").gguf):
        tokens = random_tokens(9)
        precise, asked = (all_logits(load(path, cpu, fp8), tokens) for fp8 in (Fp8(), switches("weights")))
        assert np.array_equal(precise, asked)


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize("name", ["weights", "not the head", "not the delta net"])
def test_the_plan_counts_what_is_converted(seeded, architecture, name):
    model = ModelFile(seeded(architecture).gguf)

    def weights(backend, fp8):
        load_decoder(model, backend, fp8=fp8)
        return backend.peak_bytes_for(_native.Use.WEIGHTS)

    real, counted, precise = (
        weights(open_device("cpu", 1).backend, switches(name)),
        weights(_native.open_counting("cpu", False), switches(name)),
        weights(_native.open_counting("cuda", False), Fp8()),
    )
    saved = precise - weights(_native.open_counting("cuda", False), switches(name))
    assert real == counted and saved > 0.1 * precise


def test_parking_keeps_the_converted_weights(seeded, fastest):
    decoder, tokens = load(seeded("qwen35").gguf, fastest, switches("best")), random_tokens(9)
    before = all_logits(decoder, tokens)
    decoder.park()
    decoder.unpark()
    assert np.array_equal(all_logits(decoder, tokens), before)


@pytest.mark.gpu
def test_kernels_without_fp8_refuse_it(seeded, gpu):
    portable = open_device(_native.GPU_BACKEND, kernels="portable")
    with pytest.raises(ModelError, match="--fp8-prefill needs an NVIDIA card of sm_89"):
        load_decoder(ModelFile(seeded("llama").gguf), portable.backend, fp8=switches("prefill"))
