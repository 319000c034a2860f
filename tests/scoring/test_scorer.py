"""The native head against the formula, worked out in PyTorch from `transformers`' hidden states."""

import numpy as np
import pytest
import torch

from pflash.cancellation import Cancellation, CancelledError
from pflash.errors import CompressionError
from pflash.models.gguf_file import StoredTensor
from pflash.models.model_file import ModelFile
from pflash.prompt.prompt import Prompt, Rendering, Span
from pflash.scoring.heads import HeadSpec, choose_head
from pflash.scoring.query import Query, QueryWindow
from pflash.scoring.scorer import Scorer
from support.decoding import random_tokens
from support.gguf_editing import rewrite
from support.prompts import self_configured, with_drafter


def score(scorer, tokens, query, cancellation=None):
    prompt = Prompt(Rendering(b"", (), ()), tokens.astype(np.int32), np.zeros(len(tokens) + 1, np.int64))
    return scorer.score(prompt, query, np.zeros(len(tokens), bool), cancellation or Cancellation()).mass


@torch.no_grad()
def queries_and_keys(model, tokens, taps):
    """Both are [head, token, size], with each query head's own key head."""
    hidden = model.reference(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
    pairs = []
    for block, heads in taps.items():
        layer = model.reference.model.layers[block]
        attention, normed = layer.self_attn, layer.input_layernorm(hidden[block][0])
        queries = attention.q_proj(normed).view(len(tokens), 4, -1)[..., : attention.head_dim]
        keys = attention.k_proj(normed).view(len(tokens), 2, -1)
        if hasattr(attention, "q_norm"):
            queries, keys = attention.q_norm(queries), attention.k_norm(keys)
        pairs += [(queries[:, head], keys[:, head // 2]) for head in heads]
    return tuple(torch.stack(side).double() for side in zip(*pairs, strict=True))


def mass(queries, keys, hidden_keys):
    logits = queries @ keys.mT / keys.shape[-1] ** 0.5
    logits[..., hidden_keys] = -torch.inf
    return logits.softmax(-1).mean((0, 1)).numpy()


@pytest.mark.parametrize("open_suffix", [False, True])
@pytest.mark.parametrize(("name", "taps"), [("qwen35", {3: (0, 1, 2, 3)}), ("qwen2", {1: (3,), 2: (0, 2)})])
def test_whole_prompt_mass_follows_the_formula(seeded, device, name, taps, open_suffix):
    model, tokens = seeded(name), random_tokens(560)
    query = Query((QueryWindow(Span(480, 550), 1), QueryWindow(Span(100, 103), 0.5)), (), open_suffix)
    scores = score(Scorer(ModelFile(model.gguf), device, HeadSpec(taps, False)), tokens, query)

    queries, keys = queries_and_keys(model, tokens, taps)
    closed = list(range(480, 550 if open_suffix else 560))
    wanted = (
        mass(queries[:, 480:550], keys, closed) + 0.5 * mass(queries[:, 100:103], keys, [*closed, 100, 101, 102])
    ) / 1.5
    np.testing.assert_allclose(scores, wanted, rtol=2e-2)
    assert scores.sum() == pytest.approx(1, abs=1e-4)


def test_windows_are_read_apart_behind_the_first_token(seeded, device):
    model, tokens, taps = seeded("llama"), random_tokens(1100), {1: (0, 3), 2: (2,)}
    query = Query((QueryWindow(Span(1095, 1100), 1, lead_in=15),), (), False)
    scores = score(Scorer(ModelFile(model.gguf), device, HeadSpec(taps, True, sharpness=1.5)), tokens, query)

    _, first_keys = queries_and_keys(model, tokens[:1024], taps)
    _, second_keys = queries_and_keys(model, [tokens[0], *tokens[1008:]], taps)
    queries, _ = queries_and_keys(model, [tokens[0], *tokens[1080:]], taps)
    wanted = mass(queries[:, -5:], torch.cat([first_keys, second_keys[:, 17:]], 1), list(range(1095, 1100)))
    np.testing.assert_allclose(scores, wanted**1.5 / (wanted**1.5).sum(), rtol=2e-2)


LAST_OF_300 = Query((QueryWindow(Span(299, 300), 1, lead_in=8),), (), False)


def test_a_whole_prompt_head_uses_windows_past_the_drafters_context(seeded, cpu, tmp_path):
    short = ModelFile(rewrite(seeded("llama").gguf, tmp_path / "short.gguf", {"llama.context_length": 128}))
    whole, windowed = (
        score(Scorer(short, cpu, HeadSpec({1: (0,)}, in_windows)), random_tokens(300), LAST_OF_300)
        for in_windows in (False, True)
    )
    np.testing.assert_array_equal(whole, windowed)


@pytest.mark.parametrize(("poisoned", "fails"), [("blk.0.ffn_norm.weight", True), ("blk.3.ffn_norm.weight", False)])
def test_only_blocks_before_the_tap_can_spoil_the_scores(synthetic, device, tmp_path, poisoned, fails):
    nan = StoredTensor.from_floats(np.full(256, np.nan))
    drafter = ModelFile(rewrite(synthetic("tiny-llama", "q8_0"), tmp_path / "nan.gguf", tensors={poisoned: nan}))
    scorer = Scorer(drafter, device, HeadSpec({3: (0,)}, False))
    if fails:
        with pytest.raises(CompressionError, match="nonfinite_scores"):
            score(scorer, random_tokens(300), LAST_OF_300)
    else:
        assert score(scorer, random_tokens(300), LAST_OF_300).sum() == pytest.approx(1, abs=1e-4)


def test_scoring_can_be_cancelled(synthetic, cpu):
    cancellation = Cancellation()
    cancellation.set()
    with pytest.raises(CancelledError):
        score(Scorer(ModelFile(synthetic("tiny-llama")), cpu), random_tokens(300), LAST_OF_300, cancellation)


def test_the_qwen_drafter_is_read_whole_at_block_15(synthetic):
    assert choose_head(ModelFile(synthetic("qwen3.5-0.8b", "iq4_xs"))) == HeadSpec(
        {15: tuple(range(8))}, in_windows=False
    )


@pytest.mark.hub
def test_smollm_is_read_in_windows_with_its_retrieval_heads(smollm):
    spec = choose_head(ModelFile(smollm("135M")))
    assert (spec.taps, spec.in_windows) == ({17: (3, 4, 5), 18: (6, 7)}, True)
    assert spec.tuned(self_configured()).query_parser == "latest_user"
    for chosen in (with_drafter(), self_configured(PFLASH_SELECT_QUERY_PARSER="arbitrary_tail")):
        assert spec.tuned(chosen).query_parser == "arbitrary_tail"
