import json
import math

import numpy as np
import pytest

import pflash
from pflash.models.loading import as_floats
from pflash.models.model_file import TENSOR_TYPES, ModelFile
from pflash.models.shape import tensor_shapes
from pflash_tools.synth import PRESETS
from support.prompts import conversation, prompt_of
from support.servers import run_module
from support.texts import numbered_lines

LONG = [{"role": "user", "name": "ana", "content": [{"type": "text", "text": numbered_lines(150) + "\n\nWhich 語?"}]}]
RECORDS = [{"id": 7, "messages": LONG}, {"messages": conversation("user", "Hi\u2028there")}]


def pflash_command(*arguments, **options):
    return run_module("pflash_tools", *arguments, **options)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_compress_gives_what_the_python_api_gives(synthetic, tmp_path, encoding, line_end):
    drafter, file = synthetic("tiny-llama"), tmp_path / "chats.jsonl"
    file.write_bytes(line_end.join(json.dumps(record, ensure_ascii=False) for record in RECORDS).encode(encoding))
    result = pflash_command("compress", "--drafter", drafter, "--keep-ratio", "0.2", file)
    long, short = (json.loads(line) for line in result.stdout.split("\n")[:-1])

    assert long == {"id": 7} | pflash.Compressor(drafter).compress(LONG, keep_ratio=0.2)
    assert long["messages"][0]["name"] == "ana"
    assert long["served_tokens"] == len(prompt_of("user", long["messages"][0]["content"])) < 0.4 * long["prompt_tokens"]
    assert short["messages"] == RECORDS[1]["messages"]
    assert short["served_tokens"] == short["prompt_tokens"]


def test_compress_reads_standard_input_and_has_a_threshold(synthetic):
    result = pflash_command(
        "compress", "--drafter", synthetic("tiny-llama"), "--threshold", "9999", "-", input=json.dumps(RECORDS[0])
    )
    assert json.loads(result.stdout)["messages"] == LONG


@pytest.mark.parametrize(
    ("line", "message"),
    [("{oops", "not valid JSON"), ("[]", '"messages"'), ('{"messages": [{"role": "user"}]}', "messages[0].content")],
)
def test_compress_names_the_bad_line_before_it_starts(line, message):
    result = pflash_command("compress", "--drafter", "absent.gguf", "-", input=f"{json.dumps(RECORDS[1])}\n\n{line}\n")
    assert (result.returncode, result.stdout) == (1, "")
    assert "line 3" in result.stderr
    assert message in result.stderr


def test_the_compressor_refuses_a_bad_ratio(synthetic):
    with pytest.raises(pflash.PflashError, match="keep_ratio must be"):
        pflash.Compressor(synthetic("tiny-llama")).compress(LONG, keep_ratio=25)


@pytest.mark.parametrize(("preset", "parameters"), [("qwen3.8-27b", 26.90e9), ("qwen3.5-0.8b", 752.39e6)])
def test_presets_have_the_published_parameter_counts(preset, parameters):
    assert sum(map(math.prod, tensor_shapes(PRESETS[preset]).values())) == pytest.approx(parameters, rel=2e-4)


def test_synth_is_seeded(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            pflash_command("synth", "tiny-qwen35", tmp_path / name, "--type", "IQ4_XS", "--seed", seed).returncode == 0
        )
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=lambda kind: kind.name)
def test_random_weights_are_centred_and_scaled_to_their_width(synthetic, kind):
    tensor = ModelFile(synthetic("tiny-qwen2", kind.name)).tensors["blk.0.ffn_up.weight"]
    values = as_floats(tensor) * np.sqrt(256)
    assert tensor.type == kind
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.05)


def test_bench_reports_each_length(synthetic):
    models = [synthetic("tiny-qwen3"), "--drafter", synthetic("tiny-llama")]
    result = pflash_command(
        "bench", *models, "--tokens", "300,3000", "--prefill-threshold", "1000", "--prefill-keep-ratio", "0.1", "--json"
    )
    short, long = json.loads(result.stdout)
    assert list(long) == [
        "tokens",
        "served_tokens",
        "score_s",
        "select_s",
        "prefill_s",
        "ttft_s",
        "decode_tok_s",
        "peak_device_bytes",
    ]
    assert (short["tokens"], short["served_tokens"], short["score_s"], long["tokens"]) == (300, 300, 0, 3000)
    assert 250 < long["served_tokens"] < 800
    assert long["ttft_s"] >= long["score_s"] + long["prefill_s"] > 0
