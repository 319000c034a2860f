"""The profile's conditions and the cross-checks."""

import pytest

from pflash.config.settings import TABLE
from pflash.errors import SettingsError
from support.prompts import built_in, by_default
from support.servers import run_module

HEAD, SEGMENT, REQUEST, STAGE2 = (
    {f"PFLASH_{name}_GGUF": "file"} for name in ("SCORING_HEAD", "SEGMENT_PROBE", "REQUEST_PROBE", "REQUEST_STAGE2")
)
BUILTIN = {"profile": "builtin"}
ALL = HEAD | SEGMENT | REQUEST


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [
        ({}, ("budget_only", "auto", False, 0, 0)),
        (HEAD, ("budget_only", "auto", False, 0, 0)),
        (HEAD | SEGMENT, ("budget_only", "probe", False, 0, 0)),
        (HEAD | REQUEST, ("budget_only", "auto", True, 0, 0)),
        (ALL, ("budget_only", "probe", True, 1, 512)),
        (ALL | STAGE2, ("budget_only", "probe", True, 0, 0)),
        (ALL | {"PFLASH_SELECT_SCORER": "split"}, ("budget_only", "probe", False, 0, 0)),
        (ALL | {"PFLASH_EVAL_REF_IDENT_QUERY": "heur"}, ("budget_only", "probe", False, 0, 0)),
        (ALL | {"PFLASH_SELECT_QUERY_PROBE": "0"}, ("budget_only", "probe", False, 0, 0)),
    ],
)
def test_what_the_profile_turns_on(environment, wanted):
    found = by_default(**environment)
    assert (found.mode, found.segments, found.query_probe, found.query_candidates, found.query_pin) == wanted


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        (HEAD, BUILTIN, "PFLASH_SCORING_HEAD_GGUF needs PFLASH_SELECT_MODE"),
        ({"PFLASH_SELECT_QUERY_HEAD": "1"}, BUILTIN, "PFLASH_SELECT_QUERY_HEAD needs PFLASH_SELECT_MODE"),
        (REQUEST | {"PFLASH_SELECT_QUERY_PROBE": "1"}, BUILTIN, "QUERY_PROBE needs PFLASH_SELECT_MODE and the head"),
        (HEAD | {"PFLASH_SELECT_QUERY_PROBE": "1"}, {}, "needs PFLASH_REQUEST_PROBE_GGUF"),
        (HEAD | {"PFLASH_SELECT_SEGMENTS": "probe"}, {}, "needs PFLASH_SEGMENT_PROBE_GGUF"),
        ({"PFLASH_SELECT_MODE": "top_k"}, {}, "needs PFLASH_SELECT_TOPK"),
        ({"PFLASH_SELECT_MODE": "top_k", "PFLASH_SELECT_TOPK": "1", "PFLASH_SELECT_SCORER": "split"}, {}, "than split"),
        ({"PFLASH_SELECT_MODE": "top_p", "PFLASH_SELECT_STRATEGY": "fold"}, {}, "STRATEGY needs .*budget_only"),
        (
            HEAD | {"PFLASH_SELECT_STRATEGY": "fold", "PFLASH_SELECT_FOLD_CAP": "100"},
            {},
            "FOLD_HEAD needs to be at most",
        ),
        (ALL | {"PFLASH_EVAL_REF_IDENT_QUERY": "heur", "PFLASH_SELECT_QUERY_PROBE": "1"}, {}, "QUERY_PROBE to be 0"),
        (HEAD | STAGE2, {}, "STAGE2_GGUF needs"),
        (ALL | STAGE2 | {"PFLASH_QUERY_PIN": "8"}, {}, "PFLASH_QUERY_PIN needs PFLASH_REQUEST_STAGE2_GGUF to be unset"),
        (HEAD | REQUEST | {"PFLASH_QUERY_CANDIDATES": "1"}, {}, "CANDIDATES needs PFLASH_SEGMENT_PROBE_GGUF"),
        (HEAD | {"PFLASH_QUERY_TEMP": "2"}, {}, "PFLASH_QUERY_TEMP needs PFLASH_QUERY_CANDIDATES or"),
        (ALL | {"PFLASH_QUERY_CANDIDATES": "0", "PFLASH_QUERY_END": "0.1"}, {}, "PFLASH_QUERY_END needs"),
        (ALL | {"PFLASH_QUERY_TW": "0.75"}, {}, "below 1 together"),
        (ALL | {"PFLASH_QUERY_GRID": "file"}, {}, "needs PFLASH_QUERY_GRID_OUT"),
        (ALL | {"PFLASH_QUERY_PIN": ""}, {}, "PFLASH_QUERY_PIN must be an integer from 0 to 4096"),
        (ALL | {"PFLASH_QUERY_EXTENT": "inf"}, {}, "PFLASH_QUERY_EXTENT must be a number, 0 or more, or gap"),
        ({"PFLASH_TRACE_STAGE2_FEATURES": "1"}, {}, "must be a path"),
        ({}, {"drafter_device": "cuda:1"}, "--prefill-drafter-device needs an explicit --target-device"),
    ],
)
def test_a_bad_combination_is_named(environment, flags, message):
    with pytest.raises(SettingsError, match=message):
        by_default(flags, **environment)


def test_what_is_idle_or_removed_is_reported(caplog):
    built_in(PFLASH_SELECT_TOP_P="0.5", PFLASH_COLD_HISTORY="1", PFLASH_AGENT_HISTORY="1")
    assert "PFLASH_SELECT_TOP_P has no effect without PFLASH_SELECT_MODE=top_p" in caplog.text
    assert "PFLASH_COLD_HISTORY no longer exists: PFLASH_ADMISSION" in caplog.text
    assert "PFLASH_AGENT_HISTORY no longer exists: the unified view" in caplog.text


def test_print_config_gives_each_value_and_its_source_and_opens_no_model():
    flags = ["absent.gguf", "--pflash", "on", "--prefill-drafter", "absent.gguf", "--print-config"]
    printed = run_module("luce_server", *flags, environment=HEAD | {"PFLASH_RECALL": "0"}).stdout.splitlines()
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in printed}
    assert len(lines) == len(TABLE)
    assert [
        lines[name] for name in ("--pflash", "PFLASH_RECALL", "--prefill-threshold", "--pflash-profile", "--port")
    ] == [
        "on [flag]",
        "0 [environment]",
        "16384 [release profile]",
        "release [derived]",
        "8080 [built-in]",
    ]
