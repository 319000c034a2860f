"""The reranker: its file, with any drafter's assets, and what it finds with real weights."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from pflash import Compressor
from pflash.compression.assets.asset_file import RERANKER, AssetContents
from pflash.compression.assets.ranker import RERANKER_FEATURES, read_ranker
from pflash.compression.assets.reranker import BUNDLED, Reranker, read_reranker, reranker_path
from pflash.compression.assets.writing import reranker_contents, write_asset
from pflash.errors import ModelError, SettingsError
from pflash.models.encoder.file import EncoderFile
from pflash.prompt.prompt import Span
from pflash_tools.corpus.library import library_sets
from pflash_tools.synth import ENCODER_PRESETS, synthesize
from support.launches import recorded
from support.prompts import by_default, conversation
from support.talks import document

FACT = "Gudrun's spaniel answers to Biscuit, and sleeps beside the stove."


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "tiny.gguf"
    synthesize(ENCODER_PRESETS["tiny-encoder"], path, GGMLQuantizationType.F16)
    return EncoderFile(path)


def written(path, encoder, changes=None):
    """The bundled networks, for that encoder."""
    reranker = Reranker(read_ranker(AssetContents(BUNDLED, RERANKER), RERANKER_FEATURES), 0.3, 0.6)
    write_asset(path, RERANKER, None, reranker_contents(reranker, encoder.fingerprint) | (changes or {}))
    return path


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"encoder": "0123"}, "encoder must be the encoder's fingerprint"),
        ({"schema": "pflash_reranker_v2"}, "schema must be 'pflash_reranker_v1'"),
        ({"answer_cosine": 0.2}, "answer_cosine must be above chance_cosine"),
        ({"ranker.first.fc1.weight": np.zeros((24, 18), np.float32)}, "fc1.weight has shape"),
    ],
)
def test_a_wrong_file_is_refused_by_its_key(encoder, tmp_path, changes, problem):
    with pytest.raises(ModelError, match=problem):
        read_reranker(written(tmp_path / "reranker.gguf", encoder, changes), encoder)


def test_the_bundled_one_is_not_used_with_another_encoder(encoder, caplog, tmp_path):
    settings = replace(by_default(), safeguards=True)
    with caplog.at_level(logging.WARNING):
        assert reranker_path(encoder, settings) is None
    assert "for another encoder" in caplog.text
    with pytest.raises(SettingsError, match="needs an encoder"):
        reranker_path(None, replace(settings, reranker_file=tmp_path / "reranker.gguf"))


@pytest.mark.setting("reranker_file")
@pytest.mark.parametrize("kinds", [(), ("head",), ("head", "segment", "request")])
def test_it_finds_the_evidence_whatever_attention_comes_from(launch, assets, encoder, tmp_path, kinds):
    """The drafter is random, and the assets have Lucebox's schemas."""
    files = {name: path for kind in kinds for name, path in assets.write(kind).items()}
    files |= {"PFLASH_ENCODER": str(encoder.file.path), "PFLASH_SELECT_CHUNK_SIZE": "64"}
    files["PFLASH_RERANKER_GGUF"] = str(written(tmp_path / "reranker.gguf", encoder))
    text = f"{document(6)}\n\n{FACT}\n\n{document(6, 'thing')}\n\nWhere does Gudrun's spaniel sleep?"
    record = launch.start(**files, PFLASH_SELECT_QUERY_TOKENS="32").send(("user", text))
    prompt, scores = launch.prepared.scored[0], record["replay"]["scores"]
    evidence = [prompt.text_of(prompt.byte_span(Span(*rows))) for rows in scores["evidence"]]
    assert any(b"spaniel" in it for it in evidence) and scores["is_confident"]
    if "segment" not in kinds:  # a random probe's segments are too long to be mentions
        assert [b"spaniel" in prompt.text_of(prompt.byte_span(Span(*it))) for it in scores["mentions"]] == [True]
    assert recorded(record, "mass").sum() == pytest.approx(1)


@pytest.mark.hub
@pytest.mark.parametrize("size", ["135M", pytest.param("360M", marks=pytest.mark.long)])
def test_evidence_in_other_words_and_languages_is_kept_and_without_any_all_is(smollm, safeguarded, size):
    parts = [question.passages[0].text for question in library_sets(1)[1].questions[:16]]
    parts[9] = parts[9].replace(". ", ". The landlord wants nine hundred euros each month for the flat. ", 1)
    compressor = Compressor(smollm(size))

    def served(question):
        result = compressor.compress(conversation("user", "\n\n".join([*parts, question])), threshold=0)
        return result["messages"][0]["content"], result["served_tokens"] / result["prompt_tokens"]

    for question in ("How much is the rent?", "Wie hoch ist die Miete?", "房租是多少？"):
        text, share = served(question)
        assert "nine hundred euros" in text and share < 0.7, question
    assert served("Who won the marathon in the rain?")[1] == 1
