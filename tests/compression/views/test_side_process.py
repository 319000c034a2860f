"""Much text is surveyed and read in other processes, with the same result, and in this one if that fails."""

import os
import signal
import time

import pytest

from pflash.compression.closure import reading
from pflash.compression.material import rules
from pflash.compression.pipeline import Pipeline
from pflash.compression.views import apart, kinds
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash_tools.evaluation.suite.cases import materials
from support.prompts import as_released, renderer
from support.talks import Talk, wish


@pytest.fixture(scope="module")
def sides():
    sides = apart.side_processes()
    yield sides
    Pipeline(renderer(), None, sides=sides).close()


@pytest.fixture
def side(sides):
    return sides[apart.SURVEYOR]


def served_with(sides):
    talk = Talk(flags={"keep_ratio": None}, profile=as_released)
    talk.pipeline = Pipeline(renderer(), talk.scorer, sides=sides, judge=talk._judge)
    first = talk.ask(materials()["MPL-2.0.txt"].text + "\n\nWhat of section 3.4, and find(Larger Work under)?")
    return first, talk.ask(wish("Inability")), talk.latest.reasons


def test_the_view_is_the_same_though_this_process_reads_only_an_opening(sides, monkeypatch):
    for module in (apart, kinds):
        monkeypatch.setattr(module, "MUCH_BYTES", 10_000)
    wanted, sizes, sheet = served_with(()), [], rules.Sheet
    reading._slot.cache_clear()
    monkeypatch.setattr(reading, "Reading", None)
    monkeypatch.setattr(rules, "Sheet", lambda text: sizes.append(len(text)) or sheet(text))
    assert served_with(sides) == wanted and max(sizes, default=0) < 10_000
    assert "omitted]" in wanted[0] and "3.4. Notices" in wanted[0]


def test_an_error_is_raised_here_and_the_process_goes_on(side):
    with pytest.raises(ValueError, match="invalid literal"):
        side.run(Cancellation(), int, "x")
    assert side.run(Cancellation(), os.getppid) == os.getpid()


def test_a_client_that_leaves_waits_no_longer_and_spoils_no_later_answer(side):
    (gone := Cancellation()).set()
    with pytest.raises(CancelledError):
        side.run(gone, time.sleep, 0.3)
    assert side.run(Cancellation(), abs, -3) == 3


def test_once_it_is_killed_the_work_is_done_here(side, caplog):
    os.kill(side.run(Cancellation(), os.getpid), signal.SIGKILL)
    assert [side.run(Cancellation(), os.getpid) for _ in range(2)] == [os.getpid()] * 2
    assert caplog.text.count("a side process has ended") == 1
