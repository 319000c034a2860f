"""Turns a prompt's images into the embeddings that the target reads in their places."""

from collections.abc import Sequence

from pflash import _native
from pflash.engine.scheduler import Job
from pflash.models.tokenizer import Tokens
from pflash.models.vision.projector import Projector
from pflash.prompt.images import PlacedImage
from pflash.runtime.devices import Device


class Sight:
    """The plan has room for one image in the tower, and for the embeddings of one stretch of a prompt. So a job holds
    this while it has either."""

    def __init__(self, projector: Projector, device: Device) -> None:
        # On a card, a first image loads the kernels and sizes the scratch memory, so that no request waits for either.
        backend = device.backend
        self._tower = projector.after_largest_image(backend)[0] if device.is_gpu else projector.load(backend)
        self.reads_at_once = projector.is_two_way  # all of an image's embeddings must be in one pass
        self.encoded = 0

    def inserts(self, job: Job, images: Sequence[PlacedImage]) -> list[_native.Insert]:
        inserts = []
        for at, image in images:
            assert image.patches
            with job.aside():
                patches = image.patches()
            inserts += self._tower.encode(patches, at, job.pause_or_stop)
            self.encoded += 1
        return inserts


def images_within(images: Sequence[PlacedImage], tokens: Tokens, begin: int, end: int) -> list[PlacedImage]:
    """Those that have embeddings there."""
    return [it for it in images if (tokens[max(begin, it.at) : min(end, it.at + len(it.image.tokens))] < 0).any()]


def stretch_end(images: Sequence[PlacedImage], tokens: Tokens, begin: int, stop: int, end: int, chunk: int) -> int:
    """Where to stop on the way to `end`, in place of `stop`. No image is cut, and a stretch that has any is at most a
    chunk, or else one image."""
    within = images_within(images, tokens, begin, stop + 1)
    stop = min(stop, begin + chunk) if within else stop
    for at, image in within:
        if at < stop < at + len(image.tokens):
            return at if at > begin else min(end, at + len(image.tokens))
    return stop
