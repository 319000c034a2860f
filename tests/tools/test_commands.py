import json
import math
import re

import numpy as np
import pytest

import pflash
from pflash.errors import RequestError
from pflash.models.loading import as_floats
from pflash.models.model_file import ModelFile
from pflash.models.shape import tensor_shapes
from pflash.models.tensor_types import TENSOR_TYPES
from pflash_tools.documents import read_document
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_documents_are_read_however_they_were_saved(tmp_path, encoding, line_end):
    (tmp_path / "a").write_bytes(f"Café “crème”{line_end}€5{line_end}".encode(encoding))
    assert read_document(str(tmp_path / "a"), "cp1252" if encoding == "cp1252" else None) == "Café “crème”\n€5\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("é\n“crème”".encode()[:-1], "line 2 is not UTF-8, or has a character cut short"),
        ("é\r\n\r\n€".encode("utf-8-sig")[:-1] + b" and on\r\n", "line 3 is not UTF-8"),
        ("é\r€".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        ("Tea\nCafé".encode("cp1252"), "line 2 .*--encoding cp1252"),
    ],
)
def test_a_cut_character_never_changes_how_the_rest_is_read(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_document(str(tmp_path / "a"))


def test_compress_shortens_documents_for_a_question(synthetic, tmp_path):
    texts = {"a.txt": numbered_lines(200), "b.txt": numbered_lines(200, "café")}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "cp1252")
    flags = ["--drafter", synthetic("tiny-llama"), "--keep-ratio", "0.3", "--encoding", "windows-1252"]
    result = pflash_command("compress", *flags, "--question", "Which café is 919?", *texts, cwd=tmp_path)
    _, *kept = re.split(r"==> [ab].txt <==\n", result.stdout)
    for part, text in zip(kept, texts.values(), strict=True):
        gaps = [range(int(a) - 1, int(b or a)) for a, b in re.findall(r"\[lines? (\d+)-?(\d*) omitted\]", part)]
        rest = [line for number, line in enumerate(text.split("\n")) if not any(number in gap for gap in gaps)]
        assert gaps and [line for line in part.splitlines() if "omitted]" not in line] == rest
    assert 0.15 < len(result.stdout) / len("".join(texts.values())) < 0.35 and "café 919." in kept[1]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"%PDF-1.7", [], "a is damaged or cut short"),
        (bytes(range(256)), [], "a is not plain text"),
        (b" \n", [], "there is no text in a"),
        (b"Text", ["--html", "a"], "would overwrite an input"),
        (b"Text", ["absent"], "absent: No such file"),
    ],
)
def test_compress_refuses_what_is_no_document(tmp_path, data, flags, message):
    (tmp_path / "a").write_bytes(data)
    result = pflash_command("compress", "--question", "Why?", "a", *flags, cwd=tmp_path)
    assert result.returncode == 1 and message in result.stderr and (tmp_path / "a").read_bytes() == data


def test_doctor_reports_and_fails_on_a_device_that_is_not_there(tmp_path):
    (tmp_path / "file").write_bytes(bytes(1_500_000))
    healthy = pflash_command("doctor", "--kv-cache-dir", tmp_path)
    assert healthy.returncode == 0 and f"{tmp_path} (1 files, 1.5 MB)" in healthy.stdout
    assert "would run on cpu" in healthy.stdout
    ailing = pflash_command("doctor", "--target-device", "cuda:99")
    assert ailing.returncode == 1 and "Caches" in ailing.stdout and "--target-device cpu" in ailing.stderr


def test_the_compressor_refuses_a_bad_ratio(synthetic):
    with pytest.raises(pflash.PflashError, match="keep_ratio must be"):
        pflash.Compressor(synthetic("tiny-llama")).compress(LONG, keep_ratio=25)


@pytest.mark.parametrize(
    ("preset", "parameters"), [("qwen3.8-27b", 26.90e9), ("qwen3.5-0.8b", 752.39e6), ("qwen3.5-35b-a3b", 34.66e9)]
)
def test_presets_have_the_published_parameter_counts(preset, parameters):
    assert sum(map(math.prod, tensor_shapes(PRESETS[preset]).values())) == pytest.approx(parameters, rel=2e-4)


def test_synth_is_seeded(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert (
            pflash_command(
                "synth", "tiny-qwen35", tmp_path / name, "--type", "IQ4_XS", "--seed", seed, fresh=name == "a"
            ).returncode
            == 0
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
    assert list(long)[:8] == [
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
