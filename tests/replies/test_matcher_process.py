"""The processes that enforce grammars: a busy machine costs them nothing, and they end with the server."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from pflash.prompt.dialect import Dialect
from pflash.replies import constraint as limits
from pflash.replies.grammar import Grammars, Pattern, ReplyShape
from support.prompts import renderer

HOLDS_ONE = """
import sys
from pflash.replies.grammar import Pattern, ReplyShape
from support.replies import grammars
held = grammars("xml").constraint(ReplyShape(pattern=Pattern("regex", "a+")), {})
print(flush=True)
sys.stdin.read()
"""


def living():
    """Each process's parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        parents |= {} if state == "Z" else {int(path.parent.name): int(parent)}
    return parents


def descendants(pid):
    children = [child for child, parent in living().items() if parent == pid]
    return children + [later for child in children for later in descendants(child)]


def test_time_without_the_processor_does_not_count(monkeypatch):
    monkeypatch.setattr(limits, "MOST_SAVED_SECONDS", 0.1)
    tokenizer = renderer().tokenizer
    own = Grammars(tokenizer, Dialect(), len(tokenizer.vocabulary.tokens))
    held = own.constraint(ReplyShape(pattern=Pattern("regex", "a+")), {})
    matcher = descendants(own._matchers._process.pid)[-1]
    os.kill(matcher, signal.SIGSTOP)
    threading.Timer(0.4, os.kill, (matcher, signal.SIGCONT)).start()
    assert held.fits("aa") and not held.fits("b")


def test_none_outlives_a_server_that_is_killed():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_ONE], env=environment, **pipes) as server:
        server.stdout.readline()
        helpers = descendants(server.pid)
        server.kill()
    deadline = time.monotonic() + 30
    while living().keys() & helpers and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(helpers) == 3 and not living().keys() & helpers
