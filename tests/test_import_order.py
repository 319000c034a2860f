"""Imports run down one list, and only the settings read the environment. Imports inside functions count too."""

import ast
import re
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"pflash_tools": ROOT / "tools", "luce_server": ROOT / "server", "pflash": ROOT}
LIBRARY = "experiments compression replies planning engine prompt models runtime config errors _native"
ORDER = ["pflash_tools", "luce_server", "pflash", *(f"pflash.{name}" for name in LIBRARY.split())]
SEAM = ("pflash.compression.strategies", "pflash.experiments.choosing.chosen_by")
ENVIRONMENT = {"environ", "environb", "getenv", "getenvb", "putenv", "expandvars"}


def part_of(name):
    """A name that is in no part, such as `pflash.Compressor`, comes from the package's face."""
    return next((part for part in reversed(ORDER) if f"{name}.".startswith(f"{part}.")), None)


@cache
def sources():
    return {
        ".".join(file.relative_to(folder).with_suffix("").parts): ast.parse(file.read_text())
        for package, folder in PACKAGES.items()
        for file in (folder / package).rglob("*.py")
    }


def imports(module, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (it.value for it in node.args[:1] if isinstance(it, ast.Constant))


def upward(module, tree):
    ours = (name for name in imports(module, tree) if part_of(name) and (module, name) != SEAM)
    return [(module, name) for name in ours if ORDER.index(part_of(name)) < ORDER.index(part_of(module))]


def importers_of(*libraries):
    return {
        part_of(module)
        for module, tree in sources().items()
        if any(name.partition(".")[0] in libraries for name in imports(module, tree))
    }


def test_every_module_has_a_place_in_the_order():
    assert [module for module in sources() if part_of(module) == "pflash"] == ["pflash.__init__"]


def test_imports_run_down_the_order():
    assert [found for module, tree in sources().items() for found in upward(module, tree)] == []


@pytest.mark.parametrize(
    "line",
    [
        "import luce_server",
        "from pflash_tools.main import main",
        "from pflash import compression",
        "from pflash import Compressor",
        "from ..planning import plan",
        "def late():\n    from pflash.replies.tokens import anything",
        "importlib.import_module('luce_server.app')",
    ],
)
def test_an_upward_import_is_seen_however_it_is_written(line):
    assert upward("pflash.engine.engine", ast.parse(line))


def test_the_library_serves_no_http_and_only_the_tools_use_pytorch():
    assert importers_of("aiohttp") == {"luce_server", "pflash_tools"}
    assert importers_of("torch", "transformers") == {"pflash_tools"}


def test_only_config_reads_the_environment():
    readers = {
        part_of(module)
        for module, tree in sources().items()
        for node in ast.walk(tree)
        if ENVIRONMENT & {getattr(node, name, None) for name in ("attr", "id", "name")}
    }
    assert readers == {"pflash.config"}
    native = (file for file in (ROOT / "csrc").rglob("*") if file.is_file())
    assert [file for file in native if re.search(rb"getenv|\benviron\b", file.read_bytes())] == []
