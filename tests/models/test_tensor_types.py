"""Every weight that a kernel multiplies by, one at a time, against the `gguf` package."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from pflash.models.convert.writing import write_model
from pflash.models.gguf_file import StoredTensor
from pflash.models.model_file import TENSOR_TYPES
from pflash_tools.random_weights import random_tensor
from pflash_tools.synth import PRESETS
from support.decoding import all_logits, load
from support.gguf_editing import rewrite

WIDTH, ROWS = 256, 512
SHAPE = replace(PRESETS["tiny-qwen3"], vocabulary=ROWS, ffn_width=32, recurrent=(False,), heads=1, kv_heads=1)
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


def columns_seen(transparent, matrix, device, folder):
    """All columns by prefill, then a few from each half of each group by decode."""
    columns = [*range(WIDTH), *range(3, WIDTH, 7)]
    decoder = load(rewrite(transparent, folder / "model.gguf", tensors={"output.weight": matrix}), device)
    wanted = gguf.dequantize(matrix.data, matrix.type).T[columns]
    return all_logits(decoder, columns, decoded=len(columns) - WIDTH), wanted


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=lambda kind: kind.name)
def test_every_weight_is_what_gguf_says(transparent, device, kind, tmp_path):
    got, wanted = columns_seen(transparent, random_matrix(kind), device, tmp_path)
    np.testing.assert_allclose(got, wanted, rtol=2e-3 if device.is_gpu else 1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_those_weights_use_the_whole_codebook(name):
    """So the test above has compared every entry of ours."""
    matrix, theirs = random_matrix(gguf.GGMLQuantizationType[name]), getattr(gguf.quants, name)
    magnitudes = abs(gguf.dequantize(matrix.data, matrix.type))

    def directions(vectors):
        vectors = vectors.reshape(-1, theirs.grid_shape[1]).astype(float)
        return set(map(tuple, (vectors / vectors.max(axis=1, keepdims=True)).round(4).tolist()))

    assert directions(magnitudes) == directions(theirs.grid)


def test_mxfp4_exponents_beyond_the_range_of_f16(transparent, cpu, tmp_path):
    matrix = random_matrix(gguf.GGMLQuantizationType.MXFP4)
    matrix.data[:, ::17] = np.linspace(0, 230, ROWS).astype(np.uint8)[:, None]
    got, wanted = columns_seen(transparent, matrix, cpu, tmp_path)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-41)
