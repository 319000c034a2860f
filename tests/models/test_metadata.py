"""Every key that bears on a reply is applied, refused or named."""

import json
import shutil
import sys

import gguf
import pytest

from pflash.engine.sampling import Sampling
from pflash.errors import ModelError
from pflash.models.convert.conversion import convert
from pflash.models.gguf_file import GgufFile
from pflash.models.model_file import ModelFile
from support.gguf_editing import finish, rewrite


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.version", 1),
        ("prism.hadamard.weight_names", ["blk.0.ffn_up.weight"]),
        ("other.weight_rotation", "random"),
        ("llama.attention.scale", 0.5),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 4096),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.attention.rope_pattern", [0, 0, 0, 0]),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.embedding_scale", 12.0),
        ("llama.hidden_activation", "gelu"),
        ("llama.rope.scaling.alpha", 1000.0),
        ("llama.not_yet_invented", 2),
    ],
)
def test_other_arithmetic_is_refused_by_name(synthetic, tmp_path, key, value):
    with pytest.raises(ModelError, match=f"sets {key} to .*--prefill-upstream-base"):
        ModelFile(rewrite(synthetic("tiny-llama", "q4_0"), tmp_path / "other.gguf", {key: value}))


def test_what_changes_nothing_is_accepted(synthetic, tmp_path, caplog):
    keys = {"vocab_size": 2048, "attention.scale": 0.125, "attention.causal": True, "attention.sliding_window": 32768}
    keys |= {"logit_scale": 1.0, "attn_logit_softcapping": 0.0, "use_parallel_residual": True, "pooling_type": 3}
    metadata = {f"llama.{key}": value for key, value in keys.items()}
    metadata |= {"quantize.imatrix.file": "a", "general.tensor_extra.prec_a4": [False], "packer.date": "today"}
    ModelFile(rewrite(synthetic("tiny-llama", "q4_0"), tmp_path / "same.gguf", metadata))
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["packer.date"]


def recommended(folder, **keys):
    """Through the `gguf` package's own names and types, where it has them."""
    writer = gguf.GGUFWriter(folder / "keys.gguf", "llama")
    for key, value in keys.items():
        if add := getattr(writer, f"add_sampling_{key}", None):
            add(value)
        else:
            writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
    finish(writer)
    return Sampling.recommended_by(GgufFile(folder / "keys.gguf"))


def test_every_sampling_default_is_read(tmp_path, caplog):
    keys = {"temp": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 0.125, "penalty_repeat": 1.25, "penalty_last_n": 64}
    off = {"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1}
    assert recommended(tmp_path, **keys, **off, penalty_present=1.5, penalty_freq=1) == Sampling(
        0.5, 0.75, 20, min_p=0.125, frequency_penalty=1, presence_penalty=1.5, repetition_penalty=1.25, rep_window=64
    )
    assert recommended(tmp_path, penalty_last_n=-1) == Sampling(rep_window=sys.maxsize)
    assert not caplog.messages


@pytest.mark.parametrize("keys", [{"mirostat": 2}, {"xtc_probability": 0.5}, {"sequence": "top_k"}, {"newer": 0.5}])
def test_a_sampler_that_we_lack_is_named(tmp_path, caplog, keys):
    assert recommended(tmp_path, **keys) == Sampling()
    assert f"general.sampling.{min(keys)} is" in caplog.text


@pytest.mark.parametrize("keys", [{"penalty_repeat": 0.0}, {"min_p": 5.0}, {"temp": float("nan")}])
def test_an_impossible_default_is_refused(tmp_path, keys):
    with pytest.raises(ModelError, match=f"general.sampling.{min(keys)} is .*must be a number from"):
        recommended(tmp_path, **keys)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"min_p": 0.25, "repetition_penalty": 1.5}, Sampling(min_p=0.25, repetition_penalty=1.5)),
        ({"presence_penalty": 2, "top_k": -1}, Sampling(presence_penalty=2, top_k=2**31 - 1)),
        ({"do_sample": False, "temperature": 0.5}, Sampling(0)),
    ],
)
def test_conversion_carries_the_checkpoints_defaults(seeded, tmp_path, config, wanted):
    folder = shutil.copytree(seeded("llama").folder, tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps(config))
    convert(folder, tmp_path / "out.gguf", "f16", "model")
    assert Sampling.recommended_by(GgufFile(tmp_path / "out.gguf")) == wanted
