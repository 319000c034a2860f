import copy
import json
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import torch

from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.errors import ModelError
from pflash.models.convert.conversion import convert
from pflash.models.convert.encoder_checkpoint import encoder_source_name
from pflash.models.encoder.encoder import Encoder, after_largest_pass
from pflash.models.encoder.file import EncoderFile
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.hub import download_checkpoint, locate_model
from pflash.models.loading import native_tensors
from pflash.models.tensor_types import TYPE_NAMED
from pflash_tools.synth import ENCODER_PRESETS, synthesize
from pflash_tools.training.adapted_encoder import PADDING, AdaptedEncoder
from support.adapters import seeded_adapter
from support.decoding import worst_row_error
from support.engines import llama_server
from support.gguf_editing import rewrite
from support.text_encoders import WINDOW, Reference, save_seeded_encoder
from support.texts import SAMPLES, numbered_lines

TEXTS = ["A cat sat.", "", "Café  owners\tsay: 12 ÜBER-cups, 長い!", "the quick brown fox " * 6, "x"]
KINDS = ["bert", "xlm-roberta"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return cache(lambda kind: save_seeded_encoder(kind, tmp_path_factory.mktemp(kind)))


def opened(path, device):
    return Encoder(EncoderFile(path), device)


@pytest.mark.parametrize("kind", KINDS)
def test_vectors_are_those_of_transformers(reference, device, kind):
    theirs = reference(kind)
    error = worst_row_error(opened(theirs.gguf, device).embed(TEXTS), theirs.embed(TEXTS))
    assert error < (3e-3 if device.is_gpu else 1e-5)


@pytest.mark.parametrize("type_name", ["f16", "q8_0"])
def test_a_vector_does_not_depend_on_its_batch(fastest, tmp_path, type_name):
    synthesize(ENCODER_PRESETS["tiny-encoder"], tmp_path / "e.gguf", TYPE_NAMED[type_name.upper()])
    encoder, texts = opened(tmp_path / "e.gguf", fastest), [*TEXTS, *numbered_lines(600).splitlines(), "long " * 500]
    together = encoder.embed(texts)
    assert np.array_equal(encoder.embed(texts[::-1]), together[::-1])
    for index in (0, 1, 300, -1):
        assert np.array_equal(encoder.embed([texts[index]])[0], together[index])
    assert encoder.embed([]).shape == (0, encoder.width)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_adds_its_products_to_a_second_set_of_blocks(reference, fastest, kind):
    theirs, plain = copy.deepcopy(reference(kind)), EncoderFile(reference(kind).gguf)
    before, adapter = theirs.embed(TEXTS), seeded_adapter(plain)
    for name, (up, down) in adapter.items():
        theirs.model.get_parameter(encoder_source_name(name)).data += torch.from_numpy(up @ down)
    encoder = Encoder(plain.with_adapter(adapter), fastest)
    assert worst_row_error(before, theirs.embed(TEXTS)) > 0.3
    assert worst_row_error(encoder.embed(TEXTS, adapted=True), theirs.embed(TEXTS)) < 0.05  # its blocks have 8 bits
    assert np.array_equal(encoder.embed(TEXTS), Encoder(plain, fastest).embed(TEXTS))


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_trained_on_the_model_that_the_engine_runs(reference, cpu, kind):
    model = EncoderFile(reference(kind).gguf)
    trained = AdaptedEncoder(model, 4, "cpu")
    for values in trained.parameters():
        values.data += 0.1 * torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
    rows = [torch.tensor(reference(kind).tokenizer.encode(text).ids) for text in TEXTS]
    wanted = trained(torch.nn.utils.rnn.pad_sequence(rows, True, PADDING)).detach().numpy()
    assert worst_row_error(Encoder(model.with_adapter(trained.adapter()), cpu).embed(TEXTS, True), wanted) < 0.05


def test_without_an_adapter_there_are_no_adapted_blocks(reference, cpu):
    with pytest.raises(_native.NativeError, match="fewer blocks"):
        opened(reference("bert").gguf, cpu).embed(TEXTS, adapted=True)


def test_a_long_text_is_the_weighted_mean_of_its_pieces(reference, cpu):
    theirs, text = reference("bert"), numbered_lines(12)
    opening, *ids, closing = theirs.tokenizer.encode(text).ids
    assert len(ids) > 2 * WINDOW
    pieces = [[opening, *part, closing] for part in np.array_split(ids, -(-len(ids) // (WINDOW - 2)))]
    wanted = np.average([theirs.embed_ids(piece) for piece in pieces], 0, [len(piece) for piece in pieces])
    assert worst_row_error(opened(theirs.gguf, cpu).embed(["a", text, "b"])[1:2], wanted[None]) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_very_long_texts_keep_all_their_tokens(reference, cpu, monkeypatch, kind):
    monkeypatch.setattr("pflash.models.encoder.encoder._BATCH_CHARACTERS", 9000)
    theirs, texts = reference(kind), ["a", SAMPLES["prose"] * 2, "", " " * 9000, SAMPLES["code"]]
    pieces = opened(theirs.gguf, cpu).cut(texts)
    inner = [part[1:-1].tolist() for part in np.split(pieces.tokens, np.cumsum(pieces.lengths)[:-1])]
    for text, end, count in zip(texts, np.cumsum(pieces.counts), pieces.counts, strict=True):
        assert [token for part in inner[end - count : end] for token in part] == theirs.tokenizer.encode(text).ids[1:-1]


@pytest.mark.parametrize("kind", KINDS)
def test_text_that_spells_a_mark_stays_text(reference, cpu, kind):
    encoder = opened(reference(kind).gguf, cpu)
    assert (encoder.cut(["a </s> <s> <pad> [SEP] [CLS] b"]).tokens[1:-1] > 3).all()


def test_norms_can_come_first_as_in_a_vision_tower(fastest):
    torch.manual_seed(0)
    gelu = torch.nn.GELU("tanh")
    layer = torch.nn.TransformerEncoderLayer(64, 2, 96, 0, gelu, batch_first=True, norm_first=True)
    last, table, positions = torch.nn.LayerNorm(64), torch.randn(9, 64), torch.randn(9, 64)
    for values in [*layer.parameters(), *last.parameters()]:
        values.data += 0.1 * torch.randn_like(values)
    parts = {"embedding_norm": layer.norm1, "0.mixer_norm": layer.norm2, "0.ffn_norm": last, "0.ffn_in": layer.linear1}
    parts |= {"0.ffn_out": layer.linear2, "0.mixer_out": layer.self_attn.out_proj}
    weights = {name: part.weight for name, part in parts.items()} | {f"{name}_bias": parts[name].bias for name in parts}
    weights |= {"0.mixer_in": layer.self_attn.in_proj_weight, "0.mixer_in_bias": layer.self_attn.in_proj_bias}
    weights |= {"embedding": table, "positions": positions}
    tensors = native_tensors({name: [StoredTensor.from_floats(it.detach().numpy())] for name, it in weights.items()})
    blocks = _native.BlocksShape(64, 1, 2, 96, 1e-5, _native.Activation.TANH_GELU, post_norm=False)
    shape = _native.EncoderShape(9, 9, blocks, _native.Pooling.MEAN)
    ours = _native.Encoder(fastest.backend, shape, tensors).embed(np.arange(9), [9], 0, 1)
    wanted = last(layer((table + positions)[None])).mean(1).detach().numpy()
    assert worst_row_error(ours[None], wanted) < (3e-3 if fastest.is_gpu else 1e-5)


def test_a_dry_run_counts_the_most_that_passes_need(reference, cpu):
    plain, counting = EncoderFile(reference("bert").gguf), _native.open_counting("cpu", False)
    model = plain.with_adapter(seeded_adapter(plain))
    after_largest_pass(model, counting, is_on_gpu=False)
    backend = _native.open_cpu(1, _native.cpu_kernel_sets()[0])
    encoder = Encoder(model, type(cpu)(backend, is_gpu=False))
    for adapted in (False, True):
        encoder.embed([""] * 300 + TEXTS, adapted)
    assert backend.peak_bytes == counting.peak_bytes


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "llama"}, {}, "is not a text encoder"),
        ({"bert.pooling_type": 4}, {}, "pool by the mean"),
        ({"bert.attention.head_count": 3}, {}, "heads must divide"),
        ({"bert.block_count": 3}, {}, "blk.2.attn_q.weight is missing"),
        ({"bert.context_length": 512}, {}, "position_embd.weight has shape"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "unsupported tokenizer"),
        ({"tokenizer.ggml.bos_token_id": 10**6}, {}, "outside the vocabulary"),
        ({}, {"cls.weight": StoredTensor.from_floats(np.ones(4))}, "has a tensor cls.weight"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(reference, cpu, tmp_path, metadata, tensors, message):
    with pytest.raises(ModelError, match=message):
        opened(rewrite(reference("bert").gguf, tmp_path / "bad.gguf", metadata, tensors), cpu)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "GELU"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "cross-encoder"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pool by the mean"),
        ("2_Dense/config.json", {}, "2_Dense"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "ByteLevel"}}, "WordPiece or"),
    ],
)
def test_a_checkpoint_that_would_give_other_vectors_is_refused(reference, tmp_path, name, change, message):
    path = shutil.copytree(reference("bert").folder, tmp_path / "copy") / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(ModelError, match=message):
        convert(tmp_path / "copy", tmp_path / "out.gguf", "f16", "name")


def by_llama_cpp(path, texts, folder):
    (folder / "template").write_text("{{ messages[0].content }}")
    flags = "--embeddings", "-t", 1, "--no-warmup"
    with llama_server(path, folder / "template", folder, *flags) as server:
        _, reply = server.send("/v1/embeddings", {"input": texts, "embd_normalize": -1})
    return np.array([item["embedding"] for item in reply["data"]])


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_agrees_and_we_load_what_it_quantises(reference, cpu, tmp_path, kind):
    path, quantised, texts = reference(kind).gguf, tmp_path / "q8_0.gguf", [TEXTS[0], TEXTS[3].strip()]
    ours = opened(path, cpu)
    assert worst_row_error(ours.embed(texts), by_llama_cpp(path, texts, tmp_path)) < 3e-3
    subprocess.run(["llama-quantize", path, quantised, "Q8_0", "1"], check=True, capture_output=True)
    theirs = opened(quantised, cpu)
    assert GgufFile(quantised).tensors["blk.0.ffn_up.weight"].type.name == "Q8_0"
    assert worst_row_error(theirs.embed(texts), ours.embed(texts)) < 5e-2
    assert theirs.fingerprint == ours.fingerprint != opened(reference(KINDS[kind == "bert"]).gguf, cpu).fingerprint


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2:f16", 5e-3),
        pytest.param("ibm-granite/granite-embedding-107m-multilingual:q8_0", 0.04, marks=pytest.mark.long),
    ],
)
def test_real_weights_give_the_tokens_and_vectors_of_transformers(fastest, tmp_path, name, tolerance):
    path = locate_model(f"hf:{name}", resolve_settings({}).cache_dir)
    ours = opened(path, fastest)
    theirs = Reference(download_checkpoint(name.partition(":")[0]), path, first_token_only="granite" in name)
    for text in SAMPLES.values():  # sentence-transformers strips a text, as SentencePiece does
        assert ours.model.tokenizer.encode(text).ids == theirs.tokenizer.encode(text.strip()).ids[1:-1]
    texts = [text[:150].strip() for text in (*TEXTS, *SAMPLES.values())]
    assert worst_row_error(ours.embed(texts), theirs.embed(texts)) < tolerance
    if shutil.which("llama-server"):
        assert worst_row_error(ours.embed(texts[2:4]), by_llama_cpp(path, texts[2:4], tmp_path)) < tolerance
