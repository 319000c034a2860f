"""The cache folder. Files are checked, private, written atomically and dropped oldest first.

A file is: 8 bytes of magic, the format version (u32), the SHA-256 of its owner's identity, that of the payload, and the
payload.
"""

import hashlib
import logging
import os
import re
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pflash.errors import SettingsError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAGIC = b"PFLASHKV"
_HEADER = struct.Struct("<8sI32s32s")
_OUR_FILES = re.compile(r"[a-z]+-[-\w]+\.pflash(?P<unfinished>\.\w+\.tmp)?")
_UNFINISHED_SECONDS = 60  # after this, a temporary file's writer must have died


class Disk:
    def __init__(self, folder: Path, budget_bytes: int, ttl_seconds: float) -> None:
        """A `ttl_seconds` of 0 keeps files until the budget is spent."""
        self.folder, self.budget_bytes = folder, budget_bytes
        self.abandoned = threading.Event()  # tells a long job to stop
        self._ttl_seconds = ttl_seconds or float("inf")
        self._writer = ThreadPoolExecutor(1, "disk")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._trim()
        except OSError as error:
            raise SettingsError(f"--kv-cache-dir {folder} cannot be written to: {error.strerror}") from None

    def in_background(self, job: Callable[[], object]) -> None:
        def run() -> None:
            try:
                if not self.abandoned.is_set():
                    job()
                    self._trim()
            except Exception as error:  # a cache that cannot be saved is no reason to stop serving
                log.warning("could not save to %s: %s", self.folder, error)

        self._writer.submit(run)

    def close(self, flush_seconds: float) -> None:
        flushed = threading.Event()
        self._writer.submit(flushed.set)
        if not flushed.wait(flush_seconds):
            log.warning("stopped saving to %s after %g s (--kv-cache-shutdown-flush)", self.folder, flush_seconds)
            self.abandoned.set()
        self._writer.shutdown()

    def is_live(self, path: Path) -> bool:
        try:
            return time.time() - path.stat().st_mtime <= self._ttl_seconds
        except OSError:
            return False

    def _trim(self) -> None:
        files = []
        for entry in os.scandir(self.folder):
            if match := _OUR_FILES.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # another server may share the folder
                    lifetime = _UNFINISHED_SECONDS if match["unfinished"] else self._ttl_seconds
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, lifetime, entry.path))
        total = 0
        for modified, size, lifetime, path in sorted(files, reverse=True):
            total += size
            if total > self.budget_bytes or time.time() - modified / 1e9 > lifetime:
                Path(path).unlink(missing_ok=True)


class Shelf:
    """The files of one kind that belong to one identity: a model, and the settings that shape them."""

    def __init__(self, disk: Disk, kind: str, identity: str, weights: str = "", weights_since_ns: int = 0) -> None:
        """`weights` is a hash of all the model's bytes, which have been as they are since `weights_since_ns`."""
        self.disk = disk
        self._unweighted, self._identity = (
            hashlib.sha256(text.encode()).digest() for text in (identity, identity + weights)
        )
        self._prefix = f"{kind}-{self._identity.hex()[:16]}-"
        if weights:
            self._adopt(f"{kind}-{self._unweighted.hex()[:16]}-", weights_since_ns)
        self._ignored: set[str] = set()
        if foreign := sum(not path.name.startswith(self._prefix) for path in disk.folder.glob(f"{kind}-*.pflash")):
            log.info("%s: ignoring %d %s file(s) of another model or other settings", disk.folder, foreign, kind)

    def names(self) -> list[str]:
        """The least recently used first."""
        dated = []
        for path in self.disk.folder.glob(f"{self._prefix}*.pflash"):
            with suppress(FileNotFoundError):
                dated.append((path.stat().st_mtime_ns, path.stem.removeprefix(self._prefix)))
        return [name for _, name in sorted(dated)]

    def has(self, name: str) -> bool:
        return name not in self._ignored and self.disk.is_live(self._path(name))

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)

    def remove(self, name: str) -> None:
        self._ignored.add(name)
        self.disk.in_background(lambda: self._path(name).unlink(missing_ok=True))

    def ignore(self, name: str, problem: object) -> None:
        self._ignored.add(name)
        log.warning("ignoring %s: %s", self._path(name), problem)

    def read(self, name: str) -> memoryview | None:
        try:
            return self._payload(memoryview(self._path(name).read_bytes()))
        except (OSError, ValueError) as error:
            self.ignore(name, error.strerror if isinstance(error, OSError) else error)
            return None

    def write(self, payload: bytes | memoryview, name: str | None = None) -> str:
        """Without a name, the file is named by its content, and written only if it is new or damaged."""
        checksum = hashlib.sha256(payload).digest()
        if name is None and self.has(checksum.hex()) and self.read(checksum.hex()) is not None:
            return checksum.hex()
        name = name or checksum.hex()
        path = self._path(name)
        descriptor, unfinished = tempfile.mkstemp(".tmp", path.name + ".", path.parent)  # mode 0600
        try:
            with open(descriptor, "wb") as file:
                file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, self._identity, checksum))
                file.write(payload)
                file.flush()
                os.fsync(descriptor)
            os.replace(unfinished, path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        self._ignored.discard(name)
        self.touch(name)
        return name

    def _adopt(self, prefix: str, since_ns: int) -> None:
        """Release 0.1.0 did not record the weights. Only its files that are younger than these can be theirs."""
        for path in self.disk.folder.glob(f"{prefix}*.pflash"):
            with suppress(OSError):
                if path.stat().st_mtime_ns >= since_ns:
                    path.replace(self._path(path.stem.removeprefix(prefix)))

    def _path(self, name: str) -> Path:
        return self.disk.folder / f"{self._prefix}{name}.pflash"

    def _payload(self, data: memoryview) -> memoryview:
        if len(data) < _HEADER.size or data[:8] != _MAGIC:
            raise ValueError("it is damaged, or not a pflash cache file")
        _, version, identity, checksum = _HEADER.unpack_from(data)
        if version != FORMAT_VERSION:
            raise ValueError(f"its format version is {version}, and this program reads version {FORMAT_VERSION}")
        if identity not in (self._identity, self._unweighted):
            raise ValueError("it belongs to another model or other settings")
        if hashlib.sha256(data[_HEADER.size :]).digest() != checksum:
            raise ValueError("it is damaged")
        return data[_HEADER.size :]
