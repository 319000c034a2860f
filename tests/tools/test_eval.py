import json
import math

import numpy as np
import pytest

import pflash
from pflash_tools.corpus.pasting import PLACES
from pflash_tools.corpus.records import read_data_sets
from pflash_tools.evaluation.answering import contains_answer
from pflash_tools.evaluation.baselines import bm25_scores
from pflash_tools.evaluation.cases import CasePlan, cases_of
from pflash_tools.intervals import paired_interval
from support.commands import run_in_process
from support.prompts import conversation, renderer

RECORDS = [
    {"question": f"Who has box{n}?", "answers": ["Ana"], "passages": [{"text": f"Ana has box{n} now."}], "gold": [0]}
    for n in range(100, 260)
]


@pytest.fixture
def boxes(tmp_path):
    (tmp_path / "boxes.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return tmp_path / "boxes.jsonl"


@pytest.fixture
def evaluate(boxes, synthetic):
    common = ["--drafter", synthetic("tiny-llama"), "--tokens", 2000, "--questions", 6]
    return lambda *flags: run_in_process("eval", boxes, *common, *flags)


def test_bm25_follows_its_formula():
    scores = bm25_scores("Red_fox?", ["red red hen", "a fox", "red"])
    red, fox = math.log(1 + 1.5 / 2.5), math.log(1 + 2.5 / 1.5)
    assert scores == pytest.approx([red * 2 * 2.2 / (2 + 1.65), fox * 2.2 / (1 + 1.2), red * 2.2 / (1 + 0.75)])


def test_the_interval_is_paired_and_near_the_normal_one():
    theirs = np.arange(2000) % 2
    assert paired_interval(theirs, theirs) == [0, 0, 0]
    ours = np.where(np.arange(2000) < 400, 1, theirs)
    error = 1.96 * math.sqrt(0.1 * 0.9 / 2000)
    assert paired_interval(ours, theirs) == pytest.approx([0.1, 0.1 - error, 0.1 + error], abs=0.0015)


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("It is the Blue  Teapot.", "a blue teapot", True),
        ("Not known", "no", False),
        ("在东京。", "东京", True),
        ("x", "", False),
    ],
)
def test_answers_match_as_whole_words(reply, answer, is_right):
    assert contains_answer(reply, [answer]) == is_right


def test_the_figures_are_those_of_the_compressor(evaluate, boxes, synthetic, tmp_path):
    rows = json.loads(evaluate("--keep-ratio", "0.3", "--json", "--plot", tmp_path / "plot.svg").stdout)
    ours, bm25, truncation, _ = rows
    cases = cases_of(read_data_sets([str(boxes)])[0], renderer().tokenizer, CasePlan(2000, 6, None, 10, PLACES, 0))
    assert {(case.request.begin == 0, case.request.end == len(case.text)) for case in cases} == {(0, 0), (0, 1), (1, 0)}

    compressor, outcomes = pflash.Compressor(synthetic("tiny-llama")), []
    for case in cases:
        result = compressor.compress(conversation("user", case.text.decode()), 0.3)
        evidence = f"Ana has {case.text[slice(*case.request)].decode()[8:-1]} now."
        share = result["served_tokens"] / result["prompt_tokens"]
        outcomes.append((share, share <= 0.32 and evidence in result["messages"][0]["content"]))
    assert (ours["served"], ours["survived"]) == pytest.approx(np.mean(outcomes, axis=0))
    assert [row["served"] for row in rows] == pytest.approx([ours["served"]] * 4, abs=0.01)
    assert bm25["survived"] == 1 > truncation["survived"]
    assert bm25["survived_lead"][0] == pytest.approx(ours["survived"] - 1)
    assert "boxes (6 questions)" in (tmp_path / "plot.svg").read_text()


def test_serving_too_much_is_a_miss(evaluate):
    (row,) = json.loads(evaluate("--tokens", 100, "--keep-ratio", "0.1", "--methods", "pflash", "--json").stdout)
    assert (row["served"], row["over_budget"], row["survived"]) == (1, 6, 0)


def test_an_interrupted_run_goes_on_where_it_stopped(evaluate, synthetic, tmp_path):
    run = tmp_path / "run.jsonl"
    flags = [
        "--target",
        synthetic("tiny-qwen3"),
        "--run",
        run,
        "--questions",
        2,
        "--tokens",
        600,
        "--keep-ratio",
        "0.5",
    ]
    assert "Correct" in evaluate(*flags).stdout
    whole = run.read_text().splitlines()
    run.write_text("\r\n".join([*whole[:7], whole[7][:40]]))
    evaluate(*flags)
    resumed = run.read_text().splitlines()
    assert len(whole) == 10 and resumed[:7] == whole[:7]  # times and all
    assert [json.loads(line)["key"] for line in resumed] == [json.loads(line)["key"] for line in whole]
    evaluate(*flags, "--keep-ratio", "0.6")
    assert len(run.read_text().splitlines()) == 18  # only full prefill is shared


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keep-ratio", "0.1,25"], "--keep-ratio must be"),
        (["--methods", "magic"], "--methods must be some of"),
        (["--plot", "plot.bmp"], "must end in .png"),
        (["--run", "boxes.jsonl"], "would overwrite an input"),
        (["--run", "notes.jsonl"], "line 1: not a run file"),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_lost(evaluate, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.jsonl").write_text('{"version": 2}')
    result = evaluate(*flags)
    assert result.returncode == 1 and message in result.stderr
    assert (tmp_path / "notes.jsonl").read_text() == '{"version": 2}'
