"""Who gets the device, and who may start. Time is a counter here."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pflash.engine import scheduler as module
from pflash.engine.reservations import Reservation, Reservations
from pflash.engine.scheduler import Priority, Scheduler
from pflash.runtime.cancellation import Cancellation, CancelledError
from support.waiting import wait_until

DECODE, SHORT, LONG, IDLE = Priority


class Device:
    """Each step of a job takes 11 ms, and leaves the job's name in `order`."""

    def __init__(self, pool):
        self.scheduler, self.order, self.now, self._pool, self._jobs = Scheduler(), "", 0, pool, []

    def add(self, name, priority, steps, tokens=0, during=None, holds=None, cancellation=None, after=0):
        """Returns once the job waits. `during` is called after each step, with its number."""
        opened = len(self.scheduler._waiting)

        def run():
            with self.scheduler.job(priority, tokens, cancellation, after) as job, ExitStack() as stack:
                if holds:
                    stack.enter_context(job.holding(holds))
                for step in range(steps):
                    self.order, self.now = self.order + name, self.now + 0.011
                    job.tokens_left -= tokens // steps
                    if during:
                        during(step)
                    if step < steps - 1:
                        job.pause()

        self._jobs.append(self._pool.submit(run))
        wait_until(lambda: len(self.scheduler._waiting) > opened)
        return self._jobs[-1]

    def run(self, *jobs):
        with self.scheduler.job():
            for job in jobs:
                self.add(*job)
        for job in self._jobs:
            assert isinstance(job.exception(60), CancelledError | None)
        return self.order


@pytest.fixture
def device(monkeypatch):
    with ThreadPoolExecutor(32) as pool:
        device = Device(pool)
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: device.now))
        yield device


def test_long_jobs_run_to_their_end_and_the_least_work_goes_first(device):
    jobs = [("a", LONG, 5, 20000), ("b", LONG, 5, 5000), ("c", LONG, 5, 5000), ("i", IDLE, 2), ("s", SHORT, 2, 30)]
    assert device.run(*jobs) == "ssbbbbbcccccaaaaaii"


def test_the_end_of_a_scoring_waits_for_a_prefill_like_the_one_that_it_leads_to(device):
    def arrive(step):
        if step == 8:
            device.add("p", LONG, 3, 18000)

    assert device.run(("s", LONG, 10, 65000, arrive, None, None, 18000)) == "s" * 9 + "ppps"


def test_a_short_job_waits_for_one_step_of_four_long_ones(device):
    def arrive(step):
        if step == 1:
            device.add("s", SHORT, 8, 30)

    others = [(name, LONG, 2, 9000) for name in "bcd"]
    assert device.run(("a", LONG, 4, 9000, arrive), *others) == "aassssssssaabbccdd"


def test_a_decode_step_waits_for_one_slice(device):
    assert device.run(("a", LONG, 6, 9000, lambda step: step == 0 and device.add("d", DECODE, 1))) == "aaadaaa"


def test_short_jobs_go_before_a_decode_step_for_one_slice(device):
    jobs = [("d", DECODE, 1), ("a", LONG, 1, 9000), ("x", SHORT, 0), ("y", SHORT, 0), *[("s", SHORT, 1)] * 4]
    assert device.run(*jobs) == "sssdsa"


def test_short_jobs_leave_a_long_one_a_fifth_of_the_time(device):
    order = device.run(("a", LONG, 40, 9000), *[("s", SHORT, 5, 30)] * 16)
    assert order.startswith("s" * 11 + "aaa") and order.rstrip("a").count("a") == pytest.approx(20, abs=3)


def test_smaller_jobs_that_keep_coming_do_not_starve_a_large_one(device):
    def one_more(_):
        if len(device.order) < 12:
            device.add("b", LONG, 1, 1000, one_more)

    assert device.run(("a", LONG, 1, 5000), ("b", LONG, 1, 1000, one_more)).index("a") == 4


def test_an_idle_job_gives_way_at_once_and_stays_out_between_decode_steps(device):
    def decode():
        with device.scheduler.job(DECODE) as job:
            for _ in range(3):
                with job.aside():
                    device.order += "d"
                    assert not device.scheduler.is_busy

    def arrive(step):
        if step == 0:
            device._jobs.append(device._pool.submit(decode))
            wait_until(lambda: device.scheduler._waiting)

    assert device.run(("i", IDLE, 3, 0, arrive)) == "idddii"


@pytest.mark.parametrize("holder", [LONG, IDLE])
def test_what_a_job_holds_is_kept_from_better_ones(device, holder):
    def arrive(step):
        if step == 0:
            device.add("b", LONG, 1, 600, holds="drafter")
            device.add("s", SHORT, 1)

    assert device.run(("a", holder, 3, 9000, arrive, "drafter")) == "asaab"


def test_a_cancelled_job_stops_waiting_for_what_another_holds(device):
    cancellation, waiting = Cancellation(), []

    def during(step):
        if step == 0:
            waiting.append(device.add("b", LONG, 1, 600, holds="drafter", cancellation=cancellation))
        elif step == 1:
            cancellation.set()
        else:
            assert isinstance(waiting[0].exception(60), CancelledError)

    assert device.run(("a", LONG, 3, 9000, during, "drafter")) == "aaa"


class Pool:
    def __init__(self, *limits):
        self._pool = Reservations(*limits)

    def ask(self, pages, tokens, at_once=None):
        at_once = 0 if tokens > 512 else at_once or pages
        self.queue(reservation := Reservation(self._pool, pages, at_once, tokens, Cancellation()), at_once)
        return reservation

    def queue(self, reservation, pages):
        self._pool.ask(reservation, pages, waits=True)

    def end(self, reservation):
        self._pool.remove(reservation)


def granted(*reservations):
    return [reservation.is_granted.is_set() for reservation in reservations]


@pytest.mark.parametrize("parallel", [1, 4])
def test_long_requests_never_take_the_last_place(parallel):
    pool = Pool(1000, parallel)
    long, short = [pool.ask(10, 9000) for _ in range(parallel + 1)], [pool.ask(1, 30) for _ in range(2)]
    assert granted(*long, *short) == [True] * parallel + [False, True, False]


def test_a_short_request_borrows_the_pages_that_a_long_one_has_not_reached():
    pool = Pool(100, 4)
    long = pool.ask(95, 9000)
    assert long.take(40)
    short = pool.ask(50, 30)
    assert granted(short) == [True] and long.take(50) and not long.take(95)
    pool.queue(long, 95)
    pool.end(short)
    assert long.taken == 95


def test_pages_are_given_only_while_everyone_can_still_finish():
    pool = Pool(100, 4)
    long = pool.ask(90, 9000)
    assert long.take(50)
    short, second = pool.ask(90, 30, at_once=8), pool.ask(90, 30, at_once=8)
    assert granted(short, second) == [True, False] and short.take(10) and not short.take(11) and long.take(90)


def test_when_the_pool_runs_dry_the_youngest_makes_way_and_comes_back():
    pool = Pool(30, 4, 100)
    old, middle, young = replies = [pool.ask(30, 30, at_once=10) for _ in range(3)]
    pool.queue(young, 11)
    assert not young.must_spill  # nobody would gain by it
    pool.queue(old, 11)
    assert [it.must_spill for it in replies] == [False, False, True]
    pool._pool.note_spilled(young)
    assert granted(*replies) == [True, True, False] and middle.take(19) and not middle.take(20)
    pool.end(old)
    assert granted(young) == [True] and not young.is_spilled


@pytest.mark.parametrize("spilled_pages", [0, 15, 200])
def test_replies_that_grow_at_random_all_finish_within_both_memories(spilled_pages):
    for seed in range(40):
        draw, pool = random.Random(seed), Pool(30, 5, spilled_pages)
        replies = [pool.ask(draw.randint(8, 30), 30, at_once=draw.randint(1, 8)) for _ in range(7)]
        pool.ask(9, 9000)  # it has no pages yet, and waits for a prefix that one of the others is reading
        while replies:
            it = draw.choice([it for it in replies if it.must_spill or it.is_granted.is_set()])
            if it.must_spill:
                pool._pool.note_spilled(it)
            elif it.taken == it.pages:
                replies.remove(it), pool.end(it)
            elif not it.take(wanted := min(it.pages, it.taken + draw.randint(1, 6))):
                pool.queue(it, wanted)
            on_host = sum(it.taken for it in replies if it.is_spilled)
            assert sum(it.taken for it in replies) - on_host <= 30
            assert on_host <= (spilled_pages and spilled_pages + 30)


@pytest.mark.parametrize("new_tokens", [30, 9000])
def test_small_requests_overtake_a_large_one_only_so_often(new_tokens):
    pool = Pool(100, 4)
    running, large, overtakers = pool.ask(10, 30), pool.ask(100, new_tokens), 0
    if large.is_long:
        pool.queue(large, 100)
    while granted(following := pool.ask(10, 30)) == [True] and overtakers < 99:
        pool.end(running)
        running, overtakers = following, overtakers + 1
    pool.end(running)
    assert (overtakers, granted(large, following)) == (8, [True, False])


def test_a_request_whose_client_leaves_gives_up_waiting():
    pool, left = Reservations(10, 1), Cancellation()
    threading.Timer(0.01, left.set).start()
    with pool.reserved(5, 5, 30, Cancellation()), pytest.raises(CancelledError), pool.reserved(5, 5, 30, left):
        pass
    with pool.reserved(10, 10, 30, Cancellation()) as reservation:
        assert reservation.taken == 10
