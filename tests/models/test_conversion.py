import json
import shutil

import pytest

from pflash.errors import ModelError
from pflash.models.convert.conversion import CONVERSION_TYPES, convert
from pflash.models.hub import locate_model
from pflash.models.hub_names import choose_file
from pflash.models.model_file import ModelFile
from support.decoding import all_logits, load, random_tokens, worst_row_error
from support.servers import run_module

TOLERANCES = {"f16": 5e-3, "bf16": 3e-2, "q8_0": 8e-2, "q4_0": 0.6}


@pytest.mark.parametrize("type_name", CONVERSION_TYPES)
def test_the_command_writes_each_type(seeded, cpu, tmp_path, type_name):
    model, output, tokens = seeded("qwen3"), tmp_path / "out.gguf", random_tokens(20)
    assert run_module("pflash_tools", "convert", model.folder, output, "--type", type_name).returncode == 0
    assert ModelFile(output).tensors["blk.0.ffn_up.weight"].type.name == type_name.upper()
    assert worst_row_error(all_logits(load(output, cpu), tokens), model.logits(tokens)) < TOLERANCES[type_name]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'.*--prefill-upstream-base"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE scaling 'longrope'.*--prefill-upstream-base"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": -4}}, "factor must be a positive number, not -4"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor must be a positive number"),
        ({"num_hidden_layers": 4}, "has no tensor layers.3"),
        ({"num_hidden_layers": 2}, "it has a tensor layers.2"),
        ({"intermediate_size": 256}, "config.json implies"),
    ],
)
def test_a_failed_conversion_leaves_the_old_file(seeded, tmp_path, changes, message):
    folder = shutil.copytree(seeded("llama").folder, tmp_path / "checkpoint")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    (tmp_path / "out.gguf").write_text("earlier work")
    with pytest.raises(ModelError, match=message):
        convert(folder, tmp_path / "out.gguf", "f16", "name")
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["earlier work"]


def test_truncated_safetensors(seeded, tmp_path):
    folder = shutil.copytree(seeded("llama").folder, tmp_path / "checkpoint")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match="truncated or damaged"):
        convert(folder, tmp_path / "out.gguf", "f16", "name")


def test_a_repositorys_file_is_chosen_by_type():
    names = ["M-BF16.gguf", "M-F16.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-Q2_K.gguf"]
    assert [choose_file("a/b", names, wanted) for wanted in ("f16", "bf16", "")] == [names[1], names[0], names[2]]
    with pytest.raises(ModelError, match=r"q8_0.*M-Q2_K\.gguf"):
        choose_file("a/b", names, "q8_0")


def test_a_malformed_hub_name(tmp_path):
    with pytest.raises(ModelError, match="hf:owner/repo"):
        locate_model("hf:no-owner", tmp_path)
