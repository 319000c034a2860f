"""The encoder in a launch: who gets it, its cache, its turns on the device and its memory."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import constants

from luce_server.launch import Launch
from pflash.compression.assets.finding_encoder import find_encoder
from pflash.compression.judging.classifier import bundled_classifier
from pflash.compression.scoring.embedder import Embedder
from pflash.config.resolve import resolve_settings
from pflash.engine.scheduler import Scheduler
from pflash.errors import ModelError
from pflash.models.encoder.encoder import Encoder
from pflash.models.encoder.file import EncoderFile
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.memory import peaks_by_use
from pflash_tools.synth import ENCODER_PRESETS, PRESETS, synthesize
from support.adapters import seeded_adapter
from support.gguf_editing import header_only
from support.scripted import scripted_server
from support.talks import document
from support.texts import numbered_lines

LINES = numbered_lines(60).splitlines()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "tiny.gguf"
    synthesize(ENCODER_PRESETS["tiny-encoder"], path, GGMLQuantizationType.F16)
    return path


@pytest.fixture
def encoder(path, cpu, monkeypatch):
    """It lists the texts that it reads."""
    model = EncoderFile(path)
    encoder = Encoder(model.with_adapter(seeded_adapter(model)), cpu)
    cut, encoder.texts = encoder.cut, []
    monkeypatch.setattr(encoder, "cut", lambda texts: encoder.texts.extend(texts) or cut(texts))
    return encoder


def test_a_text_is_read_once_while_it_is_recent(encoder):
    wanted, embedder = encoder.embed(LINES), Embedder(encoder, remembered_bytes=6000)  # about ten of these
    encoder.texts.clear()
    with Scheduler().job() as job:
        assert np.array_equal(embedder.embed(LINES[:5] * 2, job), np.tile(wanted[:5], (2, 1)))
        for index in range(5, len(LINES)):
            assert np.array_equal(embedder.embed([LINES[index], LINES[0]], job), wanted[[index, 0]])
        assert encoder.texts == LINES
        assert np.array_equal(embedder.embed(LINES, job), wanted)  # more than it can hold
        assert embedder.embed([], job).shape == (0, 64)
        assert not np.array_equal(embedder.embed(LINES[-1:], job, adapted=True), wanted[-1:])
    assert 45 < len(encoder.texts) - len(LINES) < 55


def test_it_gives_way_between_passes_and_stops_when_cancelled(encoder, monkeypatch):
    cancellation, pauses = Cancellation(), []
    with Scheduler().job(cancellation=cancellation) as job, pytest.raises(CancelledError):
        monkeypatch.setattr(job, "pause", lambda: pauses.append(0) or (len(pauses) == 3 and cancellation.set()))
        Embedder(encoder).embed(LINES, job)
    assert len(pauses) == 3


@pytest.mark.setting("encoder")
def test_who_gets_an_encoder(path, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    caplog.set_level(logging.INFO)

    def found(**variables):
        caplog.clear()
        variables["PFLASH_CACHE_DIR"] = str(tmp_path)
        return find_encoder(resolve_settings({}, drafter="a file.gguf", environment=variables))

    assert found(PFLASH_ENCODER=str(path)).shape.width == 64 and "trained for another encoder" in caplog.text
    assert found(PFLASH_ENCODER="off") is None and "served whole" in caplog.text
    assert found(PFLASH_SAFEGUARDS="0") is None and "served whole" not in caplog.text
    assert found() is None and caplog.records[-1].levelname == "WARNING"
    assert all(words in caplog.text for words in ("granite-embedding", "served whole", "--prefill-encoder"))
    with pytest.raises(ModelError, match="not found"):
        found(PFLASH_ENCODER=str(tmp_path / "missing.gguf"))


def test_a_server_embeds_within_the_planned_memory_while_its_drafter_is_unloaded(path, synthetic, cpu, monkeypatch):
    model = EncoderFile(path)
    judge = replace(bundled_classifier(), encoder=model.fingerprint, adapter=seeded_adapter(model))
    judge = replace(judge, output_weight=judge.output_weight[:, : model.shape.width])
    monkeypatch.setattr("pflash.compression.judging.judge.bundled_classifier", lambda: judge)
    monkeypatch.setattr("pflash.compression.assets.finding_encoder.bundled_classifier", lambda: judge)
    flags = {"encoder": path, "residency": "request-scoped", "threshold": 100, "max_raw_tokens": 2048}
    with scripted_server(synthetic("tiny-llama"), True, **flags) as server:
        service = server.service
        backend, planned = service.devices["drafter"].backend, service.plan.peaks["drafter"]
        vectors = service._scorer.embed(["", *LINES], Cancellation())
        assert service.plan.devices["cpu"].lines["encoder"] > path.stat().st_size
        assert server.ask(document(30) + "\nWhich?", max_tokens=1).usage.timings["pflash"]["drafter_input_tokens"]
        real = peaks_by_use(backend)
    assert np.array_equal(vectors[1:], Encoder(model.with_adapter(judge.adapter), cpu).embed(LINES, adapted=True))
    assert real["weights"] == planned["weights"] and real["workspace"] <= planned["workspace"]


def test_the_encoder_is_not_counted_as_leaving_when_the_target_comes_back(path, tmp_path):
    target = header_only(tmp_path / "target.gguf", PRESETS["qwen3.8-27b"], GGMLQuantizationType.IQ4_XS)
    drafter = header_only(tmp_path / "drafter.gguf", PRESETS["qwen3.5-0.8b"], GGMLQuantizationType.BF16)
    settings = resolve_settings({"device": "cuda", "memory_limit": "17", "encoder": str(path)}, drafter=str(drafter))
    plan = Launch.of(str(target), settings).plan()
    card = plan.devices["cuda:0"]
    assert plan.choices.parks and card.shared == card.lines["drafter"] + card.lines["sessions"]
    assert plan.limits["target"] == card.capacity - card.lines["runtime"] - card.lines["encoder"]
