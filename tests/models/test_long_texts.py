"""Long texts, most of them without the end of a word, against the library encoding them whole."""

import base64
import ctypes
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tokenizers
from gguf import TokenType

from pflash.errors import ContextOverflowError
from pflash.models import known_words
from pflash.models import tokenizer as module
from pflash.models.tokenizer import Bounds, Tokenizer
from pflash.models.vocabulary import BYTE_SPELLINGS, PRE_TOKENIZERS, SENTENCEPIECE, Vocabulary
from pflash.prompt.chat import parse_chat
from pflash.runtime.cancellation import CancelledError
from support.decoding import CancelledAfter
from support.prompts import renderer

ALPHABETS = {
    "digits": "0123456789",
    "table": ["12", ",", "345", ".", "6", "\n"],
    "chinese": "的一是不了人我在有他这中大来上国",
    "chinese sentences": "的一是不了人我在有他这中大来上国，。",
    "one word": "abcde",
    "one letter": "a",
    "spaces": " ",
    "line ends": "\n",
    "whitespace": "    \t\n\r",
    "punctuation": "=-*/'",
    "emoji": ["👍", "🏽", "\u200d", "❤\ufe0f"],
    "accents": ["e\u0301", "\u00e9", "a", "\u1100\u1161", "\u212b"],
    "words": ["ab", "s", "C", "'", "'s", " ", " ", "\n", "\t", "(", "12", "e\u0301", "=\u0338", "的"],
}
KINDS = [*ALPHABETS, "base64", "far line ends"]


def text_of(kind, length):
    seeded = random.Random(length)
    if kind == "base64":
        return base64.b64encode(seeded.randbytes(length)).decode()[:length]
    if kind == "far line ends":
        return "x\n" + " " * (length // 2) + "\n" + " " * (length // 2) + "y"
    return "".join(seeded.choices(ALPHABETS[kind], k=length))


@cache
def tokenizer_of(pre):
    """Trained across all word ends, so that a wrong cut shows."""
    texts = [text_of(kind, length) for kind in KINDS for length in range(8, 64)]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    if pre == SENTENCEPIECE:
        texts, alphabet = [text.replace(" ", "▁") for text in texts], []
    else:
        texts = ["".join(BYTE_SPELLINGS[byte] for byte in text.encode()) for text in texts]
        alphabet = list(BYTE_SPELLINGS.values())
    options = {"vocab_size": 1500, "initial_alphabet": alphabet, "show_progress": False}
    bpe.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    tokens = sorted(bpe.get_vocab(), key=bpe.token_to_id)
    types = [TokenType.NORMAL] * len(tokens)
    if pre == SENTENCEPIECE:
        tokens, types = tokens + [f"<0x{byte:02X}>" for byte in range(256)], types + [TokenType.BYTE] * 256
        return Tokenizer(Vocabulary(pre, tokens, types, [], {}, scores=[-float(n) for n in range(len(tokens))]))
    merges = [" ".join(pair) for pair in json.loads(bpe.to_str())["model"]["merges"]]
    return Tokenizer(Vocabulary(pre, tokens, types, merges, {}))


class Watched:
    """Notes the lengths of the texts that reach the library."""

    def __init__(self, tokenizer, monkeypatch):
        self._bpe, self.lengths = tokenizer._encoder.bpe, []
        monkeypatch.setattr(tokenizer, "_encoder", replace(tokenizer._encoder, bpe=self))
        tokenizer.forget()

    def __getattr__(self, name):
        def run(given):
            self.lengths += map(len, [given] if isinstance(given, str) else given)
            return getattr(self._bpe, name)(given)

        return run


@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, SENTENCEPIECE])
def test_cuts_change_no_token(monkeypatch, pre):
    for name, value in {"_PIECE_CHARACTERS": 256, "_WINDOW_CHARACTERS": 1024, "_MARGIN_CHARACTERS": 200}.items():
        monkeypatch.setattr(module, name, value)
    tokenizer = tokenizer_of(pre)
    for kind in KINDS:
        text = text_of(kind, 7001)
        tokens, offsets = tokenizer.encode(text)
        assert tokens.tolist() == tokenizer._encoder.bpe.encode(text).ids, kind
        assert (offsets[-1], len(offsets), np.diff(offsets).min() >= 0) == (len(text.encode()), len(tokens) + 1, True)


@pytest.mark.parametrize(("ending", "first"), [("\n", 2), ("x", 0)])
def test_a_line_end_far_ahead_still_joins_the_blanks_to_the_one_before(ending, first):
    line_end, blank = BYTE_SPELLINGS[10], BYTE_SPELLINGS[32]
    tokens, merges = [line_end, blank, line_end + blank, "x"], [f"{line_end} {blank}"]
    tokenizer, text = Tokenizer(Vocabulary("qwen2", tokens, [1] * 4, merges, {})), "\n" + " " * 40_000 + ending
    wanted = tokenizer._encoder.bpe.encode(text).ids
    assert tokenizer.encode(text)[0].tolist() == wanted and wanted[0] == first


@pytest.mark.parametrize("pre", ["qwen35", SENTENCEPIECE])
@pytest.mark.parametrize("kind", ["digits", "base64", "chinese", "one word", "whitespace"])
def test_the_library_gets_small_pieces_and_little_twice(monkeypatch, pre, kind):
    watched = Watched(tokenizer_of(pre), monkeypatch)
    tokenizer_of(pre).encode(text_of(kind, 60_000))
    assert max(watched.lengths) <= 16_385 and sum(watched.lengths) < 80_000


def test_the_library_gets_a_word_once_until_too_many_others_have_come(monkeypatch):
    tokenizer, watched = tokenizer_of("gpt-2"), Watched(tokenizer_of("gpt-2"), monkeypatch)
    for words, new in ((" ab(cd", 6), ("(cd ab", 0), (" a 1 c", 6), (" ab(cd", 6)):
        monkeypatch.setattr(known_words, "_REMEMBERED_BYTES", 0 if "1" in words else 1 << 20)
        wanted = tokenizer._encoder.bpe.encode(words * 2000).ids
        watched.lengths.clear()
        tokenizer._recent.clear()
        assert tokenizer.encode(words * 2000)[0].tolist() == wanted and sum(watched.lengths) == new


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="only glibc says what it has handed out")
def test_a_thread_keeps_nothing_of_the_words_that_it_has_encoded():
    class Usage(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    usage, bpe, draw = ctypes.CDLL(None).mallinfo2, tokenizer_of("qwen35")._encoder.bpe, random.Random(0)
    usage.restype = Usage
    texts = [" ".join("".join(draw.choices("abcde", k=9)) for _ in range(100)) for _ in range(50)]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(bpe.encode, "a").result()
        before = usage().in_use
        assert thread.submit(lambda: all(map(bpe.encode, texts))).result()
        assert usage().in_use - before < 300_000


def test_words_that_another_request_has_begun_or_given_up_are_still_encoded(monkeypatch):
    tokenizer = Tokenizer(tokenizer_of("qwen35").vocabulary)
    first, second, run = text_of("words", 6000), text_of("words", 6001), tokenizer._words._encode
    wanted = [tokenizer._encoder.bpe.encode(text).ids for text in (first, second)]
    monkeypatch.setattr(tokenizer._words, "_encode", None)
    with pytest.raises(TypeError):
        tokenizer.encode(first)

    def overtaken(texts):
        tokenizer._words._encode = run
        assert tokenizer.encode(second)[0].tolist() == wanted[1]
        return run(texts)

    tokenizer._words._encode = overtaken
    assert tokenizer.encode(first)[0].tolist() == wanted[0] and tokenizer._words._encode is run


@pytest.mark.parametrize("unit", ["12,345,6.7\n", "7", "語", " "])
def test_far_too_much_is_refused_by_samples_and_before_rendering(monkeypatch, unit):
    watched, text = Watched(renderer().tokenizer, monkeypatch), unit * (3_000_000 // len(unit))
    monkeypatch.setattr(renderer(), "render", None)
    with pytest.raises(ContextOverflowError, match="over the limit of 8192") as caught:
        renderer().prompt(parse_chat([{"role": "user", "content": text}]), Bounds(8192))
    assert sum(watched.lengths) < 80_000
    wanted = len(renderer().tokenizer.encode(text[:30_000])[0]) * 100
    assert caught.value.prompt_tokens == pytest.approx(wanted, 0.05)


def test_a_text_that_just_fits_is_not_refused_for_its_dense_beginning():
    tokenizer, text = tokenizer_of("qwen2"), "7" * 100_000 + " " * 400_000
    count = len(tokenizer.encode(text)[0])
    assert len(tokenizer.encode(text, Bounds(count))[0]) == count


def test_counting_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(module, "_BATCH_CHARACTERS", 1)
    monkeypatch.setattr(Tokenizer, "refuse_far_too_long", lambda *_: None)
    with pytest.raises(ContextOverflowError) as caught:
        tokenizer_of("qwen2").encode("7" * 3_000_000, Bounds(300_000))
    assert caught.value.prompt_tokens < 320_000


def test_a_prompt_of_reserved_tokens_is_refused_too():
    with pytest.raises(ContextOverflowError):
        renderer().verbatim("<|im_end|>" * 1000, Bounds(100))
    assert len(renderer().verbatim("<|im_end|>" * 99, Bounds(100))) == 99


def test_a_client_that_leaves_stops_it(monkeypatch):
    monkeypatch.setattr(module, "_BATCH_CHARACTERS", 1)
    watched = Watched(tokenizer_of("qwen2"), monkeypatch)
    with pytest.raises(CancelledError):
        tokenizer_of("qwen2").encode(text_of("digits", 200_000), Bounds(cancellation=CancelledAfter(1)))
    assert sum(watched.lengths) < 60_000
