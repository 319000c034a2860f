"""`pflash kl` against divergences that PyTorch computes from the logits of `transformers`."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from safetensors.numpy import load_file, save_file

from pflash.errors import PflashError
from pflash.models.convert.conversion import convert
from pflash_tools.kl import command
from pflash_tools.kl.comparing import Compared, summarise
from pflash_tools.kl.predictions import divergence
from pflash_tools.main import main
from support.decoding import all_logits, load
from support.texts import SAMPLES

SAVED = Path(__file__).parents[1] / "saved" / "logits-1"
HEADER = {"format": "pflash-logits", "version": "1"}
WINDOWS = ("--text", "text.txt", "--windows", "3", "--window-tokens", "40")


@pytest.fixture
def kl(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(SAMPLES["prose"], encoding="utf-8")

    def run(*words):
        command.add_arguments(parser := argparse.ArgumentParser())
        command.run(parser.parse_args(list(map(str, words))))
        printed = capsys.readouterr().out
        return json.loads(printed)["settings"] if "--json" in words else printed

    return run


@pytest.fixture(scope="module")
def model(seeded):
    return seeded("llama")


@pytest.fixture(scope="module")
def quantised(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("kl") / "four bits.gguf"
    convert(model.folder, path, "q4_0", "name")
    return path


@pytest.mark.parametrize(("top", "phase"), [(1024, "prefill"), (20, "prefill"), (20, "decode")])
def test_the_divergence_is_pytorchs(kl, model, quantised, cpu, top, phase):
    (row,) = kl(model.gguf, quantised, *WINDOWS, "--top", top, "--phase", phase, "--save", "r.safetensors", "--json")
    windows, decoder = load_file("r.safetensors")["tokens"], load(quantised, cpu)
    exact = torch.tensor(np.array([model.logits(tokens)[20:] for tokens in windows])).double().softmax(-1)
    rough = [all_logits(decoder, tokens, decoded=20 * (phase == "decode"))[20:] for tokens in windows]
    rough = torch.tensor(np.array(rough)).double().softmax(-1)
    assert row["same_top_token"] == pytest.approx((exact.argmax(-1) == rough.argmax(-1)).double().mean().item())
    if top < exact.shape[-1]:
        listed = [each.gather(-1, exact.topk(top).indices) for each in (exact, rough)]
        exact, rough = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1) for each in listed)
    assert row["kl"] == pytest.approx(torch.kl_div(rough.log(), exact).sum(-1).mean().item(), rel=0.01)


def test_flags_reach_the_model_before_them(kl, model):
    flags = ["--cache-type-k f16", "--cache-type-k q8_0", "--cache-type-k q4_0", "--cache-type-v q4_0"]
    same, fine, keys, values = kl(model.gguf, *flags, *WINDOWS, "--json", "--plot", "plot.png")
    assert 0 == same["kl"] < fine["kl"] < min(keys["kl"], values["kl"]) / 10
    assert keys["kl_change_interval"][0] > 0
    assert (imread("plot.png")[..., :3] * 255).round().astype(int).reshape(-1, 3).tolist().count([0, 114, 178]) > 1000


@pytest.mark.parametrize(("scored", "is_long"), [(448, False), (449, True)])
def test_a_cpu_emulates_the_integer_prefill_for_the_scored_tokens(kl, synthetic, scored, is_long):
    Path("text.txt").write_text(SAMPLES["prose"] * 20, encoding="utf-8")
    windows = "--text", "text.txt", "--windows", 2, "--window-tokens", 2 * scored
    (row,) = kl(synthetic("tiny-llama", "q8_0"), "--int8-prefill on", *windows, "--json")
    assert (row["kl"] > 0) == is_long and row["kl"] < 0.01


def test_a_flag_without_a_value_is_a_setting(kl, model, monkeypatch, capsys):
    words = ["pflash", "kl", str(model.gguf), "--fp8-weights", "--cache-type-k f16", *WINDOWS, "--json"]
    monkeypatch.setattr("sys.argv", words)
    assert main() == 0
    rounded, same = json.loads(capsys.readouterr().out)["settings"]
    assert rounded["kl"] > same["kl"] == 0


def test_saved_logits_stand_for_a_reference_or_a_setting(kl, model, quantised):
    (live,) = kl(model.gguf, quantised, *WINDOWS, "--save", "exact.safetensors", "--json")
    kl(quantised, *WINDOWS, "--save", "all.safetensors")
    kl("all.safetensors", "--top", 20, "--save", "few.safetensors")
    again, everything, few = kl("exact.safetensors", quantised, "all.safetensors", "few.safetensors", "--json")
    assert again["kl"] == live["kl"] == pytest.approx(everything["kl"])
    assert 0 < few["kl"] < live["kl"] / 2
    assert (few["same_top_token"], few["first_token_s"]) == (live["same_top_token"], None)
    assert f"{few['kl']:.5f}" in kl("exact.safetensors", "few.safetensors")


def test_the_bucket_holds_what_either_side_does_not_list():
    reference, other = np.log([[0.5, 0.3, 0.1]], dtype=np.float32), np.log([[0.25, np.nan, 0.25]], dtype=np.float32)
    assert divergence(reference, other) == pytest.approx([0.5 * np.log(2) + 0.1 * np.log(0.4) + 0.4 * np.log(0.8)])


def test_intervals_pair_positions_and_resample_whole_windows():
    baseline = np.random.default_rng(0).normal(10, 1, (100, 1)).repeat(400, axis=1)
    first, second = summarise([Compared("a", baseline, 1), Compared("b", baseline + 0.01, 1)])
    assert np.diff(first["kl_interval"]) == pytest.approx(2 * 1.96 * baseline.std() / np.sqrt(100), rel=0.05)
    assert second["kl_change_interval"] == pytest.approx([0.01, 0.01])


def test_a_file_of_version_1_still_opens(kl, synthetic):
    (row,) = kl(SAVED / "tiny-llama.safetensors", synthetic("tiny-llama"), "--json")
    assert row["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "header", "message"),
    [
        (lambda arrays: {}, HEADER | {"version": "2"}, "format version 2"),
        (lambda arrays: {}, {}, "does not hold saved logits"),
        (lambda arrays: {}, HEADER | {"spelling": "other"}, "vocabulary is not that of the reference"),
        (lambda arrays: {"ids": arrays["ids"] + 5000}, HEADER, "vocabulary is not that of the reference"),
        (lambda arrays: {"ids": arrays["ids"] * 0}, HEADER, "lists a token twice"),
        (lambda arrays: {"tokens": -arrays["tokens"]}, HEADER, "must be token numbers"),
        (lambda arrays: {"tokens": arrays["tokens"][:1]}, HEADER, r"tokens must be \[windows, length\]"),
        (lambda arrays: {"logprobs": arrays["logprobs"] + 5}, HEADER, "logarithms of probabilities"),
    ],
)
def test_bad_saved_logits(kl, synthetic, change, header, message):
    arrays = load_file(SAVED / "tiny-llama.safetensors")
    save_file(arrays | change(arrays), "bad.safetensors", header)
    with pytest.raises(PflashError, match=message):
        kl("bad.safetensors", synthetic("tiny-llama"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--port 80", *WINDOWS], "has '--port'; a setting is one model"),
        (["--cache-type-k q3", *WINDOWS], "--cache-type-k must be"),
        (["'unclosed", *WINDOWS], "No closing quotation"),
        (["--threads 1"], "give --text"),
        (WINDOWS, "name a SETTING"),
        (["--threads 1", "--text", "text.txt"], "too few for 32 windows of 1,024"),
        (["--threads 1", *WINDOWS, "--save", "text.txt"], "would overwrite an input"),
        (["absent.safetensors", *WINDOWS], "absent.safetensors cannot be read"),
        ([SAVED / "tiny-llama.safetensors", *WINDOWS], "saved for other windows"),
    ],
)
def test_mistakes_are_named(kl, model, words, message):
    with pytest.raises(PflashError, match=message):
        kl(model.gguf, *words)
