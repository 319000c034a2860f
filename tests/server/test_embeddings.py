import numpy as np
import ollama
import openai
import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import constants

from pflash.errors import ModelError
from pflash.models.encoder.encoder import Encoder
from pflash.models.encoder.file import EncoderFile
from pflash.models.hub import download_checkpoint
from pflash_tools.synth import ENCODER_PRESETS, synthesize
from support.scripted import scripted_server
from support.texts import numbered_lines

TEXTS = ["The rent is due on Monday.", "", "Wo liegt der Schlüssel? 鍵", numbered_lines(40)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "tiny.gguf"
    synthesize(ENCODER_PRESETS["tiny-encoder"], path, GGMLQuantizationType.F16)
    return path


@pytest.fixture(scope="module")
def server(scripted, path):
    return scripted(encoder=path)


@pytest.fixture
def wanted(path, cpu):
    return unit(Encoder(EncoderFile(path), cpu).embed(TEXTS))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embedded(server, texts, **fields):
    return np.array([it.embedding for it in server.client.embeddings.create(model="any", input=texts, **fields).data])


def test_every_client_gets_the_same_vectors(server, scripted, path, wanted):
    lenient = openai.OpenAI(base_url=server.url, api_key="unused")  # it asks for base64, and here leaves out /v1
    client = ollama.Client(server.url)
    for vectors in (
        embedded(server, TEXTS, encoding_format="float", dimensions=64),
        embedded(scripted(compresses=True, encoder=path), TEXTS, encoding_format="float"),
        [it.embedding for it in lenient.embeddings.create(model="any", input=TEXTS).data],
        client.embed("any", TEXTS).embeddings,
        [it["embedding"][0] for it in server.send("/embedding", {"content": TEXTS})[1]],
    ):
        np.testing.assert_allclose(vectors, wanted, atol=1e-6)
    np.testing.assert_allclose(client.embeddings("any", TEXTS[0]).embedding, wanted[0], atol=1e-6)
    assert client.embed("any").embeddings == []


def test_a_long_text_is_read_to_its_end(server):
    first, second = embedded(server, [TEXTS[3] + " yes", TEXTS[3] + " not"], encoding_format="float")
    usage = server.send("/v1/embeddings", {"input": TEXTS[3]})[1]["usage"]
    assert not np.allclose(first, second) and usage["prompt_tokens"] == usage["total_tokens"] > 3 * 128


def test_half_a_character_is_mended(server):
    replies = [server.send("/v1/rerank", {"query": "a", "documents": [it]}) for it in ("b\ud83d", "b\ufffd")]
    assert replies[0] == replies[1] and replies[0][0] == 200


def test_reranking_in_each_form(server, wanted):
    query, documents, scores = TEXTS[2], TEXTS[:3], (1 + wanted[:3] @ wanted[2]) / 2
    order = np.argsort(-scores).tolist()
    # As Open WebUI sends it.
    results = server.send("/v1/rerank", {"model": "m", "query": query, "documents": documents, "top_n": 3})[1][
        "results"
    ]
    assert [(it["index"], it["document"]["text"]) for it in results] == [(at, documents[at]) for at in order]
    assert [it["relevance_score"] for it in results] == pytest.approx(scores[order], abs=1e-6)
    body = {"query": query, "documents": [{"text": it} for it in documents], "top_n": 1, "return_documents": False}
    assert server.send("/rerank", body)[1]["results"] == [{"index": 2, "relevance_score": pytest.approx(1)}]
    listed = server.send("/v1/rerank", {"query": query, "texts": documents, "return_text": True})[1]
    assert listed == [{"index": it["index"], "score": it["relevance_score"]} | it["document"] for it in results]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "from 1 to 2048 texts, not 0"),
        ("embeddings", {"input": ["a"] * 2049}, "not 2049"),
        ("embeddings", {"input": ["a" * 2_000_001] * 2}, "limit of 4000000 characters"),
        ("embeddings", {"input": [[1, 2]]}, "not token ids"),
        ("embeddings", {"input": "a", "dimensions": 32}, "dimensions must be 64"),
        ("rerank", {"query": "a"}, "documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
    ],
)
def test_a_bad_request_is_told_why(server, route, body, message):
    status, reply = server.send(f"/v1/{route}", body)
    assert status == 400 and message in reply["error"]["message"]


def test_without_an_encoder(synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for flags, wanted, message in (({"encoder": "off"}, 501, "encoder off"), ({"cache_dir": tmp_path}, 503, "granite")):
        with scripted_server(synthetic("tiny-llama"), **flags) as server:
            status, reply = server.send("/v1/embeddings", {"input": "a"})
            assert status == wanted and message in reply["error"]["message"]
    with pytest.raises(ModelError, match="not found"), scripted_server(synthetic("tiny-llama"), encoder=tmp_path / "a"):
        pass


@pytest.mark.hub
def test_the_default_encoder_gives_sentence_transformers_vectors_and_finds_a_buried_answer(scripted):
    from support.text_encoders import Reference  # only this test needs PyTorch

    server, texts = scripted(), [TEXTS[0], TEXTS[2]]
    ours = embedded(server, texts, encoding_format="float")
    served = server.service.encoder
    theirs = Reference(download_checkpoint(served.name), served.encoder.model.file.path, first_token_only=True)
    assert ((ours * unit(theirs.embed(texts))).sum(1) > 0.999).all()
    filler = "The committee approved the minutes of its last meeting without any changes. " * 40
    documents = [
        filler,
        "The office closes early on Fridays.",
        f"{filler}{'The tenant pays the rent on the first of each month. ' * 6}{filler}",
    ]
    results = server.send("/v1/rerank", {"query": "Wann ist die Miete fällig?", "documents": documents})[1]["results"]
    assert results[0]["index"] == 2
