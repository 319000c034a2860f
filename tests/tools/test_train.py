import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import pflash
from pflash.compression.assets.reranker import read_reranker
from pflash.compression.judging.classifier import bundled_classifier, read_classifier
from pflash.models.encoder.file import EncoderFile
from pflash_tools.synth import ENCODER_PRESETS, synthesize
from pflash_tools.training.attention import AttentionHead
from support.commands import run_in_process
from support.prompts import conversation
from support.talks import document

VARIABLES = {
    "PFLASH_SCORING_HEAD_GGUF": "head.gguf",
    "PFLASH_SEGMENT_PROBE_GGUF": "segment-probe.gguf",
    "PFLASH_REQUEST_PROBE_GGUF": "request-probe.gguf",
}
RECORDS = [
    {
        "question": f"WHO HAS {n}?",
        "passages": [{"text": f"so it is that ana has {n} now."}],
        "gold": [0],
    }
    for n in range(1000, 9000, 53)
]


@pytest.fixture(scope="module")
def train(tmp_path_factory, synthetic):
    """With a drafter that has recurrent blocks, gates, and norms on its heads."""
    folder = tmp_path_factory.mktemp("training")
    (folder / "notes.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    flags = ["--scale", 0.03, "--tokens", 1000, "--features", folder, "--threads", 1]
    return lambda asset, out: run_in_process(
        "train", asset, synthetic("tiny-qwen35"), folder / "notes.jsonl", "--out", out, *flags
    )


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    results = [train(asset, folder) for asset in ("all", "stage2")]
    assert [result.returncode for result in results] == [0, 0], results
    return folder, "".join(result.stdout for result in results)


def test_what_is_trained_agrees_with_the_engine_and_has_learned(trained):
    folder, report = trained
    assert {path.name for path in folder.iterdir()} == {*VARIABLES.values(), "stage2.gguf"}
    assert [float(number) < 0.02 for number in re.findall(r"differ by (\S+)", report)] == [True] * 4
    held_out = {what: float(value) for what, value in re.findall(r"held out, (.*): (\S+)", report)}
    for what in ("F1 of unit starts in passages", "request ranked first", "all gold kept at 0.12, notes"):
        assert held_out[what] > 0.7, held_out


def test_the_files_serve_without_pytorch(trained, synthetic, monkeypatch):
    for variable, name in VARIABLES.items():
        monkeypatch.setenv(variable, str(trained[0] / name))
    notes = [record["passages"][0]["text"] for record in RECORDS]  # so many that pins are under 2%
    chat = {"messages": conversation("user", "\n\n".join([*notes[:30], RECORDS[45]["question"], *notes[30:]]))}
    program = "import sys, pflash_tools.main as m; m.main(); assert 'torch' not in sys.modules"
    command = [
        sys.executable,
        "-c",
        program,
        "compress",
        "--drafter",
        synthetic("tiny-qwen35"),
        "--keep-ratio",
        "0.2",
    ]
    result = json.loads(
        subprocess.run(command, input=json.dumps(chat), capture_output=True, text=True, check=True).stdout
    )
    served = result["messages"][0]["content"]
    assert RECORDS[45]["question"] in served and "has 3385 now" in served
    assert result["served_tokens"] < 0.22 * result["prompt_tokens"]


def test_an_export_that_differs_from_the_network_replaces_nothing(train, trained, tmp_path, monkeypatch):
    folder, honest = shutil.copytree(trained[0], tmp_path / "assets"), AttentionHead.projections
    monkeypatch.setattr(
        AttentionHead, "projections", lambda head: tuple(rows[::-1] * (rows > 0) for rows in honest(head))
    )
    result = train("head", folder)
    assert result.returncode == 1 and "differ from PyTorch's" in result.stderr
    assert (folder / "head.gguf").read_bytes() == (trained[0] / "head.gguf").read_bytes()


def test_stage_2_needs_the_files_that_it_builds_on(train, tmp_path):
    result = train("stage2", tmp_path)
    assert result.returncode == 1 and "run `pflash train all` first" in result.stderr


def test_a_calibrated_head_loads(synthetic, tmp_path, monkeypatch):
    drafter, head = synthetic("tiny-llama"), tmp_path / "head.gguf"
    assert "lexical weight" in run_in_process("calibrate", drafter, "--out", head, "--documents", 1).stdout
    monkeypatch.setenv("PFLASH_SCORING_HEAD_GGUF", str(head))
    result = pflash.Compressor(drafter).compress(conversation("user", f"{document()}\n\nWhich item?"), 0.2)
    assert result["served_tokens"] < 0.25 * result["prompt_tokens"]
    assert "would overwrite an input" in run_in_process("calibrate", drafter, "--out", drafter).stderr


@pytest.mark.long
def test_a_judge_is_trained_for_any_encoder(tmp_path):
    synthesize(ENCODER_PRESETS["tiny-encoder"], tmp_path / "encoder.gguf", GGMLQuantizationType.F16)
    result = run_in_process("train", "judge", tmp_path / "encoder.gguf", "--out", tmp_path, "--scale", 0.01)
    assert "| all |" in result.stdout, result
    judge, encoder = read_classifier(tmp_path / "judge.gguf"), EncoderFile(tmp_path / "encoder.gguf")
    assert judge.encoder == encoder.fingerprint != bundled_classifier().encoder
    assert judge.adapter.keys() == encoder.shape.block_matrices().keys()
    assert all(np.abs(up).max() > 0 for up, _ in judge.adapter.values())


def test_a_reranker_is_trained_for_any_encoder(train, tmp_path, monkeypatch):
    synthesize(ENCODER_PRESETS["tiny-encoder"], tmp_path / "encoder.gguf", GGMLQuantizationType.F16)
    monkeypatch.setenv("PFLASH_ENCODER", str(tmp_path / "encoder.gguf"))
    result = train("reranker", tmp_path)
    assert float(re.search(r"all gold kept at 0.25, notes: (\S+)", result.stdout)[1]) > 0.7, result
    reranker = read_reranker(tmp_path / "reranker.gguf", EncoderFile(tmp_path / "encoder.gguf"))
    assert reranker.nearness(reranker.answer_cosine) == 1
