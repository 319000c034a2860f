import argparse
from pathlib import Path

import pytest

from pflash.compression.views.room import threshold
from pflash.config.command_line import add_flags, given_flags, reference_table
from pflash.config.resolve import resolve_settings
from pflash.errors import SettingsError


def resolve(command_line, **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    words = command_line.split() if isinstance(command_line, str) else command_line
    return resolve_settings(given_flags(parser.parse_args(words)), environment=environment)


def test_without_a_drafter_the_release_profile_applies():
    settings = resolve("--pflash on --prefill-skip-park")
    assert (settings.segment_tokens, settings.query_tokens, settings.paragraph_join, settings.skip_park) == (
        256,
        128,
        False,
        True,
    )
    assert [threshold(settings, context) for context in (8192, 262144)] == [2048, 16384]


@pytest.mark.setting("profile")
def test_the_built_in_defaults_apply_only_if_the_profile_is_named():
    builtin = resolve("--pflash on --pflash-profile builtin")
    assert (threshold(builtin, 8192), builtin.keep_ratio, builtin.curve, builtin.query_tokens) == (32000, 0.05, None, 8)
    release = resolve("--pflash on --prefill-drafter d.gguf")
    assert (threshold(release, 8192), release.curve[-1]) == (2048, (120000, 0.225))


def test_the_profile_fills_only_what_was_left_unset():
    settings = resolve("--pflash on --prefill-threshold 9000 --prefill-keep-ratio 0.2", PFLASH_SELECT_CHUNK_SIZE="64")
    assert (threshold(settings, 8192), settings.curve, settings.keep_ratio, settings.segment_tokens) == (
        9000,
        None,
        0.2,
        64,
    )


@pytest.mark.parametrize("points", [["9:0.5", "1:1"], ["1:1 9:0.5"]])
def test_curve_points_come_apart_or_as_one_list(points):
    assert resolve(["--prefill-curve", *points]).curve == ((1, 1), (9, 0.5))


def test_caps_clamp_empty_means_default_and_a_flag_beats_its_variable():
    settings = resolve(
        "--target-device cpu", PFLASH_CHAT_HISTORY_QUERIES="99", PFLASH_FAIL_CLOSED="", LUCE_TARGET_DEVICE="cuda:1"
    )
    assert (settings.history_queries, settings.fail_closed, settings.device) == (8, False, "cpu")


@pytest.mark.setting("cache_dir")
def test_the_cache_folder():
    assert resolve("", XDG_CACHE_HOME="/x").cache_dir == Path("/x/pflash")
    assert resolve("", XDG_CACHE_HOME="/x", PFLASH_CACHE_DIR="/y").cache_dir == Path("/y")


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("--prefill-keep-ratio 1.5", {}, "--prefill-keep-ratio must be a number above 0 and at most 1, not '1.5'"),
        ("--prefill-keep-ratio nan", {}, "--prefill-keep-ratio"),
        ("--prefill-curve 100", {}, "--prefill-curve must be TOKENS:RATIO"),
        ("--prefill-curve 1:0.1 1:0.2", {}, "each length once"),
        ("--target-device gpu", {}, "auto, cpu, cuda:N"),
        ("", {"PFLASH_FAIL_CLOSED": "yes"}, "PFLASH_FAIL_CLOSED must be 0 or 1"),
        ("", {"PFLASH_SELECT_QUERY_TOKENS": "513"}, "from 1 to 512"),
        ("", {"PFLASH_REGION_TOOLS": "*,read"}, "PFLASH_REGION_TOOLS must be"),
        ("", {"PFLASH_REGION_TOOLS": "read,,grep"}, "PFLASH_REGION_TOOLS must be"),
        ("", {"PFLASH_RECALL_GATE": "2"}, "from 0 to 1, or off"),
        ("", {"PFLASH_CHAT_REBUILD_RATIO": "inf"}, "PFLASH_CHAT_REBUILD_RATIO"),
        ("", {"PFLASH_SELECT_MODE": ""}, "PFLASH_SELECT_MODE must be budget_only or top_p"),
    ],
)
def test_a_bad_value_is_named(flags, environment, message):
    with pytest.raises(SettingsError, match=message):
        resolve("--pflash on " + flags, **environment)


def test_an_unknown_variable_is_reported(caplog):
    resolve("--pflash on", PFLASH_FAIL_CLOSE="1")
    assert (
        "PFLASH_FAIL_CLOSE is not a setting of this version and has no effect; the nearest is PFLASH_FAIL_CLOSED"
        in caplog.text
    )


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert reference_table() in page.read_text(), "run `make settings-page`"
