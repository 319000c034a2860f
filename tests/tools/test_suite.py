"""The suite's data and its runner. What real weights make of it is in compression/test_quality.py."""

import json
import re
from collections import Counter

import pytest

from pflash_tools.evaluation.suite.arrivals import ARRIVALS
from pflash_tools.evaluation.suite.cases import FRESH, HELD_OUT_KINDS, all_cases, materials
from pflash_tools.evaluation.suite.measuring import Outcome, missing_from
from pflash_tools.evaluation.suite.report import summarise
from support.commands import run_in_process


@pytest.fixture
def suite(synthetic):
    common = ["--suite", "--drafter", synthetic("tiny-llama"), "--threads", 1]
    return lambda *flags: run_in_process("eval", *common, *flags)


def test_the_cases_are_many_and_varied():
    cases = all_cases()
    kinds = Counter(case.kind for case in cases)
    held_out = {case.kind for case in cases if case.split in (HELD_OUT_KINDS, FRESH)}
    assert len({case.kind for case in cases if not case.earlier}) >= 25 and min(kinds.values()) >= 10
    assert len({case.kind for case in cases if case.earlier}) >= 10 and len({case.language for case in cases}) >= 6
    assert 0.25 < len(held_out) / len(kinds) < 0.4
    assert not held_out & {case.kind for case in cases if case.split not in (HELD_OUT_KINDS, FRESH)}
    assert {case.arrival for case in cases} == set(ARRIVALS)
    assert {file.name for case in cases for file in case.material} == set(materials())


def test_every_need_lies_in_its_material_and_no_material_names_a_local_path():
    for case in all_cases():
        assert case.needs or case.kind in ("then-idle", "then-chatter", "then-remark")
        assert all(need.strip() and any(need in file.text for file in case.material) for need in case.needs), case
    assert not [name for name, file in materials().items() if re.search(r"/root/\.|site-packages", file.text)]


@pytest.mark.parametrize(
    ("shown", "needs", "missing"),
    [
        ("1: a = 1\n[lines 2-3 omitted]\n4: d = 4", ["a = 1\nb = 2\n\nd = 4"], {"b = 2": 1}),
        ("x\nreturn\ny", ["x\nreturn\ny\nreturn"], {"return": 1}),
        ("row 10", ["row 1\nrow 10"], {"row 1": 1, "row 10": 0}),
        (json.dumps('say "hi"\n\tnow'), ['say "hi"\n\tnow'], {}),
        ("Two. [Recalled] One.", ["One. Two. Three."], {"Three.": 1}),
    ],
)
def test_what_is_missing_is_counted(shown, needs, missing):
    assert missing_from(shown, needs) == +Counter(missing)


def test_losses_are_reported_and_a_run_is_resumed(suite, tmp_path, monkeypatch):
    run = tmp_path / "run.jsonl"
    flags = ["--kinds", "convert,then-idle", "--split", "tuning", "--cases", 1, "--run", run]
    monkeypatch.setenv("PFLASH_SAFEGUARDS", "0")
    result = suite(*flags)
    assert result.returncode == 0, result.stderr
    report = result.stdout
    assert "FAILED convert 1 (tuning): 'Convert this to Markdown.'" in report and '"decision": "region"' in report
    saved = run.read_text()
    convert, idle, total = json.loads(suite(*flags, "--json").stdout)["rows"]
    assert (convert["passed"], convert["whole"], idle["cases"], total["cases"]) == (0, 0, 1, 1)
    assert convert["served"] < 0.5 and run.read_text() == saved and saved.count("\n") == 2


def test_what_is_served_whole_passes(suite, monkeypatch):
    monkeypatch.setenv("PFLASH_REGION_TOOLS", "another")
    result = json.loads(suite("--cases", 1, "--split", "tuning", "--kinds", "diff-review,skill", "--json").stdout)
    assert not result["failures"] and [(row["served"], row["whole"]) for row in result["rows"]] == [(1, 1)] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either files of questions or --suite"),
        (["a.jsonl", "--suite"], "either files of questions or --suite"),
        (["--suite", "--kinds", "magic"], "--kinds must be some of lookup, "),
        (["--suite", "--keep-ratio", "0.3"], "--keep-ratio applies only with files"),
        (["a.jsonl", "--split", "tuning"], "--split applies only with --suite"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    result = run_in_process("eval", *flags)
    assert result.returncode == 1 and message in result.stderr


def test_totals_go_by_split_and_leave_idle_remarks_out():
    def outcome(kind, split, served, needed=1, missing=0, recalled=None):
        sizes = {"prompt_tokens": 100, "served_tokens": served, "is_whole": served == 100}
        pieces = {"needed_pieces": needed, "missing_pieces": missing, "recalled_pieces": recalled, "was_shown": None}
        rest = {"key": "", "of": "suite", "number": 1, "request": "", "examples": [], "reasons": {}}
        return Outcome(kind=kind, split=split, **sizes, **pieces, **rest)

    outcomes = [
        outcome("lookup", "tuning", 20),
        outcome("lookup", "held-out-cases", 100),
        outcome("then-lookup", "tuning", 30, missing=1, recalled=0),
        outcome("then-idle", "tuning", 30, needed=0, recalled=2),
    ]
    rows = {(it["kind"], it["split"]): (it["cases"], it["passed"], it["served"]) for it in summarise(outcomes)}
    assert rows["lookup", "all"] == rows["first turns", "all"] == (2, 2, 0.6)
    assert rows["then-idle", "tuning"] == rows["follow-ups", "tuning"] == (1, 0, 0.3)
    assert rows["both", "tuning"] == (2, 1, 0.25) and rows["both", "all"] == (3, 2, 0.5)
