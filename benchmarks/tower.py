"""Times each step between a 1920x1080 screenshot's file and its embeddings.

python benchmarks/tower.py MODEL.gguf PROJECTOR.gguf [DEVICE]
"""

import base64
import io
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from PIL import Image
from screenshot import screenshot

from pflash import _native
from pflash.models.model_file import ModelFile
from pflash.models.vision.projector import Projector
from pflash.runtime.devices import open_device

T = TypeVar("T")
_RUNS = 9


def timed(name: str, step: Callable[[], T]) -> T:
    seconds = []
    for _ in range(_RUNS):
        start = time.perf_counter()
        result = step()
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {1000 * statistics.median(seconds):.1f} ms")
    return result


def main(model: str, projector_path: str, device: str = "cuda") -> None:
    projector, backend = Projector(Path(projector_path), ModelFile(Path(model))), open_device(device).backend
    tower, last = projector.load(backend), _native.Embeddings(backend, [[0]])
    file = base64.b64decode(screenshot(0, "PNG").partition(",")[2])

    def decoded() -> Image.Image:
        image = Image.open(io.BytesIO(file))
        image.load()
        return image

    image = timed(f"decoding {len(file):,} bytes", decoded)
    patches = timed("resizing", lambda: projector.patches(image))
    # Reading anything waits for the device.
    timed(f"the tower, for {len(patches.layout.tokens):,} tokens", lambda: (tower.encode(patches, 0), last.read()))


if __name__ == "__main__":
    main(*sys.argv[1:])
