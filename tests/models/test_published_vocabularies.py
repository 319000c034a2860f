"""Real vocabularies, with the texts and ids that llama.cpp tests itself on. `make test-long` fetches them."""

import json
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import TokenType

from pflash.models.convert.checkpoint_vocabulary import read_vocabulary
from pflash.models.gguf_file import GgufFile
from pflash.models.tokenizer import Tokenizer
from pflash.models.vocabulary import SENTENCEPIECE, Vocabulary
from support.gemma import reference_tokenizer
from support.texts import SAMPLES

FOLDER = Path(__file__).parents[2] / "build/vocabularies"
SEPARATOR = "\n__ggml_vocab_test__\n"
pytestmark = [pytest.mark.long, pytest.mark.skipif(not FOLDER.is_dir(), reason="`make test-long` fetches them")]


def published(name):
    path = FOLDER / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) == len(ids) >= 45
    return Vocabulary.read(GgufFile(path, tensors=False)), texts, ids


@pytest.mark.parametrize("name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact"])
def test_every_text_has_its_ids(name):
    vocabulary, texts, ids = published(name)
    tokenizer = Tokenizer(vocabulary)
    for text, wanted in zip(texts, ids, strict=True):
        tokens, offsets = tokenizer.encode_parts([text])
        assert offsets[-1] == len(text.encode())
        # Qwen's own tokenizers compose accents, as ours does. llama.cpp does not.
        if not name.startswith("qwen") or unicodedata.is_normalized("NFC", text):
            assert tokens.tolist() == wanted, text


def test_gemma_4s_merges_converted_as_gemma_3s_are():
    """Gemma 3's own files need a licence. It has scores in place of merges, and some more added tokens."""
    words, texts, _ = published("gemma-4")
    reference = reference_tokenizer(replace(words, tokens=[text.replace("<|turn>", "<t>") for text in words.tokens]))
    reference.add_tokens(["<table>", "<td>", "\n", "\t", *(it * count for it in "\n\t▁" for count in range(2, 32))])
    vocabulary = read_vocabulary(json.loads(reference.backend_tokenizer.to_str()), {}, {}, len(words.tokens))
    assert (vocabulary.pre, vocabulary.types[words.tokens.index("\n")]) == (SENTENCEPIECE, TokenType.USER_DEFINED)
    tokenizer = Tokenizer(vocabulary)
    for text in [
        *texts,
        *SAMPLES.values(),
        "<table>\n\t<td> a" + "\n" * 40,
        *(" " * count + "a" for count in range(99)),
    ]:
        assert tokenizer.encode(text)[0].tolist() == reference.encode(text, add_special_tokens=False)
