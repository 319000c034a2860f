"""Compares a device's kernels with their plain twins, since we cannot try every card ourselves."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from pflash import _native
from pflash.errors import ModelError
from pflash.models.devices import Device

log = logging.getLogger(__name__)


def self_test(device: Device, is_short: bool) -> int:
    """Returns how many comparisons were made."""
    passed, failures = _native.self_test(device.backend, is_short)
    if failures:
        raise ModelError(
            f"{device.backend.description} gives wrong results in {len(failures)} of {passed + len(failures)} "
            f"comparisons with the CPU, so it will not be used: {'; '.join(failures)}"
        )
    return passed


def is_proven(description: str, kernels: str, cache_dir: Path) -> bool:
    return _record(description, kernels, cache_dir).exists()


def prove(device: Device, kernels: str, cache_dir: Path) -> None:
    """The short test, whose success is remembered for this card and this build."""
    description = device.backend.description
    log.info("first launch on %s: %d kernel comparisons passed", description, self_test(device, is_short=True))
    record = _record(description, kernels, cache_dir)
    with suppress(OSError):  # then the next launch tests again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def _record(description: str, kernels: str, cache_dir: Path) -> Path:
    build = Path(_native.__file__).stat()
    identity = f"{description} {kernels} {build.st_size} {build.st_mtime_ns}"
    return cache_dir / "self-tests-v1" / hashlib.sha256(identity.encode()).hexdigest()[:16]
