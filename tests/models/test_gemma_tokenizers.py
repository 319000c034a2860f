"""Small vocabularies of Gemma's two kinds, against `transformers` and llama.cpp."""

import json
import subprocess
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from pflash.models.convert.checkpoint_vocabulary import read_vocabulary
from pflash.models.convert.writing import write_model
from pflash.models.model_file import ModelFile
from pflash.models.tensor_types import TYPE_NAMED
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash_tools.synth import PRESETS, chat_template_for
from support.gemma import reference_tokenizer, small_vocabulary
from support.llama_cpp import needs_llama_cpp
from support.prompts import conversation
from support.texts import SAMPLES

SCRAPS = st.lists(st.sampled_from([" ", "  ", "\n", "\t", "<b>", "</b", ">", "a", "ab", "é", "語", "<0x41>"])).map(
    "".join
)


def converted(reference, size=2048):
    spec = json.loads(reference.backend_tokenizer.to_str())
    return read_vocabulary(spec, {"bos_token": "<bos>", "eos_token": "<eos>"}, {}, size)


@pytest.fixture(scope="module", params=["gemma3", "gemma4"])
def reference(request):
    return reference_tokenizer(small_vocabulary(request.param))


@pytest.fixture(scope="module")
def model(reference, tmp_path_factory):
    path, shape = tmp_path_factory.mktemp("gemma") / "model.gguf", PRESETS["tiny-llama"]
    shape = replace(shape, layers=shape.layers[:1])
    write_model(
        path, shape, converted(reference).metadata(), TYPE_NAMED["F32"], lambda _, size, kind: np.zeros(size, "f4")
    )
    return ModelFile(path)


@given(SCRAPS | st.sampled_from(list(SAMPLES.values())) | st.text())
def test_ids_equal_the_originals_and_offsets_give_each_tokens_bytes(reference, model, text):
    tokens, offsets = model.tokenizer.encode_parts([text])
    assert tokens.tolist() == reference.encode(text, add_special_tokens=False)
    covered = [text.encode()[start:end] for start, end in pairwise(offsets)]
    assert "▁" in text or covered == [model.tokenizer.token_bytes(token) for token in tokens]


@needs_llama_cpp
def test_a_chat_has_llama_cpps_ids(model):
    chat = parse_chat(conversation("user", SAMPLES["code"], "assistant", SAMPLES["cjk"], "user", "a\n\n\n<b>b</b>   c"))
    prompt = Renderer(ChatTemplate(chat_template_for(model.vocabulary), model.vocabulary), model.tokenizer).prompt(chat)
    command = ["llama-tokenize", "-m", model.file.path, "--ids", "--no-escape", "--stdin"]
    given = prompt.rendering.text.removeprefix(b"<bos>")
    theirs = subprocess.run(command, input=given, check=True, capture_output=True)
    assert prompt.tokens.tolist() == json.loads(theirs.stdout)


@pytest.mark.parametrize(
    ("architecture", "stops"),
    [("gemma3", {"<eos>", "<end_of_turn>"}), ("gemma4", {"<eos>", "<turn|>", "<|tool_response>"})],
)
def test_what_ends_a_reply(architecture, stops):
    words = small_vocabulary(architecture)
    # Some files name only the end of a turn, and call `<eos>` a normal token.
    types = [TokenType.NORMAL if token == words.roles["eos"] else kind for token, kind in enumerate(words.types)]
    for each in (words, replace(words, types=types, roles={})):
        assert {words.tokens[token] for token in Tokenizer(each).stop_tokens} == stops


def test_smolvlms_turn_ends_a_reply_whichever_end_its_file_names():
    words = small_vocabulary("gemma3")
    tokens = [text.replace("<end_of_turn>", "<end_of_utterance>") for text in words.tokens]
    assert tokens.index("<end_of_utterance>") in Tokenizer(replace(words, tokens=tokens)).stop_tokens


def test_googles_own_files_of_gemma_3_call_the_marks_of_a_turn_ordinary(synthetic):
    usual, chat = ModelFile(synthetic("tiny-gemma3")), parse_chat(conversation("user", "Is <end_of_turn> text?"))
    words = usual.vocabulary
    types = [
        int(TokenType.NORMAL) if "_of_" in it else kind for it, kind in zip(words.tokens, words.types, strict=True)
    ]
    theirs = ModelFile(usual.file.path, {"tokenizer.ggml.token_type": types, "gemma3.mm.tokens_per_image": 256})
    got, wanted = (Renderer(ChatTemplate.of(it), it.tokenizer).prompt(chat).tokens.tolist() for it in (theirs, usual))
    assert got == wanted and got.count(words.tokens.index("<end_of_turn>")) == 1


def test_a_gemma_3_that_reads_no_images_has_no_row_for_their_token():
    words = small_vocabulary("gemma3")
    tokens = [text.replace("<image_soft_token>", "<unused0>") for text in words.tokens]
    reference = reference_tokenizer(replace(words, tokens=tokens))
    reference.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert converted(reference).tokens == tokens
    reference.add_tokens(["<another>"])
    with pytest.raises(ValueError, match="the model only 2048 embeddings"):
        converted(reference)
