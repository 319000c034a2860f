"""A bad file gets a message that names the cause."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.prompt.template import ChatTemplate
from support.decoding import all_logits
from support.gguf_editing import rewrite


def open_whole(path):
    model = ModelFile(path)
    return model, model.tokenizer, ChatTemplate.of(model)


def test_reads_what_the_gguf_package_reads(synthetic):
    path = synthetic("tiny-qwen35", "q5_k")
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }
    for tensor in theirs.tensors:
        stored = ours.tensors[tensor.name]
        assert (stored.type, stored.shape[::-1]) == (tensor.tensor_type, tuple(tensor.shape))
        assert stored.data.tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"<html>Not found</html>", "not a GGUF file.*web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[4:], "not a GGUF file.*pflash convert"),
        (lambda data: data[:6], "truncated"),
        (lambda data: data[:3000], "truncated"),
        (lambda data: data[:-100], r"truncated: tensor blk\.3\.ffn_down"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "version 9"),
        (lambda data: data[:8] + struct.pack("<Q", 2**62) + data[16:], "damaged"),
    ],
)
def test_damaged_files(synthetic, tmp_path, damage, message):
    (tmp_path / "bad.gguf").write_bytes(damage(synthetic("tiny-llama").read_bytes()))
    with pytest.raises(ModelError, match=f"bad.gguf.*{message}"):
        open_whole(tmp_path / "bad.gguf")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.gguf: model file not found"):
        ModelFile(tmp_path / "absent.gguf")
    with pytest.raises(ModelError, match="is a folder"):
        ModelFile(tmp_path)


TQ1_0 = StoredTensor(gguf.GGMLQuantizationType.TQ1_0, (512, 256), np.zeros((512, 54), np.uint8))
VECTOR = StoredTensor.from_floats(np.ones(255))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "unsupported architecture 'mamba'.*--prefill-upstream-base"),
        ({"general.architecture": "clip"}, {}, "a projector.*--mmproj"),
        ({"llama.embedding_length": None}, {}, "no llama.embedding_length"),
        ({"llama.block_count": "four"}, {}, "block_count must be of type int"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 3}, {}, "cannot share 3 KV heads"),
        ({"llama.rope.dimension_count": 66}, {}, "cannot rotate 66"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "RoPE scaling 'longrope'"),
        ({"llama.rope.scaling.factor": -2.0}, {}, "rope.scaling.factor is -2.0"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_log_multiplier": 1.0}, {}, "variant of YaRN"),
        ({"llama.expert_count": 8}, {}, "a mixture of 8 experts"),
        ({"tokenizer.ggml.model": "bert"}, {}, "unsupported tokenizer 'bert'"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0]}, {}, "a score for each token"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "unsupported pre-tokenizer 'falcon'"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "tokenizer is damaged"),
        ({"tokenizer.ggml.eos_token_id": 99999}, {}, "outside the vocabulary"),
        ({"tokenizer.chat_template": None}, {}, "--chat-template-file"),
        ({"tokenizer.chat_template": "{% if"}, {}, "chat template cannot be read"),
        ({}, {"blk.2.attn_k.weight": None}, "blk.2.attn_k.weight is missing"),
        ({}, {"blk.1.ffn_norm.weight": VECTOR}, r"blk.1.ffn_norm.weight has shape \(255,\).*\(256,\)"),
        ({}, {"blk.0.ffn_up.weight": TQ1_0}, "TQ1_0 in tensor blk.0.ffn_up.weight.*--prefill-upstream-base"),
        ({}, {"blk.0.ffn_down.bias": VECTOR}, "it has a tensor blk.0.ffn_down.bias"),
    ],
)
def test_unsupported_or_inconsistent_files(synthetic, tmp_path, metadata, tensors, message):
    with pytest.raises(ModelError, match=message):
        open_whole(rewrite(synthetic("tiny-llama"), tmp_path / "bad.gguf", metadata, tensors))


@settings(max_examples=150)
@given(data=st.data())
def test_a_changed_header_byte_is_refused_or_harmless(synthetic, cpu, tmp_path_factory, data):
    content = bytearray(synthetic("tiny-qwen35", "q4_0").read_bytes())
    table = content.index(b"token_embd.weight")
    at = data.draw(st.integers(0, 1200) | st.integers(table - 8, table + 2000))
    content[at] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "changed.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        decoder = load_decoder(open_whole(path)[0], cpu.backend)
    except ModelError as error:
        assert "changed.gguf" in str(error)
    else:
        assert all_logits(decoder, [1, 2, 3], decoded=1).shape == (3, 2048)
