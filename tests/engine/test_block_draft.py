"""DFlash and DFlash2 drafts, on random weights.

`llama_cpp_drafts.json` has what llama.cpp guessed for the same F32 files, and after how many of the same tokens. It is
the copy in llama-cpp-python 0.3.38, whose `llama-speculative-simple` was made to print each draft.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pflash import _native
from pflash.engine.sampling import Sampling
from pflash.engine.speculation.pace import Pace
from pflash.errors import ModelError
from pflash.models.block_draft import BlockDraftFile
from pflash.models.gguf_file import GgufFile, StoredTensor
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import TYPE_NAMED
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.disk import Disk
from pflash.runtime.memory import peaks_by_use
from pflash_tools.synth_drafts import DRAFT_PRESETS, synthesize_draft
from support.decoding import DECODE, PREFILL, engine_of, feed, random_tokens
from support.gguf_editing import rewrite
from support.scripted import scripted_server

RECORDED = json.loads(Path(__file__).with_name("llama_cpp_drafts.json").read_text())


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")

    @cache
    def make(name="dflash2", kind="Q8_0"):
        synthesize_draft(DRAFT_PRESETS[f"tiny-qwen35-{name}"], path := folder / f"{name}.{kind}.gguf", TYPE_NAMED[kind])
        return path

    return make


@pytest.fixture
def always_guessing(monkeypatch):
    monkeypatch.setattr(Pace, "guesses", lambda self, evidence, most, streams: most)


def loaded(target_path, draft_path, where):
    target = ModelFile(target_path)
    return load_decoder(target, where, draft=BlockDraftFile(GgufFile(draft_path), target))


@pytest.mark.parametrize("name", ["dflash", "dflash2"])
def test_the_guesses_are_those_of_llama_cpp(synthetic, draft, fastest, name):
    decoder = loaded(synthetic("tiny-qwen35", "f32"), draft(name, "F32"), fastest.backend)
    tokens, wanted = RECORDED[name]["tokens"], {int(count): it for count, it in RECORDED[name]["drafts"].items()}
    sequence, leads = decoder.new_sequence(), []
    for count in wanted:
        feed(decoder, sequence, tokens[sequence.length : count - 1], DECODE if leads else PREFILL)
        leads.append((sequence.fork(), tokens[count - 1]))
    agreeing = np.equal(decoder.predict(leads, 1), list(wanted.values()))
    assert agreeing.mean() >= (0.9 if fastest.is_gpu else 1)  # F16 activations may turn a near tie


def test_guesses_depend_on_neither_the_split_nor_other_leads_nor_what_was_not_kept(synthetic, draft, fastest):
    path, tokens = synthetic("tiny-qwen35"), random_tokens(254)
    whole = loaded(path, draft(), fastest.backend)
    split = loaded(path, draft(), _native.Placement([fastest.backend] * 3, [1, 4]))
    plain, tried, other = whole.new_sequence(), split.new_sequence(), split.new_sequence()
    for decoder, sequence in (whole, plain), (split, tried):
        feed(decoder, sequence, tokens[:250])
    feed(whole, plain, tokens[250:252], DECODE)
    (trial := _native.Pass(split, [_native.Feed(tried, tokens[250:], tentative=True)], DECODE)).finish()
    trial.keep({0: 2})
    feed(split, other, tokens[:9])
    (wanted,), together = whole.predict([(plain, 5)], 7), split.predict([(other, 5), (tried, 5)], 7)
    assert together[1] == wanted != together[0]


@pytest.mark.parametrize("name", ["dflash", "dflash2"])
def test_a_seeded_reply_is_the_same_as_without_a_draft(synthetic, draft, fastest, always_guessing, name):
    def reply(**flags):
        engine, seen = engine_of(synthetic("tiny-qwen35", "q8_0"), fastest, **flags), []
        prefilled = engine.prefill(random_tokens(20).astype(np.int32), [], 10, Cancellation())
        tokens = list(engine.decode(prefilled, Sampling(seed=1), 10, Cancellation(), watch=seen.append))
        return tokens, seen, prefilled.tally.guessed

    (tokens, logits, guessed), wanted = reply(speculator="auto", draft=draft(name)), reply()
    assert tokens == wanted[0] and guessed > 20
    assert_array_equal(logits, wanted[1])


def test_a_server_with_a_draft_stays_within_its_plan(synthetic, draft, always_guessing):
    flags = {"draft": draft(), "max_context": 512, "parallel": 1, "chunk": 64, "cache_mib": 1, "device": "cpu"}
    with scripted_server(synthetic("tiny-qwen35"), **flags) as server:
        assert server.ask("Hello. " * 20, max_tokens=9, extra_body={"ignore_eos": True}).usage.timings["draft_tokens"]
        planned, real = server.service.plan.peaks["target"], peaks_by_use(server.service.device.backend)
    assert real["weights"] == planned["weights"] and all(real[use] <= planned[use] for use in planned)


def test_saved_snapshots_are_not_shared_with_a_launch_that_has_no_draft(synthetic, draft, cpu, tmp_path):
    def cached(**flags):
        disk = Disk(tmp_path, 10**9, 3600)
        engine = engine_of(synthetic("tiny-qwen35"), cpu, disk, disk_least_tokens=10, **flags)
        tokens = engine.prefill(random_tokens(40).astype(np.int32), [], 1, Cancellation()).cached_tokens
        disk.close(60)
        return tokens

    drafting = {"speculator": "draft", "draft": draft()}
    assert [cached(), cached(**drafting), cached(**drafting), cached()] == [0, 0, 39, 39]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"dflash.target_layers": [1, 3, 9]}}, r"because it reads blocks \(1, 3, 9\) of 8"),
        ({"metadata": {"dflash.embedding_length": 512}}, "it has a width of 512, not 256"),
        ({"metadata": {"tokenizer.ggml.mask_token_id": 2048}}, "its mask token 2048 is no token"),
        ({"metadata": {"tokenizer.ggml.tokens": ["other"]}}, "their vocabularies differ"),
        ({"metadata": {"dflash.embedding_scale": 16.0}}, "variant of DFlash: its metadata sets dflash.embedding_scale"),
        (
            {"tensors": {"markov_w1.weight": StoredTensor.from_floats(np.ones(4))}},
            "variant of DFlash: it has a tensor markov_w1",
        ),
        ({"tensors": {"blk.1.ffn_conv_base": None}}, r"tensor blk\.1\.ffn_conv_base is missing"),
    ],
)
def test_a_draft_that_cannot_work_is_refused(synthetic, draft, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        BlockDraftFile(
            GgufFile(rewrite(draft(), tmp_path / "draft.gguf", **changes)), ModelFile(synthetic("tiny-qwen35"))
        )
