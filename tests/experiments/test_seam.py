"""The default path loads no experiment, and one module chooses them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import pflash
from pflash.compression.strategies import Strategies, strategies
from pflash.experiments.choosing import chosen_by
from support.prompts import built_in, by_default

DEFAULT_PATH = """
import sys
from pathlib import Path
import luce_server.main, pflash, pflash_tools.main
from support.scripted import scripted_server
from support.talks import document

model, file = sys.argv[1], Path(sys.argv[2])
chat = [{"role": "user", "content": document(60) + "\\n\\nWhich?"}]
with scripted_server(model, True, max_context=1024, selection_trace=file.with_suffix(".jsonl")) as server:
    assert server.ask(chat, max_tokens=1).usage.timings["pflash"]["unified"]["regions"]
result = pflash.Compressor(model).compress(chat, 0.5)
assert result["served_tokens"] < result["prompt_tokens"]
file.write_text(document(40))
sys.argv = ["pflash", "compress", "--drafter", model, str(file), "--question", "Which?"]
assert pflash_tools.main.main() == 0
print("\\nloaded:", [name for name in sys.modules if name.startswith("pflash.experiments")])
"""


def test_the_default_path_loads_no_experiment(synthetic, tmp_path):
    command = [sys.executable, "-c", DEFAULT_PATH, synthetic("tiny-llama"), tmp_path / "text.txt"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout.endswith("loaded: []\n"), result.stderr


def test_only_the_seam_imports_them():
    root = Path(pflash.__file__).parent
    importers = [
        path for path in root.rglob("*.py") if re.search(r"(from|import) pflash.experiments", path.read_text())
    ]
    assert [path.name for path in importers if "experiments" not in path.parts] == ["strategies.py"]


PROBES = {f"PFLASH_{name}_GGUF": "file" for name in ("SCORING_HEAD", "SEGMENT_PROBE", "REQUEST_PROBE")}


@pytest.mark.parametrize(
    ("settings", "replaced"),
    [
        (lambda: by_default(**PROBES), ""),
        (built_in, "scoring_method find_query keep_tokens view_policy"),
        (lambda: by_default(PFLASH_UNIFIED_VIEW="0"), "view_policy"),
        (lambda: by_default(PFLASH_SELECT_STRATEGY="fold"), "chooser view_policy"),
        (lambda: by_default(PFLASH_SELECT_SCORER="split"), "scoring_method chooser view_policy"),
        (lambda: by_default(PFLASH_EVAL_REF_IDENT_QUERY="heur"), "ask"),
        (lambda: by_default(**PROBES, PFLASH_SELECT_QUERY_PROBE_STUB="1"), "request_probe"),
        (lambda: by_default(**PROBES, PFLASH_REQUEST_STAGE2_GGUF="file"), "read_stage2"),
        (lambda: by_default(**PROBES, PFLASH_QUERY_GRID="in", PFLASH_QUERY_GRID_OUT="out"), "observer"),
    ],
)
def test_a_setting_replaces_only_its_own_steps(settings, replaced):
    chosen = strategies(settings())
    assert [name for name, step in vars(chosen).items() if step] == replaced.split()
    assert chosen == chosen_by(settings()) and (chosen == Strategies()) == (not settings().uses_experiments)
