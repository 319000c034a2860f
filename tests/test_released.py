"""What 0.1.0 documented still works, and what it wrote still opens. The files in `saved` come from that release.

Its cache folders, selection traces and logits are opened by the tests of the disk, of replay and of `pflash kl`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import pytest

import luce_server.main
import pflash
import pflash_tools.main
from pflash.compression.assets.loading import load_assets
from pflash.config.resolve import given_values
from pflash.config.settings import TABLE
from pflash.models.model_file import ModelFile
from support.commands import run_in_process
from support.prompts import by_default, conversation
from support.scripted import scripted_server
from support.talks import document

SAVED = Path(__file__).parent / "saved"
NAMES = json.loads((SAVED / "names-0.1.0.json").read_text())
CHANGELOG = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
CHAT = conversation("user", document(40) + "\n\nWhich?", "assistant", "That.", "user", "Why?")


@pytest.mark.parametrize("command", NAMES["commands"])
def test_each_command_takes_its_flags(command, monkeypatch):
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    monkeypatch.setattr(sys, "argv", [*command.split(), "--help"])
    with pytest.raises(SystemExit):
        (luce_server.main if command == "luce_server" else pflash_tools.main).main()
    flags = {flag for action in parsers[0]._actions for flag in action.option_strings}
    assert set(NAMES["commands"][command].split()) - flags == set()


def test_each_setting_keeps_its_names_and_defaults_or_is_in_the_changelog():
    fields = {name: field for field, entry in TABLE.items() for name in entry.names}
    for names, defaults in NAMES["settings"].items():
        for name in names.split():
            if name not in fields:
                assert f"`{name}`" in CHANGELOG
                continue
            entry = TABLE[fields[name]]
            assert [entry.builtin, entry.release] == defaults, name
            if name in entry.variables and entry.builtin:
                assert given_values({}, {name: entry.builtin})[fields[name]].source == name


def test_each_route_answers(synthetic):
    chat = {"model": "any", "messages": CHAT[-1:]}
    bodies = {
        "/v1/chat/completions": chat | {"max_tokens": 1},
        "/v1/completions": {"prompt": "Why?", "max_tokens": 1},
        "/v1/responses": {"input": "Why?", "max_output_tokens": 16},
        "/v1/messages": chat | {"max_tokens": 1},
        "/v1/messages/count_tokens": chat,
    }
    with scripted_server(synthetic("tiny-llama"), True, inspect=1, threshold=500) as server:
        pages = "/ /health /v1/models /v1/models/luce /metrics /props /status /status/json /status/events"
        inspection = f"/status/requests/{server.ask(CHAT, max_tokens=1).id}"
        for path in [inspection, *pages.split(), *bodies]:
            with server.open(path, bodies.get(path)) as response:
                assert response.status == 200, path


def test_the_python_names(synthetic):
    compressor = pflash.Compressor(str(synthetic("tiny-llama")), device="cpu")
    result = compressor.compress(CHAT, keep_ratio=0.25, threshold=0, tools=None)
    assert result["served_tokens"] < result["prompt_tokens"] and len(result["messages"]) == len(CHAT)
    with pytest.raises(pflash.PflashError):
        compressor.compress(CHAT, keep_ratio=2)


def test_an_evaluation_run_of_version_1_is_resumed_with_nothing_measured_again(synthetic, tmp_path):
    folder = shutil.copytree(SAVED / "run-1", tmp_path / "run")
    flags = ["--tokens", 400, "--questions", 2, "--keep-ratio", 0.25, "--run", folder / "run.jsonl", "--json"]
    result = run_in_process("eval", folder / "boxes.jsonl", "--drafter", synthetic("tiny-llama"), *flags)
    assert (folder / "run.jsonl").read_bytes() == (SAVED / "run-1" / "run.jsonl").read_bytes()
    assert json.loads(result.stdout) == json.loads((folder / "table.json").read_text())


def test_a_head_of_version_1_opens(synthetic):
    settings = by_default(PFLASH_SCORING_HEAD_GGUF=str(SAVED / "assets-1" / "head.gguf"))
    head = load_assets(ModelFile(synthetic("tiny-llama")), settings).head
    assert (head.taps, head.sharpness) == ({0: (0,), 1: (1, 2, 3)}, 1.5)
    assert head.lexical_weight == pytest.approx(0.9)


def layout(value, path=""):
    """Each place in a record that holds something, with its type."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in layout(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in layout(item, f"{path}[]")}
    return set() if value is None else {(path, "number" if type(value) in (int, float) else type(value).__name__)}


@pytest.mark.parametrize(("version", "unified"), [(2, "0"), (3, "1")])
def test_a_view_trace_goes_on_with_records_that_its_readers_know(synthetic, tmp_path, monkeypatch, version, unified):
    """Only users' own programs read these."""
    saved, trace = (SAVED / "view-traces" / f"view-{version}.jsonl").read_text(), tmp_path / "views.jsonl"
    trace.write_text(saved)
    monkeypatch.setenv("PFLASH_UNIFIED_VIEW", unified)
    monkeypatch.setenv("PFLASH_FALLBACK_SPREAD", "off")
    with scripted_server(synthetic("tiny-llama"), True, threshold=500, view_trace=trace) as server:
        for messages in (CHAT[:1], CHAT):
            server.ask(messages, max_tokens=1)
    assert trace.read_text().startswith(saved)
    records = [json.loads(line) for line in trace.read_text().splitlines()]
    assert [record["schema_version"] for record in records] == [version] * 4
    assert layout(records[:2]) - layout(records[2:]) == set()
