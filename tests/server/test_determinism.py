"""A seeded request gives the same bytes on every repeat and launch."""

import pytest

from support.servers import running_server
from support.talks import document


def sampled(server, seed):
    """Log-probabilities are sent with all their digits, so they stand for the logits."""
    reply = server.client.completions.create(
        model="any", prompt=document(45), max_tokens=12, temperature=1, seed=seed, logprobs=5
    )
    assert reply.usage.prompt_tokens > 3 * 256 and reply.usage.prompt_tokens_details.cached_tokens == 0
    return reply.choices[0].text, reply.choices[0].logprobs.model_dump()


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_prompt_of_several_chunks_repeats_exactly(request, synthetic, device_name):
    if device_name != "cpu":
        request.getfixturevalue("gpu")
    flags = ["--target-device", device_name, "--chunk", 256, "--prefix-cache-slots", 0, "--max-ctx", 4096]
    with running_server(synthetic("tiny-qwen35", "q8_0"), *flags, "--threads", 1) as server:
        first, other_seed, again = (sampled(server, seed) for seed in (1, 2, 1))
    with running_server(synthetic("tiny-qwen35", "q8_0"), *flags, "--threads", 3, fresh=True) as server:
        relaunched = sampled(server, 1)
    assert first == again == relaunched != other_seed
