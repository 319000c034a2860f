"""Appending to traces and other outputs. They hold what prompts said, so only their owner can read them."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


def append(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)


def append_or_log(path: Path, data: bytes) -> None:
    try:
        append(path, data)
    except OSError as error:
        log.warning("could not write to %s: %s", path, error.strerror)


def json_line(record: object) -> bytes:
    """Numbers that are not finite become null."""
    return json.dumps(_finite(record), separators=(",", ":")).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
