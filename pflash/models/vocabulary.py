"""A byte-level BPE vocabulary as GGUF stores it."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from pflash.models.gguf_file import GgufFile

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _word_pattern(letter: str, digits: str) -> str:
    word = f"[{letter}]+" if letter != r"\p{L}" else letter + "+"
    return rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?{word}|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


@dataclass(frozen=True)
class PreTokenizer:
    pattern: str | None  # None is GPT-2's
    single_digits: bool = False
    composes: bool = False  # applies Unicode NFC
    whole_words_first: bool = False  # a word in the vocabulary skips the merges


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(None),
    "smollm": PreTokenizer(None, single_digits=True),
    "llama-bpe": PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}{1,3}"), whole_words_first=True),
    "qwen2": PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}"), composes=True),
    "qwen35": PreTokenizer(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), composes=True),
}

# BPE spells each byte as a printable character: itself where it is one, else the next code point from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_SPELLINGS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_KEY = "tokenizer.ggml."
_ROLES = ("bos", "eos", "eot", "eom")


@dataclass(frozen=True)
class Vocabulary:
    pre: str
    tokens: list[str]
    types: list[int]  # gguf.TokenType
    merges: list[str]  # "left right"
    roles: dict[str, int]  # token ids, by the names in _ROLES
    adds_bos: bool = False

    @classmethod
    def read(cls, file: GgufFile) -> "Vocabulary":
        if (model := file.get(_KEY + "model", str)) != "gpt2":
            raise file.error(f"unsupported tokenizer {model!r}; only byte-level BPE ('gpt2') is supported")
        if (pre := file.get(_KEY + "pre", str)) not in PRE_TOKENIZERS:
            raise file.error(f"unsupported pre-tokenizer {pre!r}; supported: {', '.join(PRE_TOKENIZERS)}")
        tokens, merges = file.get(_KEY + "tokens", list), file.get(_KEY + "merges", list, [])
        types = file.get(_KEY + "token_type", list, [int(TokenType.NORMAL)] * len(tokens))
        roles = {role: file.get(key, int) for role in _ROLES if (key := f"{_KEY}{role}_token_id") in file.metadata}
        if not tokens or len(types) != len(tokens) or not all(isinstance(text, str) for text in tokens + merges):
            raise file.error("the tokenizer is damaged: its tokens, token types and merges do not match")
        if not all(0 <= token < len(tokens) for token in roles.values()):
            raise file.error("the tokenizer is damaged: a special token's id is outside the vocabulary")
        return cls(pre, tokens, types, merges, roles, file.get(_KEY + "add_bos_token", bool, False))

    def metadata(self) -> dict[str, Any]:
        keys = {
            "model": "gpt2",
            "pre": self.pre,
            "tokens": self.tokens,
            "token_type": self.types,
            "merges": self.merges,
        }
        roles = {f"{role}_token_id": token for role, token in self.roles.items()}
        return {_KEY + key: value for key, value in (keys | roles | {"add_bos_token": self.adds_bos}).items()}

    def text_of(self, role: str) -> str:
        return self.tokens[self.roles[role]] if role in self.roles else ""
