"""Probe segments, the modes, split, fold and legacy selection, on hand-made scores."""

import numpy as np
import pytest

from pflash.compression.selection.scores import Boundaries, Scores, SegmentRules
from pflash.compression.selection.segments import Segmenter
from pflash.compression.selection.strict import Selector
from pflash.experiments.fold_blocks import find_blocks
from pflash.experiments.legacy_selection import choose_legacy
from pflash.prompt.pins import spans_of
from pflash.prompt.prompt import MessageSpan, Prompt, Rendering, Span
from support.prompts import built_in


def strict(**environment):
    return built_in(**{"PFLASH_SELECT_MODE": "budget_only", "PFLASH_SELECT_CHUNK_SIZE": "10"} | environment)


def prompt_from(text):
    """One token a byte, all in one message."""
    rendering = Rendering(text, (), (MessageSpan(0, "user", Span(0, len(text)), 0),))
    return Prompt(rendering, np.zeros(len(text), np.int32), np.arange(len(text) + 1))


def probe_cuts(starts, splits=None, text=b"x" * 100, pins=(), line_aligned=False, longest=40, how="probe"):
    probabilities = np.zeros((2, 100), np.float32)
    probabilities[0, starts] = 0.9
    for position, value in (splits or {}).items():
        probabilities[1, position] = value
    boundaries = Boundaries(*probabilities, SegmentRules(0.8, 10, longest, line_aligned))
    settings = strict(PFLASH_SELECT_SEGMENTS=how, PFLASH_SEGMENT_PROBE_GGUF="file", PFLASH_SELECT_CHUNK_SIZE="50")
    return (
        Segmenter(prompt_from(text), settings, Span(99, 100), False, boundaries)
        .cuts(np.isin(np.arange(100), pins))
        .tolist()
    )


def test_probe_cuts_keep_their_distance_but_forced_ones_do_not():
    assert probe_cuts([5, 12, 21, 22, 50, 62, 80], pins=[53, 54]) == [0, 12, 22, 50, 53, 55, 80, 99, 100]


def test_an_oversized_piece_is_split_at_its_best_place_in_the_far_half():
    assert probe_cuts([], {19: 0.9, 25: 0.5, 30: 0.5, 65: 0.2, 66: 0.9}) == [0, 25, 65, 99, 100]
    assert probe_cuts([13], longest=10)[:4] == [0, 10, 13, 23]  # nowhere to choose, so at the limit


@pytest.mark.parametrize(("line_aligned", "cuts"), [(False, [25, 50, 70]), (True, [32, 61])])
def test_aligned_splits_prefer_a_blank_line_then_a_newline(line_aligned, cuts):
    text = b"x" * 22 + b"\n" + b"x" * 7 + b"\n\n" + b"x" * 28 + b"\n" + b"x" * 39
    assert probe_cuts([], {25: 0.9, 23: 0.5, 50: 0.3, 55: 0.2}, text, line_aligned=line_aligned)[1:-2] == cuts


@pytest.mark.setting("segments")
@pytest.mark.parametrize(
    ("how", "starts", "by_probe"),
    [
        ("auto", [0, 20, 40, 60, 99], False),
        ("auto", [1, 20, 40, 60], True),
        ("probe", [20], True),
        ("fixed", [1, 20, 40, 60], False),
    ],
)
def test_auto_needs_four_boundaries_among_the_keys(how, starts, by_probe):
    assert (probe_cuts(starts, how=how) != [0, 50, 100]) == by_probe


def choose(chunk_masses, budget=1000, text=None, second=None, pins=(), **environment):
    prompt = prompt_from(text or b"x" * 10 * len(chunk_masses))
    mass, second = (
        None if values is None else np.repeat(values, 10)[: len(prompt)] / 10 for values in (chunk_masses, second)
    )
    segmenter = Segmenter(prompt, strict(**environment), Span(0, 1))
    return Selector(segmenter, Scores(mass, second_mass=second), np.isin(np.arange(len(prompt)), pins)).choose(budget)


@pytest.mark.setting("mode", "top_p", "top_k")
@pytest.mark.parametrize(
    ("environment", "budget", "kept", "reason"),
    [
        ({}, 50, [0, 1, 2, 3, 4], "candidates_exhausted"),
        ({}, 39, [0, 2, 4], "budget_reached"),
        ({"PFLASH_SELECT_MODE": "top_p", "PFLASH_SELECT_TOP_P": "0.49"}, 50, [0, 2], "top_p_reached"),
        ({"PFLASH_SELECT_MODE": "top_p", "PFLASH_SELECT_TOP_P": "0.81"}, 50, [0, 1, 2, 4], "top_p_reached"),
        ({"PFLASH_SELECT_MODE": "top_p"}, 20, [0, 2], "budget_reached"),
        ({"PFLASH_SELECT_MODE": "top_k", "PFLASH_SELECT_TOPK": "2"}, 50, [0, 2, 4], "top_k_reached"),
    ],
)
def test_modes(environment, budget, kept, reason):
    choice = choose([9, 0.15, 0.5, 0.05, 0.3], budget, pins=[0], **environment)
    assert (np.flatnonzero(choice.selected).tolist(), choice.stop_reason) == (kept, reason)


def test_top_p_of_nothing_but_zeros_counts_equal_shares():
    assert choose([0] * 4, PFLASH_SELECT_MODE="top_p", PFLASH_SELECT_TOP_P="0.5").selected.sum() == 2


@pytest.mark.setting("split")
@pytest.mark.parametrize(("share", "kept"), [("0.5", [0, 1, 4, 5]), ("0.75", [0, 1, 2, 5]), ("0.1", [2, 3, 4, 5])])
def test_split_spends_the_rest_by_the_legacy_scores(share, kept):
    choice = choose(
        [6, 5, 4, 3, 2, 1], 40, second=[1, 2, 3, 4, 5, 6], PFLASH_SELECT_SCORER="split", PFLASH_SELECT_SPLIT=share
    )
    assert np.flatnonzero(choice.selected).tolist() == kept


def blocks_of(text, with_paragraphs=True):
    found = find_blocks(text.encode(), with_paragraphs)
    return [text[begin:end] for begin, end in sorted(found.code + found.text)], found.text_source


def test_code_blocks_nest_and_include_decorators():
    method = "    @cached\n    def f(\n        self,\n    ):\n        pass\n"
    assert blocks_of(f"x = 1\nclass A:\n{method}\ny = 2") == ([f"class A:\n{method}", method], "none")
    function = '  int f(int x) const\n  {\n    if (x) { puts("}"); }  // }\n  }\n'
    assert blocks_of(f"struct A {{\n{function}}};\nint a[] = {{1}};")[0] == [f"struct A {{\n{function}}};\n", function]


@pytest.mark.parametrize(
    ("text", "blocks", "source"),
    [
        (
            "Intro\nPassage 1: a\nNote 1.\nPassage 2\nb\nPassage 3) c",
            ["Passage 1: a\nNote 1.\n", "Passage 2\nb\n", "Passage 3) c"],
            "records",
        ),
        ("[1] a\n[2] b\n[3] c", ["[1] a\n", "[2] b\n", "[3] c"], "records"),
        (
            "# A\na\n## B\n```\n# no\n```\n# C",
            ["# A\na\n## B\n```\n# no\n```\n", "## B\n```\n# no\n```\n", "# C"],
            "headings",
        ),
        ("a\nb\n\n```\nc\n\nd\n```\ne", ["a\nb\n", "```\nc\n\nd\n```\n", "e"], "paragraphs"),
        ("a" * 4000 + "\n" + "b" * 4000, ["a" * 4000 + "\n", "b" * 4000], "paragraphs"),
        ("a\n\nb\n\nc\ndef f():\n  pass", ["def f():\n  pass"], "none"),  # code outside a fence
    ],
    ids=range(6),
)
def test_text_blocks(text, blocks, source):
    assert blocks_of(text) == (blocks, source)


# Three paragraphs, at 0..39, 40..99 and 100..120.
PARAGRAPHS = b"a" * 38 + b"\n\n" + b"b" * 58 + b"\n\n" + b"c" * 20
BEST_IN_THE_SECOND = [1, 2, 1, 1, 1, 1, 1, 9, 8, 1, 1, 3]


@pytest.mark.setting("strategy", "fold_anchors", "fold_cap", "fold_head", "fold_paragraphs")
@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({"PFLASH_SELECT_STRATEGY": "segments", "budget": 60}, [(0, 30), (70, 90), (110, 120)]),
        ({"PFLASH_SELECT_FOLD_K": "1"}, [(40, 99)]),
        ({"PFLASH_SELECT_FOLD_K": "2"}, [(40, 99), (100, 120)]),  # the second best adds nothing, and is not counted
        ({"PFLASH_SELECT_FOLD_K": "1", "budget": 58}, [(100, 120)]),
        ({"PFLASH_SELECT_FOLD_K": "1", "pins": [55]}, [(50, 99)]),
        (
            {"PFLASH_SELECT_FOLD_K": "1", "PFLASH_SELECT_FOLD_CAP": "58", "PFLASH_SELECT_FOLD_HEAD": "7"},
            [(40, 47), (70, 80)],
        ),
        ({"PFLASH_SELECT_FOLD_K": "1", "PFLASH_SELECT_FOLD_CAP": "59", "PFLASH_SELECT_FOLD_HEAD": "7"}, [(40, 99)]),
        ({"PFLASH_SELECT_FOLD_K": "1", "PFLASH_SELECT_FOLD_PARAGRAPHS": "0"}, [(70, 80)]),
    ],
)
def test_fold(options, spans):
    assert (
        spans_of(choose(BEST_IN_THE_SECOND, text=PARAGRAPHS, **{"PFLASH_SELECT_STRATEGY": "fold"} | options).kept)
        == spans
    )


def legacy_chunks(tokens, ratio, best=(), **environment):
    mass = np.zeros(len(tokens))
    for rank, chunk in enumerate(best):
        mass[32 * chunk] = 1 / (1 + rank)
    return np.flatnonzero(choose_legacy(tokens, mass, ratio, built_in(**environment))[::32]).tolist()


def test_legacy_selection_takes_the_ends_then_repeated_tokens_then_the_best():
    tokens = np.arange(3200) + 100
    assert legacy_chunks(tokens, 0.1, best=[50, 60]) == [0, 1, 50, *range(93, 100)]
    assert legacy_chunks(tokens, 0.345, best=[50, 60, 70]) == [*range(8), 50, 60, *range(76, 100)]
    tokens[[32 * 20 + n for n in (0, 2, 4, 6)]] = 7
    tokens[[32 * 30 + n for n in (0, 2, 4, 6, 8)]] = 9
    tokens[[32 * 40 + n for n in (0, 2, 4)]] = 5
    assert legacy_chunks(tokens, 0.335, best=[50])[8:9] == [30]
    assert legacy_chunks(tokens, 0.355, best=[50])[8:11] == [20, 30, 50]


@pytest.mark.setting("anchor_radius", "anchor_hits")
@pytest.mark.parametrize(
    ("environment", "anchored"),
    [
        ({}, [18, 19, 20, 21, 22, 58, 59, 60, 61, 62]),
        ({"PFLASH_COMPRESS_ANCHOR_RADIUS": "0"}, [20, 60]),
        ({"PFLASH_COMPRESS_MAX_ANCHOR_HITS": "1"}, [0]),
    ],
)
def test_legacy_anchors_may_exceed_the_ratio(environment, anchored):
    tokens = np.arange(3200) + 100
    for start in (32 * 20, 32 * 60, 3190):
        tokens[start : start + 4] = [1, 2, 3, 4]
    assert legacy_chunks(tokens, 0.02, **environment) == [*anchored, 99]
