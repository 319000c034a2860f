"""The cache folder, and the views in it."""

import hashlib
import os
import struct
import threading
import time
from pathlib import Path

import pytest

from pflash.compression.views.store import ViewStore
from pflash.errors import SettingsError
from pflash.runtime.disk import Disk, Shelf
from support.talks import Talk, document, wish


def shelf_in(folder, budget=10**6, ttl=3600):
    return Shelf(Disk(folder, budget, ttl), "view", "model")


def test_a_file_has_the_documented_form_and_only_its_owner_can_read_it(tmp_path):
    shelf_in(tmp_path / "new").write(b"payload", "one")
    (file,) = (tmp_path / "new").iterdir()
    hashes = hashlib.sha256(b"model").digest() + hashlib.sha256(b"payload").digest()
    assert file.read_bytes() == b"PFLASHKV" + struct.pack("<I", 1) + hashes + b"payload"
    assert [path.stat().st_mode & 0o777 for path in (file, file.parent)] == [0o600, 0o700]


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda data: b"", "not a pflash cache file"),
        (lambda data: data[:-1], "it is damaged"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version is 2"),
        (lambda data: data[:12] + bytes(32) + data[44:], "another model"),
    ],
)
def test_a_bad_file_is_ignored_with_a_log_line(tmp_path, caplog, spoil, problem):
    shelf = shelf_in(tmp_path)
    shelf.write(b"payload", "one")
    (file,) = tmp_path.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    assert (shelf.read("one"), shelf.has("one")) == (None, False)
    assert str(file) in caplog.text and problem in caplog.text


def test_the_budget_drops_the_least_recently_used_and_spares_what_is_not_ours(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(5000))
    shelf = shelf_in(tmp_path, budget=2500)
    for name in "abc":
        shelf.disk.in_background(lambda name=name: (shelf.write(bytes(1000), name), shelf.touch("a")))
    shelf.disk.close(60)
    assert shelf.names() == ["c", "a"]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(("ttl", "names"), [(3600, []), (0, ["one"])])
def test_old_files_expire_and_so_does_what_a_killed_writer_left(tmp_path, ttl, names):
    shelf_in(tmp_path).write(b"payload", "one")
    (tmp_path / "view-0-two.pflash.x1.tmp").touch()
    for file in tmp_path.iterdir():
        os.utime(file, (time.time() - 3601,) * 2)
    assert shelf_in(tmp_path, ttl=ttl).names() == names
    assert not list(tmp_path.glob("*.tmp"))


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch, caplog):
    shelf = shelf_in(tmp_path)
    shelf.write(b"old", "one")
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    shelf.disk.in_background(lambda: shelf.write(b"new", "one"))
    shelf.disk.close(60)
    assert (bytes(shelf.read("one")), len(list(tmp_path.iterdir()))) == (b"old", 1)
    assert "No space left" in caplog.text


def test_shutdown_gives_up_on_saving_after_its_time(tmp_path):
    disk, ran = Disk(tmp_path, 1000, 0), threading.Event()
    disk.in_background(disk.abandoned.wait)
    disk.in_background(ran.set)
    disk.close(0.01)
    assert not ran.is_set()


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"--kv-cache-dir .*file cannot be written to"):
        Disk(tmp_path / "file", 1000, 0)


def test_views_saved_in_format_version_1_still_open(tmp_path):
    for file in (Path(__file__).parents[1] / "saved" / "version-1").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    talk = Talk(store=ViewStore(shelf_in(tmp_path)))
    assert "of item30;" in talk.ask(f"{document(60)}\n\n{wish('item30')}")
    assert "of item50;" in talk.ask(wish("item50"))
    assert (talk.report["decision"], talk.report["turn"], talk.scorer.calls) == ("repeat", 2, 0)
