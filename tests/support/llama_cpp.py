import shutil
import subprocess

import pytest

from pflash.models.model_file import ModelFile
from support.decoding import DECODE, feed, load

PROMPT = "The three primary colours are red,"
MARKS = [
    pytest.mark.llama_cpp,
    pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp's programs are not on PATH"),
]


def needs_llama_cpp(test):
    return MARKS[0](MARKS[1](test))


def assert_same_greedy_start(path, device, count, prompt=PROMPT):
    theirs = subprocess.run(["llama-simple", "-m", path, "-n", str(count), prompt], check=True, capture_output=True)

    tokenizer, decoder = ModelFile(path).tokenizer, load(path, device)
    vocabulary, sequence = ModelFile(path).vocabulary, decoder.new_sequence()
    opening = [vocabulary.roles["bos"]] if vocabulary.adds_bos else []
    tokens = [int(feed(decoder, sequence, [*opening, *tokenizer.encode(prompt)[0]])[-1].argmax())]
    while len(tokens) < count:
        tokens.append(int(feed(decoder, sequence, tokens[-1:], DECODE)[0].argmax()))
    echo = "".join(vocabulary.tokens[token] for token in opening) + prompt
    ours = b"".join(map(tokenizer.token_bytes, tokens)).replace(b"\0", b"")  # it prints C strings
    assert theirs.stdout == echo.encode() + ours + b"\n"
    return tokens
