"""SHA-256 of large files."""

import hashlib
from pathlib import Path

from pflash.runtime.remembered import remembered_hash


def file_sha256(path: Path, cache_dir: Path | None = None) -> str:
    def compute() -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
        return digest.hexdigest()

    return remembered_hash(path, path.stat(), cache_dir and cache_dir / "hashes-v1", compute)
