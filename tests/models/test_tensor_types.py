"""Every weight that a kernel multiplies by, one at a time, against the `gguf` package."""

import gguf
import numpy as np
import pytest

from pflash.models.convert.writing import write_model
from pflash.models.gguf_file import StoredTensor
from pflash.models.tensor_types import TENSOR_TYPES, TYPE_NAMED
from pflash_tools.random_weights import random_tensor
from pflash_tools.synth import preset
from support.decoding import all_logits, load
from support.gguf_editing import decoded_elsewhere, rewrite

WIDTH, ROWS = 256, 512
SHAPE = preset("qwen3", (1, 1, 128, 128), blocks=1, ffn_width=32, vocabulary=ROWS)
CODEBOOKS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


@pytest.fixture(scope="module")
def transparent(tmp_path_factory):
    """A model whose logits for token i are column i of its output matrix."""

    def source(name, shape, _):
        if name == "token_embd.weight":
            return 100 * np.eye(*shape, dtype=np.float32)
        return np.full(shape, WIDTH**-0.5 if name == "output_norm.weight" else 0, np.float32)

    path = tmp_path_factory.mktemp("transparent") / "model.gguf"
    write_model(path, SHAPE, {}, gguf.GGMLQuantizationType.F32, source)
    return path


def random_matrix(kind):
    data = random_tensor(0, "output.weight", (ROWS, WIDTH), kind).view(np.uint8).reshape(ROWS, -1)
    return StoredTensor(kind, (ROWS, WIDTH), data)


def columns_seen(transparent, matrix, device, folder, scale=None):
    """All columns by prefill, then a few from each half of each group by decode."""
    columns = [*range(WIDTH), *range(3, WIDTH, 7)]
    tensors = {"output.weight": matrix, "output.scale": scale and StoredTensor.from_floats([scale])}
    decoder = load(rewrite(transparent, folder / "model.gguf", tensors=tensors), device)
    wanted = decoded_elsewhere(matrix).T[columns] * (scale or 1)
    return all_logits(decoder, columns, decoded=len(columns) - WIDTH), wanted


def assert_seen(got, wanted, device, kind, rtol=1e-5, atol=1e-6):
    """Decode is as exact as that. Two CPU kernel sets round the weights for prefill, by a known most."""
    np.testing.assert_allclose(got[WIDTH:], wanted[WIDTH:], rtol=rtol, atol=atol)
    kernels = device.backend.description
    if kernels.startswith("cpu (amx") and kind.name not in ("F32", "F16", "BF16", "F8_E4M3"):
        rtol, atol = 2**-7, max(atol, 2**-126)  # both sides are BF16, without subnormals
    if kernels.startswith("cpu (avx512") and kind.name in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS"):
        atol = 0.75 * abs(wanted).max() / 127  # half a step, and a quarter from finding it in fixed point
    np.testing.assert_allclose(got[:WIDTH], wanted[:WIDTH], rtol=rtol, atol=atol)


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=lambda kind: kind.name)
def test_every_weight_is_what_gguf_says(transparent, device, kind, tmp_path):
    got, wanted = columns_seen(transparent, random_matrix(kind), device, tmp_path)
    # A card takes a group's minimum off in F16, which leaves the rounding of the two terms in a small difference.
    slack = 2**-11 * abs(wanted).max() if device.is_gpu and kind.name in ("Q2_K", "Q4_K", "Q5_K") else 1e-6
    assert_seen(got, wanted, device, kind, rtol=2e-3 if device.is_gpu else 1e-5, atol=slack)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_those_weights_use_the_whole_codebook(name):
    """So the test above has compared every entry of ours."""
    matrix, theirs = random_matrix(gguf.GGMLQuantizationType[name]), getattr(gguf.quants, name)
    magnitudes = abs(gguf.dequantize(matrix.data, matrix.type))

    def directions(vectors):
        vectors = vectors.reshape(-1, theirs.grid_shape[1]).astype(float)
        return set(map(tuple, (vectors / vectors.max(axis=1, keepdims=True)).round(4).tolist()))

    assert directions(magnitudes) == directions(theirs.grid)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M"])
def test_every_vector_of_the_iq1_codebook_is_among_those_weights(name):
    data = random_matrix(TYPE_NAMED[name]).data
    if name == "IQ1_S":
        low, high = data[:, 2:34], data[:, 34:].copy().view(np.uint16)[..., None] >> np.arange(0, 12, 3)
    else:
        low, high = data[:, :32], data[:, 32:48, None] >> np.array([0, 4])
    assert len(np.unique(low | (high.reshape(low.shape) & 7) << 8)) == 2048


@pytest.mark.parametrize("name", ["NVFP4", "F8_E4M3", "Q4_1"])
def test_every_8_bit_float_and_a_scale_beside_the_tensor(transparent, device, name, tmp_path):
    matrix = random_matrix(TYPE_NAMED[name])
    if name == "NVFP4":
        matrix.data.reshape(-1, 36)[:, :4] = np.arange(ROWS * 16).reshape(-1, 4) * 37 % 128
    if name == "F8_E4M3":
        matrix.data[:] = np.resize([code for code in range(256) if code & 127 != 127], matrix.data.shape)
    got, wanted = columns_seen(transparent, matrix, device, tmp_path, scale=0.37)
    assert_seen(got, wanted, device, matrix.type, rtol=2e-3 if device.is_gpu else 1e-5)


def test_mxfp4_exponents_beyond_the_range_of_f16(transparent, cpu, tmp_path):
    matrix = random_matrix(gguf.GGMLQuantizationType.MXFP4)
    matrix.data[:, ::17] = np.linspace(0, 230, ROWS).astype(np.uint8)[:, None]
    got, wanted = columns_seen(transparent, matrix, cpu, tmp_path)
    assert_seen(got, wanted, cpu, matrix.type, atol=1e-41)
