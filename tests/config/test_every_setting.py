"""Every setting has a test that is marked for it. `support.setting_marks` holds each such test to its mark."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from pflash.config.settings import TABLE

TESTS = Path(__file__).parents[1]
NOT_ALWAYS_RUN = {f"pytest.mark.{name}" for name in ("gpu", "hub", "long", "llama_cpp", "skip", "skipif", "xfail")}


def marks_in(nodes):
    return {ast.unparse(it) for node in nodes for it in ast.walk(node) if isinstance(it, ast.Attribute)}


def marked_fields():
    """Yields each field of each mark, and whether every run of the suite runs that test."""
    for file in TESTS.rglob("test_*.py"):
        if "mark.setting" not in (text := file.read_text()):
            continue
        body = ast.parse(text).body
        of_module = marks_in(
            it for it in body if isinstance(it, ast.Assign) and "pytestmark" in ast.unparse(it.targets)
        )
        for test in (it for it in body if isinstance(it, ast.FunctionDef) and it.name.startswith("test_")):
            of_test = {ast.unparse(getattr(it, "func", it)) for it in test.decorator_list}
            for node in (node for decorator in test.decorator_list for node in ast.walk(decorator)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "pytest.mark.setting":
                    yield from ((field.value, NOT_ALWAYS_RUN.isdisjoint(of_module | of_test)) for field in node.args)


def test_every_setting_has_a_test_that_always_runs():
    marked = {field for field, always_runs in marked_fields() if always_runs}
    assert sorted(TABLE.keys() ^ marked) == []


SAMPLE = """
import subprocess, sys
import pytest
from pflash.config.resolve import resolve_settings

pytestmark = pytest.mark.setting("port")

@pytest.fixture(scope="module")
def shared():
    return resolve_settings({"port": "1"})

def test_by_a_fixture(shared): pass
def test_by_the_same_fixture(shared): pass
def test_by_a_flag(): subprocess.run(["true", "--port", "1"])
@pytest.mark.parametrize("flags", [{"port": "1"}, {}])
def test_by_one_case(flags): resolve_settings(flags)
def test_only_named(): return "import --port port" and None
def test_another_one(): resolve_settings({"host": "port"})
"""


def test_a_marked_test_that_does_not_set_its_setting_fails_the_run(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "pytest", "-p", "support.setting_marks", "--rootdir", tmp_path, tmp_path]
    result = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    failed = re.findall(r"::(\w+) is marked for port, which it never sets", result.stdout)
    assert (result.returncode, failed) == (1, ["test_only_named", "test_another_one"]), result.stdout
    assert "7 passed" in result.stdout
