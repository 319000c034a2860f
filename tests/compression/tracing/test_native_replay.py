"""Recorded head inputs and the budget walk, through tests/native/head_replay.cpp on each back end."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.launches import WHOLE_PROMPT

PROGRAM = (
    Path(os.environ.get("NATIVE_BUILD", Path(__file__).parents[3] / "build" / "venv")) / "tests/native/head_replay"
)


def as_case(*arrays):
    typed = (np.asarray(array, "<f4" if np.asarray(array).dtype.kind == "f" else "<i4") for array in arrays)
    return b"".join(np.int32(array.size).tobytes() + array.tobytes() for array in typed)


@pytest.mark.parametrize("kernels", ["reference", "avx2", "avx512", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_back_end_selects_what_the_trace_recorded(launch, assets, tmp_path, kernels):
    if not PROGRAM.exists():
        pytest.skip("`make test` builds head_replay; NATIVE_BUILD names another build folder")
    files = assets.write("head") | assets.write("segment") | assets.write("request", tau=99.0)
    one_window = {
        "PFLASH_SELECT_QUERY_PARSER": "latest_user",
        "PFLASH_CHAT_HISTORY_QUERIES": "0",
        "PFLASH_SELECT_QUERY_HEAD": "0",
    }
    record = launch.start(**files | WHOLE_PROMPT | one_window, PFLASH_QUERY_CANDIDATES="0", PFLASH_QUERY_PIN="0").send()

    head, segments = assets.written["head"], record["segments"]
    case = as_case(
        [1024, 8, 2, 256, record["query_begin"], record["query_end"]],
        [1e-6],
        launch.features[1],
        np.concatenate([head["attn_q.weight"], head["attn_k.weight"]]),
        *launch.norms,
        [0, *(end for _, end in segments)],
        np.isin(np.arange(len(segments)), record["forced_chunks"]),
        [record["token_budget"], record["segmentation"] == "probe", record["candidate_score"] == "density"],
    )
    (tmp_path / "case").write_bytes(case)
    result = subprocess.run([PROGRAM, kernels, tmp_path / "case"], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip(result.stderr.strip())
    replayed = json.loads(result.stdout)
    assert replayed["scores"] == pytest.approx(record["chunk_scores"], rel=5e-3)
    assert replayed["kept"] == record["selected_chunks"]
