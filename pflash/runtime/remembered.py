"""Hashes of large files, computed once."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def remembered_hash(path: Path, status: os.stat_result, folder: Path | None, compute: Callable[[], str]) -> str:
    """Kept in `folder` for as long as the file's place, size and times stay the same."""
    identity = repr((path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo = folder and folder / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if memo and re.fullmatch(r"[0-9a-f]{64}", known := memo.read_text()):
            return known

    digest = compute()
    with suppress(OSError):  # a read-only cache only costs time
        if memo:
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest
