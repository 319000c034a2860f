"""The native head against the formula, worked out in PyTorch from `transformers`' hidden states."""

import copy

import numpy as np
import pytest
import torch

from pflash.compression.assets.head import HeadSpec
from pflash.compression.assets.own_heads import own_head
from pflash.compression.scoring.query import Query, QueryWindow
from pflash.compression.scoring.windows import windows_of
from pflash.errors import CompressionError
from pflash.models.gguf_file import StoredTensor
from pflash.models.model_file import ModelFile
from pflash.prompt.prompt import Span
from pflash.runtime.cancellation import Cancellation, CancelledError
from pflash.runtime.memory import peaks_by_use
from support.decoding import random_tokens
from support.gguf_editing import rewrite
from support.prompts import built_in, by_default
from support.scoring import bare_prompt, scorer_for, scores_of


def score(scorer, tokens, query, cancellation=None):
    return scores_of(scorer, bare_prompt(tokens), query, None, cancellation).mass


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
    scores = score(scorer_for(model.gguf, device, None, HeadSpec(taps, False)), tokens, query)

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
    scores = score(scorer_for(model.gguf, device, None, HeadSpec(taps, True, sharpness=1.5)), tokens, query)

    (_, cut), _ = windows_of(np.array(tokens), Span(0, 1100), 1024)
    _, first_keys = queries_and_keys(model, tokens[:cut], taps)
    _, second_keys = queries_and_keys(model, [tokens[0], *tokens[cut - 16 :]], taps)
    queries, _ = queries_and_keys(model, [tokens[0], *tokens[1080:]], taps)
    wanted = mass(queries[:, -5:], torch.cat([first_keys, second_keys[:, 17:]], 1), list(range(1095, 1100)))
    np.testing.assert_allclose(scores, wanted**1.5 / (wanted**1.5).sum(), rtol=2e-2)


LAST_OF_300 = Query((QueryWindow(Span(299, 300), 1, lead_in=8),), (), False)


def test_a_whole_prompt_head_uses_windows_past_the_drafters_context(seeded, cpu, tmp_path):
    short = rewrite(seeded("llama").gguf, tmp_path / "short.gguf", {"llama.context_length": 128})
    whole, windowed = (
        score(scorer_for(short, cpu, None, HeadSpec({1: (0,)}, in_windows)), random_tokens(300), LAST_OF_300)
        for in_windows in (False, True)
    )
    np.testing.assert_array_equal(whole, windowed)


@pytest.mark.parametrize(("poisoned", "fails"), [("blk.0.ffn_norm.weight", True), ("blk.3.ffn_norm.weight", False)])
def test_only_blocks_before_the_tap_can_spoil_the_scores(synthetic, device, tmp_path, poisoned, fails):
    nan = StoredTensor.from_floats(np.full(256, np.nan))
    drafter = rewrite(synthetic("tiny-llama", "q8_0"), tmp_path / "nan.gguf", tensors={poisoned: nan})
    scorer = scorer_for(drafter, device, None, HeadSpec({3: (0,)}, False))
    if fails:
        with pytest.raises(CompressionError, match="nonfinite_scores"):
            score(scorer, random_tokens(300), LAST_OF_300)
    else:
        assert score(scorer, random_tokens(300), LAST_OF_300).sum() == pytest.approx(1, abs=1e-4)


def test_scoring_can_be_cancelled(synthetic, cpu):
    cancellation = Cancellation()
    cancellation.set()
    with pytest.raises(CancelledError):
        score(scorer_for(synthetic("tiny-llama"), cpu), random_tokens(300), LAST_OF_300, cancellation)


def test_the_qwen_drafter_is_read_whole_at_block_15(synthetic):
    spec = own_head(ModelFile(synthetic("qwen3.5-0.8b", "iq4_xs")), by_default())
    assert (spec.taps, spec.in_windows) == ({15: tuple(range(8))}, False)


@pytest.mark.hub
def test_smollm_is_read_in_windows_with_its_retrieval_heads(smollm):
    drafter = ModelFile(smollm("135M"))
    assert (own_head(drafter, built_in()).taps, own_head(drafter, built_in()).in_windows) == (
        {17: (3, 4, 5), 18: (6, 7)},
        True,
    )
    choices = by_default(), built_in(), by_default(PFLASH_SELECT_QUERY_PARSER="arbitrary_tail")
    parsers = [own_head(drafter, chosen).tuned(chosen).query_parser for chosen in choices]
    assert parsers == ["latest_user", "arbitrary_tail", "arbitrary_tail"]


@pytest.mark.setting("scorer", "legacy_scorer")
@pytest.mark.parametrize("name", ["qwen35", "llama"])
@pytest.mark.parametrize(
    "choice",
    [{"PFLASH_SELECT_SCORER": "legacy"}, {"PFLASH_QWEN35_LEGACY_SCORER": "1"}, {"PFLASH_SELECT_SCORER": "split"}],
)
def test_the_legacy_scorer_is_the_real_attention_of_transformers(seeded, device, name, choice):
    model, tokens, settings = seeded(name), random_tokens(120), by_default(**choice)
    reference = copy.deepcopy(model.reference)
    reference.set_attn_implementation("eager")
    with torch.no_grad():
        attentions = reference(torch.tensor(tokens)[None], output_attentions=True).attentions
    peaks = torch.cat([block[0, :, 95:115] for block in attentions if block is not None]).amax(0).mean(0).numpy()
    wanted = np.array([peaks[max(0, token - 6) : token + 7].mean() for token in range(120)])

    query = Query((QueryWindow(Span(95, 115), 1),), (), False)
    scores = scores_of(scorer_for(model.gguf, device, settings), bare_prompt(tokens), query, settings)
    assert (scores.second_mass is not None) == ("split" in choice.values())
    np.testing.assert_allclose(
        scores.mass if scores.second_mass is None else scores.second_mass, wanted / wanted.sum(), rtol=2e-2
    )


@pytest.mark.setting("trim_pool")
@pytest.mark.parametrize("trims", ["0", "1"])
def test_scratch_memory_is_given_back(synthetic, device, trims):
    settings = by_default(PFLASH_DRAFTER_TRIM_POOL=trims)
    scorer = scorer_for(synthetic("tiny-llama"), device, settings)
    first = score(scorer, random_tokens(300), LAST_OF_300)
    before = device.backend.used_bytes
    scorer.tidy(settings)
    assert (before - device.backend.used_bytes >= 300 * 256 * 4) == (trims == "1")  # the residual alone
    np.testing.assert_array_equal(score(scorer, random_tokens(300), LAST_OF_300), first)


@pytest.mark.parametrize("in_windows", [False, True])
def test_warming_up_sizes_the_scratch_memory_and_keeps_no_reading(seeded, cpu, in_windows):
    scorer = scorer_for(seeded("llama").gguf, cpu, None, HeadSpec({1: (0,)}, in_windows))
    cpu.backend.reset_peak()
    before = peaks_by_use(cpu.backend)
    scorer.warm_up(by_default())
    assert peaks_by_use(cpu.backend)["workspace"] > before["workspace"]
    cpu.backend.reset_peak()
    assert peaks_by_use(cpu.backend)["readings"] == before["readings"]
