"""Text that never repeats, cut to a prompt length."""

import numpy as np

from pflash.errors import SettingsError
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer

_QUESTION = "\n\nWhat does this report say about the harbour?"
_SYLLABLES = [onset + vowel + coda for onset in "bcdfghlmnprstvw" for vowel in "aeiou" for coda in ("", "n", "r", "s")]


def message_of_length(renderer: Renderer, tokens: int, seed: int) -> str:
    """A user message whose whole prompt, template included, has `tokens` tokens."""

    def prompt_length(document: bytes) -> int:
        return len(renderer.prompt(parse_chat([{"role": "user", "content": document.decode() + _QUESTION}])))

    check_length(tokens, overhead := prompt_length(b""))
    text = _paragraphs(tokens, np.random.default_rng([seed, tokens]))
    _, offsets = renderer.tokenizer.encode(text)
    count = tokens - overhead
    for _ in range(8):  # tokens can merge where the document meets the question
        document = text.encode()[: offsets[count]]
        if (excess := prompt_length(document) - tokens) == 0:
            break
        count = max(1, count - excess)
    return document.decode() + _QUESTION


def message_of_characters(characters: int, seed: int) -> str:
    """The question comes on top of them."""
    return _paragraphs(characters // 3, np.random.default_rng(seed))[:characters] + _QUESTION


def check_length(tokens: int, overhead: int) -> None:
    if tokens <= overhead:
        raise SettingsError(f"--tokens must be above {overhead}, which the chat template and the question take")


def _paragraphs(words: int, random: np.random.Generator) -> str:
    syllables = random.choice(_SYLLABLES, (words + 16, 3)).tolist()
    lengths = random.integers(1, 4, len(syllables))
    endings = random.choice([" ", ", ", ". ", ".\n\n"], len(syllables), p=[0.87, 0.05, 0.065, 0.015])
    return "".join(
        "".join(word[:length]) + ending for word, length, ending in zip(syllables, lengths, endings, strict=True)
    )
