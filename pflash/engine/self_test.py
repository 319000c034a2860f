"""Compares a device's kernels with their plain twins, since we cannot try every card ourselves, and tries
which products are faster there."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from pflash import _native
from pflash.config.settings import Settings
from pflash.errors import ModelError
from pflash.models.fp8 import Fp8
from pflash.runtime.devices import Device

log = logging.getLogger(__name__)

_INTEGERS_SHARE = 0.85  # of the time of F16, under which their rounding is worth it
_ROUNDS = 5  # all of which they must win, since another program on the card can spoil one


def self_test(
    device: Device, is_short: bool, with_fp8: bool = True, with_experts: bool = True, with_integers: bool = True
) -> int:
    """Returns how many comparisons were made."""
    passed, failures = _native.self_test(device.backend, is_short, with_fp8, with_experts, with_integers)
    if failures:
        raise ModelError(
            f"{device.backend.description} gives wrong results in {len(failures)} of {passed + len(failures)} "
            f"comparisons with the CPU, so it will not be used: {'; '.join(failures)}"
        )
    return passed


def proven_products(description: str, settings: Settings, with_experts: bool) -> str | None:
    """The products that were chosen for the card, if it has passed."""
    with suppress(OSError):
        products = _record(description, settings, with_experts).read_text(errors="replace")
        return products if products in ("int8", "f16") else None
    return None


def prove(device: Device, settings: Settings, with_experts: bool) -> str:
    """The short test, whose success is remembered for this card, this build and these kernels."""
    description, products = device.backend.description, "f16"
    passed = self_test(device, True, Fp8.of(settings).is_used, with_experts, with_integers=False)
    if _chooses_integers(device.backend, settings.int8_prefill):
        try:
            passed += self_test(device, True, with_fp8=False, with_experts=False)
            products = "int8"
        except ModelError as error:
            if settings.int8_prefill == "on":
                raise
            log.warning("long prefills stay with F16, because in integers %s", error)
    log.info("first launch on %s: %d kernel comparisons passed; long prefills use %s", description, passed, products)
    record = _record(description, settings, with_experts)
    with suppress(OSError):  # then the next launch tests again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(products)
    return products


def _chooses_integers(backend: _native.Backend, wish: str) -> bool:
    if wish != "auto":
        return wish == "on"

    def seconds(in_integers: bool) -> float:
        backend.prefer_integers(in_integers)
        return backend.time_long_product()

    return all(_INTEGERS_SHARE * seconds(False) > seconds(True) for _ in range(_ROUNDS))


def _record(description: str, settings: Settings, with_experts: bool) -> Path:
    build = Path(_native.__file__).stat()
    tested = f"{settings.gpu_kernels} {settings.int8_prefill} {Fp8.of(settings).is_used} {with_experts}"
    identity = f"{description} {tested} {build.st_size} {build.st_mtime_ns}"
    return settings.cache_dir / "self-tests-v2" / hashlib.sha256(identity.encode()).hexdigest()[:16]
