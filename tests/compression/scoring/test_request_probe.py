"""From the request probe's logits to a query and pins, on hand-made logits."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from pflash.compression.assets.probes import ALL_TURNS_RULE, SEEDED_RULE, Policy, RequestProbe
from pflash.compression.scoring.inquiry import Asked, Inquiry, Task
from pflash.compression.scoring.query import Query, QueryWindow
from pflash.compression.scoring.request_runs import ask_by_runs
from pflash.compression.scoring.request_units import RankedUnits
from pflash.compression.selection.scores import Boundaries, SegmentRules
from pflash.errors import CompressionError
from pflash.experiments.identifiers import find_identifiers
from pflash.prompt.prompt import MessageSpan, Span
from support.prompts import by_default
from support.scoring import bare_prompt

FILES = {f"PFLASH_{name}_GGUF": "file" for name in ("SCORING_HEAD", "SEGMENT_PROBE", "REQUEST_PROBE")}


class FirstRowReading:
    """Some rows' mass lies wholly on the first of them, and the windows' on token 0."""

    def mass(self, first, end, visible):
        return np.eye(1, len(visible))[0]

    def mass_of_rows(self, rows, visible, per_head):
        return np.eye(1, len(visible), rows[0])[0]


def inquiry_of(roles, logits, size=100, ratio=1.0, unit=10, window=None, **environment):
    """Message n has the tokens from n * size on, and a unit starts every `unit` tokens. Other logits are -5."""
    length = size * len(roles) + 1
    turns = tuple(MessageSpan(n, role, Span(n * size, (n + 1) * size), 0) for n, role in enumerate(roles))
    values = np.full(length, -5, np.float32)
    for (begin, end), value in logits.items():
        values[begin:end] = value
    starts = (np.arange(length) % unit == 0).astype(np.float32)
    windows = (QueryWindow(Span(length - 1, length), 1), *([QueryWindow(Span(*window), 1)] if window else []))
    settings = by_default(**FILES | {"PFLASH_SELECT_CHUNK_SIZE": "1"} | environment)
    task = Task(bare_prompt([0] * length, turns), Query(windows, (), False), np.zeros(length, bool), settings, ratio)
    session = SimpleNamespace(reading=FirstRowReading(), query_slots=[(0, 1)] * len(windows))
    return Inquiry(task, session, Boundaries(starts, starts, SegmentRules(0.5, 1, 9999, False)), values)


CHAT = ["system", "user", "assistant", "user", "tool"]
RUNS = {(10, 20): 9, (110, 114): 1, (210, 212): 2, (310, 313): 3, (350, 351): 9, (399, 402): 4}


def by_runs(logits=RUNS, rule="", roles=CHAT, policy=None, **options):
    return ask_by_runs(inquiry_of(roles, logits, **options), RequestProbe(None, 1, rule, policy=Policy(**policy or {})))


@pytest.mark.parametrize(
    ("rule", "logits", "spans"),
    [
        ("", RUNS, [(110, 114), (310, 313)]),  # under 8 tokens, so the previous user message joins in
        ("", RUNS | {(320, 325): 1}, [(310, 313), (320, 325)]),
        ("", RUNS | {(320, 330): 1, (321, 322): math.nan}, [(310, 313), (322, 330)]),
        (ALL_TURNS_RULE, RUNS, [(110, 114), (210, 212), (310, 313), (400, 402)]),
        (SEEDED_RULE, RUNS, [(110, 114), (210, 212), (310, 313), (400, 402)]),
    ],
)
def test_runs_are_two_tokens_or_more_inside_one_message_and_are_pinned(rule, logits, spans):
    asked = by_runs(logits, rule)
    assert (list(asked.pins), asked.details["query_spans"], asked.details["fallback"]) == (spans, spans, "")


@pytest.mark.parametrize(
    ("rule", "spans"),
    [("", [(2976, 4000)]), (ALL_TURNS_RULE, [(3476, 4500)]), (SEEDED_RULE, [(2000, 2100), (3332, 4000), (4244, 4500)])],
)
def test_an_overflowing_query(rule, spans):
    asked = by_runs({(0, 4500): 2, (2000, 2100): 3}, rule, ["user", "user", "tool"], size=2000)
    assert (asked.details["query_spans"], asked.details["capped"]) == (spans, True)


@pytest.mark.parametrize(
    ("key", "passing", "failing", "reason"),
    [
        ("min_prompt_tokens", 501, 502, "length"),
        ("max_prompt_tokens", 501, 500, "length"),
        ("min_mean_margin", 0.85, 0.86, "mean_margin"),  # 6 / 7
        ("min_max_margin", 2, 2.1, "max_margin"),
        ("min_latest_share", 0.03, 0.04, "latest_share"),
        ("max_latest_share", 0.03, 0.02, "latest_share"),
        ("max_runs", 2, 1, "runs"),
    ],
)
def test_each_test_of_the_policy(key, passing, failing, reason):
    assert by_runs(policy={key: passing}).details["fallback"] == ""
    abstained = by_runs(policy={key: failing})
    assert (abstained.details["fallback"], len(abstained.rows), abstained.pins) == (f"abstain:{reason}", 0, ())


def test_the_recency_pin_is_kept_but_not_scored():
    asked = by_runs(policy={"recency_pin_tokens": 20})
    assert (asked.pins[-1], len(asked.rows)) == ((380, 400), 7)


def test_the_windows_take_over():
    assert by_runs(roles=["tool"] * 5).details["fallback"] == "no_human_message"
    assert by_runs({}).details["fallback"] == "no_request_runs"
    assert by_runs(ratio=0.01).details["fallback"] == "pins_exceed_budget"  # 7 pins, and a budget of 6


# The latest user message is 300..400. Its units score 6, 5.5, 2 and, seven times, -5.
UNITS = {(320, 321): 6, (350, 360): 5.5, (370, 380): 2, (130, 140): 4, (410, 420): 5, (0, 100): 99}


def by_units(logits=UNITS, roles=CHAT, **options):
    inquiry = inquiry_of(roles, logits, **options)
    asked = RankedUnits(inquiry, inquiry.task.settings).ask(Asked())
    return asked, asked.details["query"]


def nonzero(mass):
    return {int(token): pytest.approx(mass[token]) for token in np.flatnonzero(mass)}


@pytest.mark.setting("extent", "unit_score")
@pytest.mark.parametrize(
    ("environment", "spans"),
    [
        ({}, [(320, 330), (350, 360), (370, 380)]),
        ({"PFLASH_QUERY_EXTENT": "0.5"}, [(320, 330), (350, 360)]),
        ({"PFLASH_QUERY_EXTENT": "0"}, [(320, 330)]),
        ({"PFLASH_QUERY_EXTENT": "0", "PFLASH_QUERY_UNIT_SCORE": "mean"}, [(350, 360)]),
    ],
)
def test_a_candidates_extent(environment, spans):
    assert by_units(**environment)[1]["candidates"][0]["query_spans"] == spans


def test_an_oversized_best_unit_gives_its_best_tokens():
    (candidate,) = by_units({(10, 20): 3}, ["user"], size=600, unit=600)[1]["candidates"]
    assert candidate["query_spans"] == [(10, 20), (98, 600)]


@pytest.mark.setting("query_candidates", "temperature")
@pytest.mark.parametrize(("count", "temperature"), [(1, 1), (2, 1), (3, 1), (3, 4)])
def test_the_latest_message_comes_first_and_a_softmax_weighs_them(count, temperature):
    asked, _ = by_units(PFLASH_QUERY_CANDIDATES=str(count), PFLASH_QUERY_TEMP=str(temperature))
    weights = [math.exp(score / temperature) for score in (6, 5, 4)[:count]]
    wanted = {row: 0.25 * weight / sum(weights) for row, weight in zip((320, 410, 130), weights, strict=False)}
    assert nonzero(asked.mass) == wanted | {0: 0.5, 500: 0.25}


@pytest.mark.setting("window_weight", "end_weight")
def test_the_blend():
    assert nonzero(by_units(PFLASH_QUERY_TW="0.1", PFLASH_QUERY_END="0.6")[0].mass) == {0: 0.1, 320: 0.3, 500: 0.6}
    share = 1 / (1 + math.exp(6 - 2))
    scored, _ = by_units(window=(368, 372), PFLASH_QUERY_TW="score")
    assert nonzero(scored.mass) == {0: 0.75 * share, 320: 0.75 * (1 - share), 500: 0.25}
    assert nonzero(by_units(PFLASH_QUERY_TW="score")[0].mass) == {320: 0.75, 500: 0.25}  # no window in any message


@pytest.mark.setting("aggregation")
@pytest.mark.parametrize(("how", "wanted"), [("softmax", {0: 0.75, 100: 0.25}), ("wmax", {0: 2 / 3, 100: 1 / 3})])
def test_masses_that_overlap_are_added_or_the_largest_counts(how, wanted):
    assert nonzero(by_units({(0, 10): 3}, ["user"], PFLASH_QUERY_AGG=how)[0].mass) == wanted


@pytest.mark.setting("null_margin")
@pytest.mark.parametrize(("margin", "message"), [("44", 3), ("44.1", 4)])
def test_a_latest_message_without_a_clear_request_is_passed_over(margin, message):
    _, report = by_units(PFLASH_QUERY_NULL_MARGIN=margin)
    assert (report["latest_z"], report["candidates"][0]["message"]) == ((6 + 5) / 0.25, message)


@pytest.mark.setting("query_pin", "pin_margin")
@pytest.mark.parametrize(
    ("options", "pins", "cap"),
    [
        ({}, [(320, 330), (350, 360), (370, 380)], 512),
        ({"PFLASH_QUERY_PIN": "0"}, [], 0),
        ({"PFLASH_QUERY_PIN": "25"}, [(320, 330), (350, 360)], 25),
        ({"PFLASH_QUERY_PIN_MARGIN": "0.4"}, [(320, 330)], 512),
        (
            {"PFLASH_QUERY_PIN_MARGIN": "inf", "PFLASH_QUERY_PIN": "40"},
            [(320, 330), (350, 360), (370, 380), (390, 400)],
            40,
        ),
        ({"ratio": 0.05}, [(320, 330)], 16),  # a budget of 26: at a cap of 32, 30 tokens are pinned
    ],
)
def test_the_pin(options, pins, cap):
    asked, report = by_units(**options)
    assert (list(asked.pins), report["pin_cap_used"]) == (pins, cap)


def test_a_pin_alone_adds_to_the_runs():
    inquiry = inquiry_of(CHAT, UNITS, PFLASH_QUERY_CANDIDATES="0", PFLASH_QUERY_PIN="10")
    asked = RankedUnits(inquiry, inquiry.task.settings).ask(Asked(np.arange(5, 7), (Span(5, 7),)))
    assert (asked.pins, asked.rows.tolist(), asked.mass) == (((5, 7), (320, 330)), [5, 6], None)


def test_system_text_serves_only_if_nothing_else_has_a_unit():
    assert by_units(UNITS | {(100, 500): math.nan})[1]["candidates"][0]["message"] == 0
    with pytest.raises(CompressionError, match="mapping_failed"):
        by_units({(0, 500): math.nan})


@pytest.mark.parametrize(
    "name",
    [
        "main.py",
        "src/app",
        "os.path",
        "snake_case",
        "camelCase",
        "PascalCase",
        "_private",
        "__init__",
        "print(",
        "a ValueError here",
    ],
)
def test_identifiers(name):
    text = f"Plain words, a.b and f( here\n{name}\nError".encode()
    assert {text[begin:end] for begin, end in find_identifiers(text)} - {b"ValueError"} == {name.rstrip("(").encode()}
