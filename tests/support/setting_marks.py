"""A plugin that fails a test marked `setting(FIELD)` unless the test, or a fixture of it, really sets FIELD.

A setting is set if a `Settings` is made with it, or if a program is started with its flag or its variable.
"""

import os
import subprocess
from contextlib import contextmanager

import pytest

from pflash.config.settings import TABLE, Settings

DERIVED = {"enabled", "profile", "cache_dir", "residency"}  # resolving gives these values that nobody asked for
DEFAULTS = {
    field: [None if entry.builtin is None else entry.kind.parse(entry.builtin)]
    + [entry.kind.parse(text) for text in [entry.release] if text]
    for field, entry in TABLE.items()
}
by_fixture = {}


def set_in(settings):
    changed = {field for field in TABLE if getattr(settings, field) not in DEFAULTS[field]}
    return settings.user_set | (changed - DERIVED)


@contextmanager
def watching():
    """Yields the fields that have been set since."""
    seen, make_settings, start_program = set(), Settings.__init__, subprocess.Popen.__init__

    def make(self, *arguments, **fields):
        make_settings(self, *arguments, **fields)
        seen.update(set_in(self))

    def start(self, args, *arguments, **options):
        added = {name for name, text in (options.get("env") or {}).items() if os.environ.get(name) != text}
        words = added | {str(word).partition("=")[0] for word in args}
        seen.update(field for field, entry in TABLE.items() if words.intersection(entry.names))
        start_program(self, args, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "__init__", make)
        patch.setattr(subprocess.Popen, "__init__", start)
        yield seen


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    with watching() as by_fixture[fixturedef.argname, fixturedef.baseid]:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    marked = {field for mark in item.iter_markers("setting") for field in mark.args}
    if not marked:
        return (yield)
    with watching() as seen:
        result = yield
    for (name, place), fields in by_fixture.items():
        if name in item.fixturenames and item.nodeid.startswith(place):
            seen |= fields
    if missing := marked - seen:
        pytest.fail(f"marked for {', '.join(sorted(missing))}, which it never sets", pytrace=False)
    return result
