"""The main job on real weights, with the command from the README."""

from pydoc_data.topics import topics

import pytest

from pflash.models.model_file import ModelFile
from support.servers import running_server

pytestmark = pytest.mark.hub

FACTS = [
    ("The access code for the north gate is 48213.", "What is the access code for the north gate?", "48213"),
    ("The secret password is marmalade.", "What is the secret password?", "marmalade"),
    ("Dr. Okafor keeps the spare key inside a blue teapot.", "Where does Dr. Okafor keep the spare key?", "teapot"),
]
DEPTHS = [0, 0.17, 0.35, 0.5, 0.68, 0.85, 1]


@pytest.fixture(scope="module")
def server(smollm):
    with running_server(smollm("360M"), "--pflash", "on", "--prefill-skip-park") as running:
        yield running


@pytest.fixture(scope="module")
def paragraphs(smollm):
    text = "\n\n".join(
        " ".join(paragraph.split()) for paragraph in topics["execmodel"].split("\n\n") + topics["types"].split("\n\n")
    )
    _, offsets = ModelFile(smollm("360M")).tokenizer.encode(text)
    return text.encode()[: offsets[6000]].decode(errors="ignore").split("\n\n")


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_fact_at_any_depth_is_answered_from_a_fraction_of_the_tokens(server, paragraphs, depth):
    fact, question, answer = FACTS[DEPTHS.index(depth) % len(FACTS)]
    at = round(depth * len(paragraphs))
    reply = server.ask("\n\n".join([*paragraphs[:at], fact, *paragraphs[at:], question]), max_tokens=32)
    assert answer in reply.choices[0].message.content
    assert reply.usage.prompt_tokens > 6000
    assert reply.usage.timings["effective_prompt_tokens"] <= 0.4 * reply.usage.prompt_tokens
