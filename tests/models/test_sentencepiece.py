"""A vocabulary trained by `sentencepiece` with Llama 2's options, against that library and llama.cpp."""

import io
import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from pflash.errors import ModelError
from pflash.models.convert.conversion import convert
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokenizer
from pflash.models.vocabulary import SENTENCEPIECE, Vocabulary
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.replies.grammar import Grammars, ReplyShape
from support.seeded_models import VOCABULARY
from support.texts import SAMPLES

TEMPLATE = "{% for message in messages %}{{ '[' + message.role + '] ' + message.content + eos_token }}{% endfor %}"


def train(**options):
    model = io.BytesIO()
    like_llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    lines = iter((SAMPLES["prose"] + SAMPLES["code"]).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=VOCABULARY, minloglevel=2, **like_llama | options
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def with_its_own_scores(original, adds_space=True):
    """As published GGUFs have it."""
    tests = {
        TokenType.UNKNOWN: original.is_unknown,
        TokenType.CONTROL: original.is_control,
        TokenType.BYTE: original.is_byte,
    }
    ids = list(range(VOCABULARY))
    types = [next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL) for token in ids]
    pieces, scores = original.id_to_piece(ids), original.get_score(ids)
    return Tokenizer(Vocabulary(SENTENCEPIECE, pieces, types, [], {"bos": 1, "eos": 2}, True, scores, adds_space))


@pytest.fixture(scope="module")
def original():
    return train()


@pytest.fixture(scope="module")
def checkpoint(original, seeded, tmp_path_factory):
    folder = shutil.copytree(seeded("llama").folder, tmp_path_factory.mktemp("sentencepiece") / "checkpoint")
    scores = {original.id_to_piece(token): original.get_score(token) for token in range(VOCABULARY)}
    ids = {piece: token for token, piece in enumerate(scores)}
    merges = transformers.tokenization_utils_base.generate_merges(ids, scores)
    transformers.LlamaTokenizer(ids, merges, add_bos_token=True, chat_template=TEMPLATE).save_pretrained(folder)
    convert(folder, folder / "model.gguf", "f16", "name")
    return folder


@pytest.fixture(scope="module")
def converted(checkpoint):
    return ModelFile(checkpoint / "model.gguf")


@pytest.mark.parametrize("sample", SAMPLES)
def test_ids_equal_sentencepieces(original, converted, sample):
    for tokenizer in (with_its_own_scores(original), converted.tokenizer):
        assert tokenizer.encode_parts([SAMPLES[sample]])[0].tolist() == original.encode(SAMPLES[sample])


@given(st.text(" \n▁<>0xAetéh語") | st.text())
def test_any_text_has_the_same_ids_and_aligned_offsets(original, converted, text):
    tokens, offsets = converted.tokenizer.encode_parts([text + "\n\t"])
    assert tokens.tolist() == original.encode(text + "\n\t")
    assert offsets[[0, -2, -1]].tolist() == [0, len(text.encode()) + 1, len(text.encode()) + 2]
    assert (np.diff(offsets) >= 0).all()


@pytest.mark.parametrize(
    "options", [{"add_dummy_prefix": False}, {"split_by_whitespace": False}, {"byte_fallback": False}], ids=str
)
def test_other_training_options(options):
    original, text = train(**options), SAMPLES["prose"] * 4 + SAMPLES["cjk"]
    tokens, offsets = with_its_own_scores(original, options.get("add_dummy_prefix", True)).encode_parts([text])
    assert (tokens.tolist(), offsets[-1]) == (original.encode(text), len(text.encode()))


def test_runs_of_spaces_with_equal_scores_grow_from_the_left(original):
    runs = ["▁" * length for length in (1, 2, 4, 3)]
    vocabulary = replace(with_its_own_scores(original).vocabulary, tokens=runs, types=[1] * 4, scores=[-1e9] * 4)
    assert Tokenizer(vocabulary).encode(" " * 11)[0].tolist() == [2, 2, 3]


@pytest.mark.parametrize("sample", ["prose", "cjk", "emoji"])
def test_offsets_give_each_tokens_bytes(converted, sample):
    tokenizer, text = converted.tokenizer, SAMPLES[sample].encode()
    for (tokens, offsets), added in (
        (tokenizer.encode(SAMPLES[sample]), 0),
        (tokenizer.encode_parts([SAMPLES[sample]]), 1),
    ):
        spelled = [tokenizer.token_bytes(token) for token in tokens]
        assert [text[offsets[i] : offsets[i + 1]] for i in range(len(tokens))] == [spelled[0][added:], *spelled[1:]]


@pytest.mark.llama_cpp
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp's programs are not on PATH")
def test_a_chat_has_llama_cpps_ids(converted):
    messages = [{"role": "user", "content": SAMPLES["code"]}, {"role": "assistant", "content": SAMPLES["cjk"]}]
    chat = parse_chat([*messages, {"role": "user", "content": SAMPLES["marks"]}])
    prompt = Renderer(ChatTemplate.of(converted), converted.tokenizer).prompt(chat)
    command = ["llama-tokenize", "-m", converted.file.path, "--ids", "--no-escape", "--stdin"]
    theirs = subprocess.run(command, input=prompt.rendering.text.removeprefix(b"<s>"), check=True, capture_output=True)
    assert prompt.tokens.tolist() == json.loads(theirs.stdout)
    assert (
        prompt.text_of(prompt.byte_span(prompt.token_span(prompt.spans[2].content))).decode().strip()
        == SAMPLES["marks"]
    )


def test_a_schema_is_enforced(converted):
    tokenizer, wanted = converted.tokenizer, {"the name": "語 👍 é"}
    grammars = Grammars(tokenizer, ChatTemplate.of(converted).dialect, VOCABULARY)
    constraint, random, reply = (
        grammars.constraint(ReplyShape(schema={"const": wanted}), {}),
        np.random.default_rng(0),
        b"",
    )
    while (token := int(random.choice(np.flatnonzero(constraint.allowed())))) not in tokenizer.stop_tokens:
        constraint.accept(token)
        reply += tokenizer.token_bytes(token)
    assert json.loads(reply) == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec["model"]["merges"].pop(), "its merges are not SentencePiece's"),
        (lambda spec: spec.update(normalizer={"type": "NFKC"}), "unsupported step 'NFKC'"),
        (lambda spec: spec["model"].update(type="Unigram"), "unsupported tokenizer 'Unigram'"),
    ],
)
def test_what_a_gguf_cannot_hold_is_refused(checkpoint, tmp_path, change, message):
    spec = json.loads((checkpoint / "tokenizer.json").read_bytes())
    change(spec)
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    shutil.copy(checkpoint / "config.json", tmp_path)
    with pytest.raises(ModelError, match=message):
        convert(tmp_path, tmp_path / "out.gguf", "f16", "name")
