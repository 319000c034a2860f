"""A plugin that fails the run if a test is marked `setting(FIELD)` and none of its cases or fixtures sets FIELD.

That means that it uses a `Settings` in which FIELD is set, or starts a program with its flag or its variable.
"""

import os
import subprocess
from collections import defaultdict
from contextlib import contextmanager

import pytest

from pflash.config.settings import TABLE, Settings

DERIVED = {"enabled", "profile", "cache_dir", "residency"}  # resolving gives these values that nobody asked for
DEFAULTS = {
    field: [None if entry.builtin is None else entry.kind.parse(entry.builtin)]
    + [entry.kind.parse(text) for text in [entry.release] if text]
    for field, entry in TABLE.items()
}
CASES, SEEN = pytest.StashKey(), pytest.StashKey()
by_fixture, reports = {}, defaultdict(list)


def set_in(values):
    changed = {field for field in TABLE if values[field] not in DEFAULTS[field]}
    return values["user_set"] | (changed - DERIVED)


@contextmanager
def watching():
    """Yields the fields that have been set since."""
    seen, used, read_setting, start_program = set(), {}, Settings.__getattribute__, subprocess.Popen.__init__

    def read(self, name):
        if name in TABLE and id(self) not in used:
            used[id(self)] = self  # so that its id is not given to another
            seen.update(set_in(vars(self)))
        return read_setting(self, name)

    def start(self, args, *arguments, **options):
        added = {name for name, text in (options.get("env") or {}).items() if os.environ.get(name) != text}
        words = added | {str(word).partition("=")[0] for word in args}
        seen.update(field for field, entry in TABLE.items() if words.intersection(entry.names))
        start_program(self, args, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "__getattribute__", read)
        patch.setattr(subprocess.Popen, "__init__", start)
        yield seen


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    with watching() as by_fixture[fixturedef.argname, fixturedef.baseid]:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Here a test still has all of its cases, whichever are selected."""
    made = yield
    cases = [it for it in made if isinstance(it, pytest.Function)] if isinstance(made, list) else []
    usual = [it.nodeid for it in cases if not any(it.iter_markers("gpu"))] or [it.nodeid for it in cases]
    for case in cases:
        case.stash[CASES] = usual
    return made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.get_closest_marker("setting"):
        return (yield)
    with watching() as item.stash[SEEN]:
        for (name, place), fields in by_fixture.items():
            if name in item.fixturenames and item.nodeid.startswith(place):
                item.stash[SEEN] |= fields
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The findings travel in the report, because the cases of a test may run in different processes."""
    report = yield
    marked = [field for mark in item.iter_markers("setting") for field in mark.args]
    if marked and (report.skipped or (report.passed and report.when == "call")):
        report.setting_marks = [item.stash[CASES], marked, sorted(item.stash.get(SEEN, ()))]
    return report


def pytest_runtest_logreport(report):
    if hasattr(report, "setting_marks"):
        reports[report.nodeid.partition("[")[0]].append(report)


def unmet_marks():
    """Only a test of which every case has run can be judged."""
    for test, ended in reports.items():
        cases, marked, seen = (set().union(*column) for column in zip(*(it.setting_marks for it in ended), strict=True))
        if cases <= {it.nodeid for it in ended} and any(it.passed for it in ended) and marked - seen:
            yield f"FAILED {test} is marked for {', '.join(sorted(marked - seen))}, which it never sets"


def pytest_sessionfinish(session):
    if any(unmet_marks()):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for line in unmet_marks():
        terminalreporter.write_line(line, red=True)
