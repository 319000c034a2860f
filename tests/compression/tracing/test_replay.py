"""The selection trace, `pflash replay` and the grid."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pflash.errors import PflashError
from pflash.experiments.grid import fingerprint
from support.launches import WHOLE_PROMPT
from support.prompts import conversation, renderer
from support.servers import run_module, running_server
from support.talks import document

ALWAYS = """schema_version input_tokens keep_ratio input_ids query_begin query_end selector_mode query_parser
    token_budget top_k retained_tokens required_instruction_spans stop_reason retained_mass segmentation
    candidate_score scorer split_fraction chunk_size n_lookahead pool_kernel n_keep chunk_scores selected_chunks
    forced_chunks compressed_ids"""


def replay(*arguments, **environment):
    return run_module("pflash_tools", "replay", *arguments, environment=environment)


@pytest.fixture(scope="module")
def recorded_conversation(synthetic, seeded, tmp_path_factory):
    """Four turns with two tokenizers. The models are gone afterwards."""
    folder = tmp_path_factory.mktemp("recorded")
    target, drafter = shutil.copy(synthetic("tiny-qwen3"), folder), shutil.copy(seeded("llama").gguf, folder)
    environment = {
        "PFLASH_TRACE_PATH": str(folder / "trace.jsonl"),
        "PFLASH_VIEW_TRACE_PATH": str(folder / "views.jsonl"),
    }
    flags = ["--pflash", "on", "--prefill-drafter", drafter, "--pflash-profile", "release", "--prefill-threshold", 1000]
    with running_server(target, *flags, environment=environment, fresh=True) as server:
        messages = []
        for question in (document(150) + "\n\nWhich?", "And 語?", document(90, "thing"), "Why?"):
            messages += conversation("user", question)
            server.ask(messages, extra_body={"pflash_required": "item77;"})
            messages += conversation("assistant", "That.")
    for model in (target, drafter):
        Path(model).unlink()
    return folder


@pytest.mark.setting("selection_trace")
def test_a_replay_gives_the_served_tokens_exactly(recorded_conversation):
    served = [
        json.loads(line)["served_text"] for line in (recorded_conversation / "views.jsonl").read_text().splitlines()
    ]
    results = [json.loads(line) for line in replay(recorded_conversation / "trace.jsonl", "--json").stdout.splitlines()]
    vocabulary, tokenizer = renderer().tokenizer.vocabulary, renderer().tokenizer
    assert [result["identical"] for result in results] == [True] * 4
    for result, text in zip(results, served, strict=True):
        spelled = (tokenizer.token_bytes(token) or vocabulary.tokens[token].encode() for token in result["served_ids"])
        assert b"".join(spelled).decode() == text and "item77;" in text


def test_a_replay_under_other_settings_prints_what_changed(recorded_conversation):
    trace = recorded_conversation / "trace.jsonl"
    assert replay(trace).stdout.endswith("0 of 4 changed\n")
    fewer = replay(trace, "--prefill-keep-ratio", "0.15", "--diff").stdout
    assert "line 1: " in fewer and "  -this line tells of" in fewer and "0 of 4" not in fewer
    assert "  +[" in replay(trace, "--diff", PFLASH_SELECT_CHUNK_SIZE="40").stdout
    assert (
        "PFLASH_SELECT_QUERY_TOKENS changes the drafter's pass" in replay(trace, PFLASH_SELECT_QUERY_TOKENS="9").stderr
    )


def test_a_replay_names_what_it_cannot_read(recorded_conversation, tmp_path):
    assert "line 1: not a record of PFLASH_TRACE_PATH" in replay(recorded_conversation / "views.jsonl").stderr
    moved = shutil.copy(recorded_conversation / "trace.jsonl", tmp_path)
    assert "pflash-tokenizers" in replay(moved).stderr


def test_a_trace_of_format_version_1_still_replays():
    """Today's note is longer, which takes one line from the budget."""
    result = json.loads(replay(Path(__file__).parents[2] / "saved" / "trace-1" / "trace.jsonl", "--json").stdout)
    assert [line for line in result["diff"] if line[1] != "["] == ["-this line tells of item25; and of no other"]
    assert [result["reasons"][2][key] for key in ("lines", "state", "reason")] == [[5, 10], "dropped", "low score"]


@pytest.mark.parametrize(
    "choice",
    [
        {},
        WHOLE_PROMPT,
        {"PFLASH_SELECT_STRATEGY": "fold"},
        {"PFLASH_SELECT_SCORER": "split"},
        {"PFLASH_SELECT_SCORER": "legacy"},
    ],
)
def test_every_strategy_is_recorded_and_replays(launch, assets, choice):
    files = assets.write("head") | assets.write("segment") | assets.write("request")
    record = launch.start(**files | choice | {"PFLASH_FALLBACK_SPREAD": "off"}).send()
    assert set(ALWAYS.split()) <= record.keys()
    assert record["retained_tokens"] == len(record["compressed_ids"]) <= record["token_budget"] < record["input_tokens"]
    assert set(record["forced_chunks"]) < set(record["selected_chunks"])
    assert replay(launch.trace).stdout.endswith("0 of 1 changed\n")


def test_an_unwritable_trace_is_only_logged(launch, assets, caplog):
    launch.start(**assets.write("head")).trace.mkdir()
    with pytest.raises(IsADirectoryError):  # when the test reads it
        launch.send()
    assert launch.prepared.served.view.shortened and "could not write" in caplog.text


def test_the_fingerprint_is_fnv_1a():
    """The published value for the bytes of "foob"."""
    assert fingerprint(np.frombuffer(b"foob", "<i4")) == "dd120e790c2512af"


CONFIGS = [
    {"name": "windows", "mode": "s1"},
    {"name": "runs", "mode": "p1"},
    {"name": "release", "k": 1, "extent": "gap", "pin": 512, "pin_margin": "gap", "tw": 0.5, "end": 0.25},
    {"name": "oracle", "mode": "oracle"},
    {"name": "unpinned", "mode": "oracle", "oracle_pin": False},
]


def start_grid(launch, assets, configs=CONFIGS, encoding="utf-8", **environment):
    grid = launch.folder / "grid.json"
    grid.write_bytes(json.dumps({"configs": configs}, indent=1).replace("\n", "\r\n").encode(encoding))
    files = assets.write("head") | assets.write("segment") | assets.write("request", tau=0.5)
    paths = {"PFLASH_QUERY_GRID": str(grid), "PFLASH_QUERY_GRID_OUT": str(launch.folder / "grid.jsonl")}
    return launch.start(**files | paths | environment), files


def last_grid_line(launch):
    return json.loads((launch.folder / "grid.jsonl").read_text().splitlines()[-1])


@pytest.mark.setting("grid_file", "grid_output")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_each_grid_config_keeps_what_a_server_with_those_settings_would(launch, assets, encoding):
    _, files = start_grid(launch, assets, encoding=encoding)
    with_grid, line = launch.send(), last_grid_line(launch)
    assert (line["oracle"], line["configs"]["oracle"]["error"]) == ("no_oracle_dir",) * 2
    no_candidates = {"PFLASH_QUERY_CANDIDATES": "0", "PFLASH_QUERY_PIN": "0"}
    for name, environment in (
        ("windows", {"PFLASH_SELECT_QUERY_PROBE": "0"}),
        ("runs", no_candidates),
        ("release", {}),
    ):
        record = launch.start(**files | environment).send()
        kept = [token for begin, end in line["configs"][name]["kept"] for token in record["input_ids"][begin:end]]
        assert kept == record["compressed_ids"]
    assert with_grid["replay"]["served_ids"] == record["replay"]["served_ids"]
    assert len({str(line["configs"][name]["kept"]) for name in ("windows", "runs", "release")}) == 3


@pytest.mark.setting("oracle_folder")
def test_the_oracle(launch, assets, tmp_path):
    start_grid(launch, assets, **WHOLE_PROMPT, PFLASH_QUERY_ORACLE_DIR=str(tmp_path))[0].send()
    line = last_grid_line(launch)
    assert line["oracle"] == "no_oracle_file"

    def with_labels(labels):
        (tmp_path / f"{line['fp']}.json").write_bytes(
            json.dumps(labels, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        )
        launch.send()
        assert json.loads((tmp_path / f"{line['fp']}.result.json").read_text()) == last_grid_line(launch)
        return last_grid_line(launch)["configs"]

    configs = with_labels({"query": [[50, 55]], "pin": [[200, 210]]})
    assert (configs["oracle"]["query_tokens"], configs["oracle"]["pins"], configs["unpinned"]["pins"]) == (
        5,
        [[200, 210]],
        [],
    )
    assert any(begin <= 200 and end >= 210 for begin, end in configs["oracle"]["kept"])
    assert with_labels({"query": [[50, 55]], "pin": [[0, 450]]})["oracle"]["fallback"] == "oracle_pin_exceeds_budget"
    assert "is not a span" in with_labels({"query": [[50, 9999]]})["oracle"]["error"]
    assert "query" in with_labels({"query": []})["oracle"]["error"]


def test_a_grid_that_cannot_be_written_fails_compression(launch, assets, tmp_path):
    start_grid(launch, assets, PFLASH_QUERY_GRID_OUT=str(tmp_path), PFLASH_FAIL_CLOSED="1")
    with pytest.raises(PflashError, match="could not write"):
        launch.send()


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([], "at least 1"),
        ([{"name": "a"}], "k is required"),
        ([{"name": "a", "k": 1, "kk": 2}], "configs.0.kk"),
        ([{"name": "a", "k": 1}] * 2, "used once"),
        ([{"name": "a", "mode": "s1", "tw": 0.5}], "only for mode cand"),
    ],
)
def test_a_bad_grid(launch, assets, configs, message):
    with pytest.raises(PflashError, match=f"grid.json: .*{message}"):
        start_grid(launch, assets, configs)
