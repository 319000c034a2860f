"""From images in base64 to what a prompt needs of them. Every turn brings them again, so each is decoded only once."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
from cachetools import LRUCache

from pflash.errors import ContextOverflowError, RequestError
from pflash.models.tokenizer import Tokens
from pflash.models.vision.projector import Patches, Projector
from pflash.prompt.image_files import MOST_BYTES, ImageFile
from pflash.prompt.image_spacing import spacing_of
from pflash.prompt.images import Image
from pflash.prompt.sent_file import SentFile
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation

MOST_IMAGES, MOST_PIXELS_IN_ALL = 500, 1_200_000_000

_NO_IMAGE = (
    "is not a PNG, JPEG, WebP or GIF file in base64. The server fetches no URL, opens no path and stores no file, "
    "so send the image's own data"
)
_REMEMBERED_IMAGES, _REMEMBERED_PATCH_BYTES = 16_384, 256 << 20
_LARGE_PIXELS = 1 << 23

_Size = tuple[int, int]


class ImageReader:
    """Threads may share it."""

    def __init__(self, projector: Projector, template: ChatTemplate) -> None:
        self.marker, self._projector, self._identity = projector.marker, projector, projector.identity.encode()
        self._spacing, self.trims_text = spacing_of(template, projector.marker, projector.padding)
        self._sizes = LRUCache[bytes, _Size](_REMEMBERED_IMAGES)  # upright, of those that have decoded well
        self._patches = LRUCache[bytes, Patches](_REMEMBERED_PATCH_BYTES, lambda patches: patches.nbytes)
        self._under_way: dict[bytes, Future[Patches]] = {}
        self._places = {False: threading.Semaphore(4), True: threading.Semaphore(1)}  # by whether it is large
        self._lock, self._resizers = threading.Lock(), ThreadPoolExecutor(4, "images")
        self.decoded = 0

    def read(self, sent: Sequence[SentFile], cancellation: Cancellation) -> list[Image | str]:
        """For each, the image or what is wrong with it. None is decoded before all have been held to the limits."""
        if len(sent) > MOST_IMAGES:
            raise ContextOverflowError(f"there are {len(sent)} images, and the limit is {MOST_IMAGES}")
        found, pixels = list[tuple[bytes, SentFile, _Size | ImageFile] | str](), 0
        for it in sent:
            cancellation.check()
            try:
                found.append(known := self._look_at(it))
            except RequestError as error:
                found.append(str(error))
                continue
            pixels += known[2].pixels if isinstance(known[2], ImageFile) else known[2][0] * known[2][1]
            if pixels > MOST_PIXELS_IN_ALL:
                raise ContextOverflowError(f"the images are over the limit of {MOST_PIXELS_IN_ALL:,} pixels in all")
        return [it if isinstance(it, str) else self._image(*it, cancellation) for it in found]

    def forget(self) -> None:
        with self._lock:
            self._sizes.clear()
            self._patches.clear()

    def _look_at(self, sent: SentFile) -> tuple[bytes, SentFile, _Size | ImageFile]:
        if not sent.image_type:
            raise RequestError(_NO_IMAGE)
        digest, characters = hashlib.sha256(), 0
        for piece in sent.pieces():
            if (characters := characters + len(piece)) * 3 // 4 > MOST_BYTES:
                raise RequestError(f"is over the limit of {MOST_BYTES >> 20} MiB for an image")
            digest.update(piece)
        with self._lock:
            size = self._sizes.get(key := digest.digest())
        return key, sent, size or ImageFile(sent.data())

    def _image(self, key: bytes, sent: SentFile, known: _Size | ImageFile, cancellation: Cancellation) -> Image | str:
        cancellation.check()
        try:
            size = self._decode(key, known)[0] if isinstance(known, ImageFile) else known
        except RequestError as error:
            return str(error)
        return Image(self._tokens(key, size), self._spacing, partial(self._patches_of, key, sent))

    def _tokens(self, key: bytes, size: _Size) -> Tokens:
        layout = self._projector.layout(*size)
        tokens = layout.tokens.copy()
        digest = hashlib.shake_256(key + self._identity).digest(4 * len(tokens))
        hashed = np.frombuffer(digest, "<i4") | np.int32(-(2**31))
        for run in layout.runs:
            tokens[run.offset : run.offset + run.count] = hashed[run.offset : run.offset + run.count]
        return tokens

    def _patches_of(self, key: bytes, sent: SentFile) -> Patches:
        with self._lock:
            patches, under_way = self._patches.get(key), self._under_way.get(key)
        try:
            return patches or (under_way or self._decode(key, ImageFile(sent.data()))[1]).result()
        except RequestError as error:
            raise RequestError(f"an image {error}") from None

    def _decode(self, key: bytes, file: ImageFile) -> tuple[_Size, Future[Patches]]:
        """The request goes on while it is resized. Only a few pictures are in memory at their own size."""
        place = self._places[file.pixels > _LARGE_PIXELS]

        def keep(resizing: Future[Patches]) -> None:
            place.release()
            with self._lock:
                self._under_way.pop(key, None)
                if not resizing.exception() and resizing.result().nbytes <= _REMEMBERED_PATCH_BYTES:
                    self._patches[key] = resizing.result()

        place.acquire()
        try:
            picture = file.decode()
            resizing = self._resizers.submit(self._projector.patches, picture)
        except BaseException:
            place.release()
            raise
        with self._lock:
            self._sizes[key], self._under_way[key], self.decoded = picture.size, resizing, self.decoded + 1
        resizing.add_done_callback(keep)
        return picture.size, resizing
