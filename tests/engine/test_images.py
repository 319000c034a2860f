"""However a prompt with images is cut, cached or read ahead, the logits are those of one pass over all of it."""

import time
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from pflash import _native
from pflash.engine.read_ahead import Reading
from pflash.engine.sampling import Sampling
from pflash.engine.scheduler import Job
from pflash.models.model_file import ModelFile
from pflash.models.vision.projector import Projector
from pflash.prompt.image_reader import ImageReader
from pflash.prompt.images import PlacedImage
from pflash.prompt.sent_file import SentFile
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.disk import Disk
from support.decoding import PREFILL, CancelledAfter, engine_of, load, random_tokens, worst_row_error
from support.pictures import in_base64, noise

CLOSE = 0.01


class Case:
    """A model, and a prompt in which small and large images stand among text."""

    def __init__(self, paths, device):
        self.paths, self.device, model = paths, device, ModelFile(paths[0])
        projector = Projector(paths[1], model)
        sent = [
            SentFile.of(in_base64(noise(seed, *size))) for seed, size in enumerate([(64, 64), (256, 200), (64, 96)])
        ]
        images = ImageReader(projector, ChatTemplate.of(model)).read(sent, Cancellation())
        parts, self.images = [random_tokens(21, 256)], []
        for image, gap in zip(images, (0, 30, 12), strict=True):
            self.images.append(PlacedImage(sum(map(len, parts)), image))
            parts += [image.tokens, random_tokens(gap, 256, gap)]
        self.tokens = np.concatenate(parts).astype(np.int32)
        decoder, tower = load(paths[0], device), projector.load(device.backend)
        inserts = [insert for at, image in self.images for insert in tower.encode(image.patches(), at)]
        feed = _native.Feed(decoder.new_sequence(), self.tokens, 1, inserts=inserts)
        self._wanted = _native.Pass(decoder, [feed], PREFILL).finish().copy()

    def engine(self, disk=None, **flags):
        given = {"projector": self.paths[1], "chunk": 32, "max_context": 1024} | flags
        return engine_of(self.paths[0], self.device, disk, **given)

    def check(self, engine, cancellation=None):
        prefilled = engine.prefill(
            self.tokens, [len(self.tokens) - 3], 20, cancellation or Cancellation(), None, self.images
        )
        assert worst_row_error(prefilled.logits[None], self._wanted) < CLOSE
        return prefilled


@pytest.fixture(scope="module", params=["tiny-qwen35", "tiny-llama", "tiny-gemma4"])
def case(request, seeing, fastest):
    return Case(seeing(request.param), fastest)


@pytest.mark.parametrize("chunk", [32, 80, 512])
def test_any_chunk_encodes_each_image_once(case, chunk):
    case.check(engine := case.engine(chunk=chunk))
    assert engine.sight.encoded == 3


def test_an_image_whose_first_ids_are_anothers_gets_nothing_of_it(case):
    engine, (at, image) = case.engine(), case.images[1]
    first, tokens = at + int((image.tokens < 0).argmax()), case.tokens.copy()
    tokens[first + 2 : at + len(image.tokens)] -= tokens[first + 2 : at + len(image.tokens)] < 0
    engine.prefill(tokens, [len(tokens) - 3], 1, Cancellation(), None, case.images)
    assert case.check(engine).cached_tokens in (0, first)


@pytest.mark.long
def test_a_retry_after_the_client_left(case):
    engine = case.engine()
    for checks in range(2, 50, 9):
        engine.forget()
        with suppress(CancelledError):
            case.check(engine, CancelledAfter(checks))
        case.check(engine)


def test_a_restart_encodes_nothing_again(case, tmp_path):
    for encoded in (3, 0):
        disk = Disk(tmp_path, 10**9, 3600)
        case.check(engine := case.engine(disk, disk_least_tokens=1))
        disk.close(60)
        assert engine.sight.encoded == encoded


def read_ahead(engine, reading):
    while engine.ahead.step(reading, time.monotonic(), Cancellation()).left:
        pass


def test_reading_ahead_even_if_its_memory_is_taken(case, monkeypatch):
    engine, pauses, pause = case.engine(), count(1), Job.pause
    taken_at = (2, 5, 9, 17, 30)
    monkeypatch.setattr(
        Job, "pause", lambda *given: engine.ahead.give_way() if next(pauses) in taken_at else pause(*given)
    )
    read_ahead(engine, Reading(case.tokens[:-3], [len(case.tokens) - 3], case.images))
    encoded = engine.sight.encoded
    assert case.check(engine).cached_tokens == len(case.tokens) - 3 and engine.sight.encoded == encoded


def test_a_backlog_without_its_pixels_stops_before_them(case):
    read_ahead(engine := case.engine(chunk=16), Reading(case.tokens[:-3], []))
    assert case.check(engine).cached_tokens == 16


def test_guessing_changes_no_reply(case):
    def reply(**flags):
        prefilled = case.check(engine := case.engine(**flags))
        return list(engine.decode(prefilled, Sampling(temperature=0, repetition_penalty=1.2), 20, Cancellation()))

    assert reply() == reply(speculator="lookup") == reply(speculator="draft", draft=case.paths[0])
