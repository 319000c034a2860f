"""A caught-up turn on real dense weights, and on a seeded hybrid that `transformers` also runs."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from luce_server.app import listening
from luce_server.assembly import open_service
from pflash.config.resolve import resolve_settings
from support.decoding import feed, load, state_of, worst_row_error
from support.prompts import conversation
from support.scripted import in_background
from support.servers import Endpoint

pytestmark = pytest.mark.long

TOLERANCE = 2e-2


class Watched(Endpoint):
    def __init__(self, model, **flags):
        given = {"port": "0", "threads": "1", "max_context": "4096", "catch_up": "off"} | flags
        self.service = open_service(str(model), resolve_settings(given))
        engine, self.prefilled = self.service.target.engine, []
        prefill = engine.prefill
        engine.prefill = lambda *given: self.prefilled.append(prefill(*given)) or self.prefilled[-1]


def second_turns(model, characters):
    """Of a server that caught up, of one that never compressed, and of one that read it cold in other chunks."""
    messages = conversation("user", f"{topics['execmodel'][:characters]}\n\nWhat is a block?")
    server = Watched(model, enabled="on", drafter=str(model), threshold="500", keep_ratio="0.3", catch_up="on")
    with in_background(listening(server.service)) as server.url:
        first = server.ask(messages, max_tokens=48, extra_body={"ignore_eos": True})
        server.await_status(lambda status: not status["catch_up"]["pending"])
        second = messages + conversation("assistant", first.choices[0].message.content, "user", "And a scope?")
        timings = server.ask(second, max_tokens=1).usage.timings
    assert (first.usage.timings["served_as"], timings["served_as"]) == ("shortened", "caught_up")
    assert timings["cached_prefix_tokens"] >= 0.95 * timings["effective_prompt_tokens"]
    results = [server.prefilled[-1]]
    for turns, flags in (([messages, second], {}), ([second], {"chunk": "200"})):
        plain = Watched(model, **flags)
        with in_background(listening(plain.service)) as plain.url:
            for turn in turns:
                plain.ask(turn, max_tokens=1)
        results.append(plain.prefilled[-1])
    caught_up, never, cold = results
    assert caught_up.prompt.tolist() == never.prompt.tolist()
    error, by_chunks = (worst_row_error(other.logits, never.logits) for other in (caught_up, cold))
    print(f"{caught_up.cached_tokens} of {len(caught_up.prompt)} cached; error {error:.1e}, by chunks {by_chunks:.1e}")
    assert error < TOLERANCE
    return caught_up


@pytest.mark.hub
def test_smollm2(smollm):
    second_turns(smollm("135M"), 5000)


def with_state_of(decoder, sequence, other):
    """Its own keys and values, and the other's recurrent state; or none."""
    (mixed := decoder.new_sequence()).start_restoring(sequence.length)
    for block in range(sequence.block_count - 1):
        sequence.read_block(block, 0, page := np.empty(sequence.block_bytes(block), np.uint8))
        mixed.write_block(block, 0, page)
    mixed.write_block(mixed.block_count - 1, 0, state_of(other) if other else np.zeros_like(state_of(sequence)))
    return mixed


def test_a_seeded_hybrid_whose_state_remembers_thousands_of_tokens(tmp_path, cpu):
    from support.seeded_models import remember_long, save_seeded_model  # importing PyTorch takes seconds

    model = save_seeded_model("qwen35", tmp_path, adjust=remember_long)
    caught_up = second_turns(model.gguf, 4800)
    tokens, wanted = caught_up.prompt, model.logits(caught_up.prompt)[-1]
    assert len(tokens) > 3500 and worst_row_error(caught_up.logits, wanted) < 1e-3

    # The comparison would notice a state that was lost, or was one pass old, 2,500 tokens before the end.
    decoder = load(model.gguf, cpu)
    feed(decoder, sequence := decoder.new_sequence(), tokens[:512])
    stale = sequence.fork()
    feed(decoder, sequence, tokens[512:1024])
    right, *wrong = (
        worst_row_error(feed(decoder, with_state_of(decoder, sequence, other), tokens[1024:])[-1], wanted)
        for other in (sequence, stale, None)
    )
    print(f"against transformers {right:.1e}; with a stale state {wrong[0]:.2f}, and with none {wrong[1]:.2f}")
    assert right < 1e-3 and min(wrong) > 2 * TOLERANCE
