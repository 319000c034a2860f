"""Opens the device that a setting names."""

import os
import shutil
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

from pflash import _native
from pflash.errors import ModelError

_REBUILD = (
    "install the CUDA toolkit, then run "
    "`PFLASH_BACKEND=cuda pip install --force-reinstall --no-deps --no-cache-dir -v .` in the source folder"
)


@dataclass(frozen=True)
class Device:
    backend: _native.Backend
    is_gpu: bool
    lock: threading.Lock = field(default_factory=threading.Lock)  # a back end serves one thread at a time

    @property
    def chunk_tokens(self) -> int:
        """A GPU expands every matrix once per chunk, so it wants few chunks; a CPU wants them to stay in cache."""
        return 8192 if self.is_gpu else 512


def open_device(name: str, threads: int | None = None) -> Device:
    kind, _, index = name.partition(":")
    if kind == "auto":
        kind = _native.GPU_BACKEND or _unused_gpu() or "cpu"
    if kind == "cpu":
        return Device(_native.open_cpu(threads or physical_cores(), _native.cpu_kernel_sets()[0]), is_gpu=False)
    if kind == "hip":
        raise ModelError("this version cannot use AMD GPUs; pass --target-device cpu to run on the CPU")
    if _native.GPU_BACKEND is None:
        found = "an NVIDIA GPU was found" if name.startswith("auto") else f"{name} was asked for"
        raise ModelError(
            f"{found}, but this is a CPU-only build. To rebuild for the GPU, {_REBUILD}. "
            "To run on the CPU, pass --target-device cpu"
        )
    try:
        return Device(_native.open_gpu(int(index or 0)), is_gpu=True)
    except _native.NativeError as error:
        raise ModelError(f"{error}. To run on the CPU, pass --target-device cpu") from None


def physical_cores() -> int:
    """Of those that this process may use. Two threads on one core only slow each other's matrix products."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text() for cpu in allowed})
    except OSError:
        return len(allowed)


def _unused_gpu() -> str | None:
    """The vendor of a GPU that a CPU-only build would leave idle."""
    if program := shutil.which("nvidia-smi"):
        try:
            listing = subprocess.run([program, "-L"], capture_output=True, timeout=20, check=False)
            if listing.returncode == 0 and listing.stdout.strip():
                return "cuda"
        except (OSError, subprocess.TimeoutExpired):
            pass  # the device files below still tell
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return "cuda"
    return "hip" if Path("/dev/kfd").exists() else None
