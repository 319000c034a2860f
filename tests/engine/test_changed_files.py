"""Model files and cache files that change behind the engine's back."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.compression.saved_views import view_shelf
from pflash.config.resolve import resolve_settings
from pflash.errors import ModelError
from pflash.models import gguf_file
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.disk import Disk
from pflash_tools.synth import preset, synthesize
from support.decoding import all_logits, engine_of, random_tokens, worst_row_error

SAVED = Path(__file__).parents[1] / "saved" / "snapshots-0.1.0"
SHAPE = preset("llama", (1, 1, 64, 64), blocks=1, ffn_width=64, vocabulary=512, tied=True)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("PFLASH_CACHE_DIR", str(tmp_path / "memos"))
    synthesize(SHAPE, tmp_path / "model.gguf", GGMLQuantizationType.Q8_0)
    return tmp_path / "model.gguf"


def negate_embedding_row(path, keeping_its_time=False):
    """Not the first, middle or last row."""
    before, table = path.stat(), next(it for it in GGUFReader(path).tensors if it.name == "token_embd.weight")
    row = table.data[7].copy()
    row[1::34] ^= 0x80
    with path.open("r+b") as file:
        file.seek(table.data_offset + 7 * len(row))
        file.write(row)
    if keeping_its_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def launch_and_prefill(model, cpu, folder, count=200):
    disk = Disk(folder, 10**9, 0)
    engine = engine_of(model, cpu, disk, disk_least_tokens=100, cache_dir=model.with_name("memos"))
    result = engine.prefill(np.arange(count + 5, dtype=np.int32) % 500, [count], 1, Cancellation())
    disk.close(60)
    return result


@pytest.mark.parametrize("keeping_its_time", [False, True])
def test_other_weights_have_other_snapshots_and_a_copy_has_the_same(model, cpu, tmp_path, keeping_its_time):
    launch_and_prefill(model, cpu, tmp_path / "kv")
    copy = Path(shutil.copy(model, tmp_path / "copy.gguf"))
    negate_embedding_row(model, keeping_its_time)
    assert [launch_and_prefill(path, cpu, tmp_path / "kv").cached_tokens for path in (model, copy)] == [0, 200]


def test_another_drafter_has_other_views(model, tmp_path):
    def shelf():
        file, settings = ModelFile(model), resolve_settings({"drafter": str(model), "cache_dir": str(tmp_path)})
        return view_shelf(
            Disk(tmp_path / "kv", 10**9, 0), file.file.identity, file, ChatTemplate.of(file, None), settings
        )

    shelf().write(b"spans", "chat")
    assert shelf().has("chat")
    negate_embedding_row(model)
    assert not shelf().has("chat")


def test_a_file_is_hashed_once(model, tmp_path, monkeypatch):
    first = ModelFile(model).file.content_hash(tmp_path)
    monkeypatch.setattr(gguf_file, "xxh3_128_digest", None)
    assert ModelFile(model).file.content_hash(tmp_path) == first


@pytest.mark.parametrize("changed_since", [False, True])
def test_snapshots_that_0_1_0_saved_serve_the_model_that_it_had(model, cpu, tmp_path, changed_since):
    folder = shutil.copytree(SAVED, tmp_path / "kv")
    os.utime(model, (1000, 1000))
    if changed_since:
        negate_embedding_row(model)
    for file in folder.iterdir():
        os.utime(file, (2000, 2000))
    got, wanted = (launch_and_prefill(model, cpu, place) for place in (folder, tmp_path / "empty"))
    assert got.cached_tokens == (0 if changed_since else 200)
    assert worst_row_error(got.logits, wanted.logits) < 2e-2


def test_all_damaged_blocks_heal_in_one_launch(model, cpu, tmp_path):
    wanted = launch_and_prefill(model, cpu, tmp_path / "kv", 1000)
    blocks = list(tmp_path.glob("kv/block-*"))
    assert len(blocks) >= 4
    for block in blocks:
        block.write_bytes(block.read_bytes()[:-1] + b"?")
    damaged, healed = (launch_and_prefill(model, cpu, tmp_path / "kv", 1000) for _ in range(2))
    assert (damaged.cached_tokens, healed.cached_tokens) == (0, 1000)
    assert_array_equal(healed.logits, wanted.logits)


HARMS = {
    "overwritten": negate_embedding_row,
    "overwritten, with its old time": lambda path: negate_embedding_row(path, keeping_its_time=True),
    "truncated": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_loaded_model_does_not_depend_on_its_file(model, fastest, harm):
    decoder, tokens = load_decoder(ModelFile(model), fastest.backend), [7, *random_tokens(5)]
    wanted = all_logits(decoder, tokens, decoded=2)
    HARMS[harm](model)
    assert_array_equal(all_logits(decoder, tokens, decoded=2), wanted)


@pytest.mark.parametrize("harm", HARMS)
def test_a_file_that_changes_before_it_is_read_is_named(model, fastest, harm):
    opened = ModelFile(model)
    HARMS[harm](model)
    for read in (lambda: load_decoder(opened, fastest.backend), lambda: opened.file.content_hash(None)):
        with pytest.raises(ModelError, match=r"model\.gguf was overwritten"):
            read()


@pytest.mark.gpu
@pytest.mark.parametrize("harm", HARMS)
def test_a_parked_model_never_comes_back_changed(model, gpu, harm):
    decoder = load_decoder(ModelFile(model), gpu.backend)
    decoder.park()
    HARMS[harm](model)
    with pytest.raises(_native.NativeError, match=r"model\.gguf was overwritten"):
        decoder.unpark()


def test_what_leaves_the_open_file_as_it_is_does_no_harm(model, cpu, tmp_path):
    opened = ModelFile(model)
    wanted = all_logits(load_decoder(opened, cpu.backend), [7])
    negate_embedding_row(newer := Path(shutil.copy(model, tmp_path / "newer.gguf")))
    for act in (
        lambda: model.chmod(0o400),
        lambda: os.link(model, tmp_path / "link"),
        lambda: model.rename(tmp_path / "older.gguf"),
        lambda: newer.replace(tmp_path / "older.gguf"),
    ):
        act()
        assert_array_equal(all_logits(load_decoder(opened, cpu.backend), [7]), wanted)


def test_a_fault_in_another_mapping_still_ends_the_process(model):
    script = """
import mmap, resource, sys, numpy
from pflash import _native
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
file = open(sys.argv[1], "r+b")
ours, other = (mmap.mmap(file.fileno(), 0) for _ in range(2))
guard = _native.FileGuard(numpy.frombuffer(ours, "u1"), file.fileno(), b"")
file.truncate(0)
print(ours[0], flush=True)
other[0]
"""
    result = subprocess.run([sys.executable, "-c", script, model], capture_output=True)
    assert (result.stdout, result.returncode) == (b"0\n", -signal.SIGBUS)
