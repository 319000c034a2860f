import json

import numpy as np
import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st

from pflash.models.convert.checkpoint_vocabulary import read_vocabulary
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokenizer
from support.prompts import renderer
from support.texts import SAMPLES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module", params=["smollm", "qwen2", "qwen35", "llama-bpe"])
def original_and_ours(request, smollm):
    """The other families' own normalisers and splitting rules, as `transformers` has them, around SmolLM2's merges."""
    path = hf_hub_download(SMOLLM, "tokenizer.json")
    if request.param == "smollm":
        return tokenizers.Tokenizer.from_file(path), ModelFile(smollm("135M")).tokenizer
    with open(path, encoding="utf-8") as file:
        model = json.load(file)["model"]
    parts = {"vocab": model["vocab"], "merges": [tuple(merge.split()) for merge in model["merges"]]}
    family = transformers.Qwen3_5Tokenizer if request.param == "qwen35" else transformers.Qwen2Tokenizer
    original = family(**parts).backend_tokenizer
    if request.param == "llama-bpe":
        from transformers.convert_slow_tokenizer import TikTokenConverter

        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        original.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, original.pre_tokenizer[1]])
        original.normalizer, original.model.ignore_merges = None, True
    vocabulary = read_vocabulary(json.loads(original.to_str()), {}, {}, 49152)
    assert vocabulary.pre == request.param
    return original, Tokenizer(vocabulary)


@pytest.mark.hub
@pytest.mark.parametrize("sample", SAMPLES)
def test_ids_equal_the_original_tokenizers(original_and_ours, sample):
    original, ours = original_and_ours
    tokens, offsets = ours.encode(SAMPLES[sample])
    assert tokens.tolist() == original.encode(SAMPLES[sample]).ids
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(SAMPLES[sample].encode()), len(tokens) + 1)
    assert (np.diff(offsets) >= 0).all()


@pytest.mark.parametrize("sample", ["prose", "code", "cjk", "emoji"])
def test_offsets_give_each_tokens_bytes(sample):
    tokenizer, text = renderer().tokenizer, SAMPLES[sample].encode()
    tokens, offsets = tokenizer.encode(SAMPLES[sample])
    assert [text[offsets[i] : offsets[i + 1]] for i in range(len(tokens))] == [tokenizer.token_bytes(t) for t in tokens]


@given(st.text())
def test_offsets_stay_aligned_after_any_text(text):
    tokenizer = renderer().tokenizer
    tokens, offsets = tokenizer.encode(text + "e\u0301 7")
    assert offsets[-2:].tolist() == [len(text.encode()) + 4, len(text.encode()) + 5]
    assert tokenizer.token_bytes(tokens[-1]) == b"7"
