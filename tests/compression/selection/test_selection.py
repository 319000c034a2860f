import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pflash import _native
from pflash.compression.selection.budget import keep_ratio, kept_share
from pflash.compression.selection.candidates import Candidates
from pflash.compression.selection.scores import Scores
from pflash.compression.selection.segments import Segmenter, segment_tokens, text_cuts
from pflash.compression.selection.strict import Selector
from pflash.prompt.prompt import Span
from support.prompts import built_in, by_default, prompt_of, text_at

END = _native.WalkEnd


@pytest.mark.parametrize(("tokens", "ratio"), [(8000, 0.315), (24576, 0.2925), (50000, 0.27), (200000, 0.225)])
def test_the_release_curve(tokens, ratio):
    assert keep_ratio(by_default(), tokens) == pytest.approx(ratio)


@pytest.mark.setting("segment_tokens")
def test_pins_are_free_and_on_a_grid_so_are_their_chunks():
    pinned = np.zeros(1000, bool)
    pinned[[0, 199, 200, 999]] = True  # four chunks of 100
    grid = built_in(PFLASH_SELECT_CHUNK_SIZE="100")
    assert kept_share(pinned, 0.05, grid) == pytest.approx(0.431)
    assert kept_share(pinned, 1, grid) == 1
    assert kept_share(pinned, 0.5, by_default()) == pytest.approx((4 + 498 + 1) / 1000)


@pytest.mark.setting("curve")
def test_a_curve_is_linear_between_its_points_and_wins_over_the_ratio():
    chosen = built_in({"curve": "100:0.5 300:0.1", "keep_ratio": "0.9"})
    assert [keep_ratio(chosen, length) for length in (1, 150, 999)] == pytest.approx([0.5, 0.4, 0.1])


def test_built_in_segments_grow_with_the_prompt():
    assert [segment_tokens(built_in(), length) for length in (499, 500, 2999, 3000)] == [128, 512, 512, 1024]


@pytest.mark.parametrize(
    ("budget", "skip_misfits", "kept", "end"),
    [
        (9, False, [], END.MANDATORY_EXCEEDS_BUDGET),
        (20, False, [0, 2], END.BUDGET_REACHED),  # of two equal scores, the earlier
        (34, False, [0, 2, 4], END.BUDGET_REACHED),
        (34, True, [0, 1, 2, 4], END.BUDGET_REACHED),  # a negative score counts as 0, so 1 comes before 5
        (56, False, [0, 1, 2, 3, 4, 5], END.CANDIDATES_EXHAUSTED),
    ],
)
def test_the_budget_walk(budget, skip_misfits, kept, end):
    lengths, scores, mandatory = [10, 3, 10, 20, 10, 3], [0, -1, 0.4, 0.1, 0.4, 0], [True] + [False] * 5
    assert _native.walk_budget(lengths, scores, mandatory, budget, skip_misfits) == (kept, end)


@pytest.mark.parametrize(
    ("budget", "kept"),
    [(2, []), (3, [0]), (15, [0, 1]), (16, [0, 2]), (26, [0, 1, 2]), (33, [0, 1, 2, 3]), (40, [0, 1, 2, 3, 4])],
)
def test_each_gap_costs_a_marker(budget, kept):
    """The best unit lies in the middle, so taking it splits one gap into two."""
    lengths, scores, mandatory = [0, 10, 10, 10, 10], [0, 0.3, 0.4, 0.2, 0.1], [True] + [False] * 4
    assert _native.walk_budget(lengths, scores, mandatory, budget, True, gap_tokens=3)[0] == kept


def test_spread_is_the_effective_number_of_segments_per_kept_one():
    candidates = Candidates(np.array([0, 4, 8, 12]), np.array([0.5, 0.25, 0.25]), np.zeros(3, bool), False, False)
    assert candidates.spread(np.array([False, True, True]), first_token_mass=0.25) == pytest.approx(4 / 2)


@pytest.mark.parametrize(("score", "kept"), [("auto", 0), ("sum", 0), ("density", 1)])
@pytest.mark.setting("segment_score")
def test_segments_rank_by_sum_or_density(score, kept):
    prompt = prompt_of("user", "1234567890")
    assert len(prompt) == 24
    mass = np.array([0.04] * 20 + [0.05] * 4)
    settings = built_in(PFLASH_SELECT_MODE="budget_only", PFLASH_SELECT_CHUNK_SIZE="20", PFLASH_SELECT_SCORE=score)
    selector = Selector(Segmenter(prompt, settings, Span(23, 24)), Scores(mass), np.zeros(24, bool))
    assert np.flatnonzero(selector.choose(20).selected).tolist() == [kept]


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("One two. Three\nfour.\n\n" * 40, "\n\n"),
        ("One two. Three\nfour. " * 40, "\n"),
        ("One two three. " * 60, "."),
        ("日本語です。" * 40, "。"),
    ],
)
def test_cuts_fall_at_the_best_kind_of_end(text, ending):
    prompt = prompt_of("user", text)
    cuts = text_cuts(prompt, np.zeros(len(prompt), bool), 50)[1:-2]
    assert len(cuts) > 5
    assert all(text_at(prompt, Span(0, cut)).endswith(ending) for cut in cuts)


def test_fixed_segments_can_be_asked_for():
    prompt = prompt_of("user", "One two three. " * 200)
    unpinned = np.zeros(len(prompt), bool)
    fixed, by_text = (
        Segmenter(prompt, by_default(PFLASH_SELECT_SEGMENTS=how), Span(0, 1)).cuts(unpinned)
        for how in ("fixed", "auto")
    )
    assert fixed[:4].tolist() == [0, 256, 512, 768] != by_text[:4].tolist()


@given(text=st.text("ab .\n語", max_size=300), size=st.integers(1, 40), pin=st.integers(0, 9))
def test_cuts_cover_the_prompt_respect_the_size_and_isolate_pins(text, size, pin):
    prompt = prompt_of("user", text)
    pinned = np.arange(len(prompt)) < pin
    cuts = text_cuts(prompt, pinned, size)
    assert (cuts[0], cuts[-1]) == (0, len(prompt))
    assert 0 < np.diff(cuts).min() <= np.diff(cuts).max() <= size
    assert pin in cuts
