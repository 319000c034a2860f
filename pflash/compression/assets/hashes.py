"""SHA-256 of large files, computed once."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path


def file_sha256(path: Path, cache_dir: Path | None = None) -> str:
    """Remembered under `cache_dir` for as long as the file's place, size and times stay the same."""
    status = path.stat()
    identity = repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo = cache_dir and cache_dir / "hashes-v1" / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if memo and re.fullmatch(r"[0-9a-f]{64}", known := memo.read_text()):
            return known

    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    with suppress(OSError):  # a read-only cache only costs time
        if memo:
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest.hexdigest())
    return digest.hexdigest()
