"""A vocabulary, byte-level BPE or SentencePiece, as GGUF stores it."""

from dataclasses import dataclass, field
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
    "refact": PreTokenizer(None, single_digits=True),
    "llama-bpe": PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}{1,3}"), whole_words_first=True),
    "qwen2": PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}"), composes=True),
    "qwen35": PreTokenizer(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), composes=True),
}

# BPE spells each byte as a printable character: itself where it is one, else the next code point from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_SPELLINGS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# These stand in place of a pre-tokenizer's name. Both join characters and fall back to bytes: the first by its tokens'
# scores, the second by a list of merges.
SENTENCEPIECE, GEMMA4 = "sentencepiece", "gemma4"
# Its checkpoints call these special, but they are part of a reply.
GEMMA4_MARKUP = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)

# Some SentencePiece files, such as Google's own of Gemma 3, call these ordinary, though no text is split into them.
_TURN_MARKS = {"<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<|im_start|>", "<|im_end|>"}

_MODELS = {"gpt2": "byte-level BPE", "llama": "SentencePiece", "gemma4": "BPE on characters"}
_KEY = "tokenizer.ggml."
_ROLES = ("bos", "eos", "eot", "eom")
# Tokens that only templates use: their names in `transformers`, and in GGUF, which misspells one.
NAMED_TOKENS = {"unk": "unknown", "pad": "padding", "sep": "seperator", "cls": "cls", "mask": "mask"}


@dataclass(frozen=True)
class Vocabulary:
    pre: str
    tokens: list[str]
    types: list[int]  # gguf.TokenType
    merges: list[str]  # "left right"
    roles: dict[str, int]  # token ids, by the names in _ROLES
    adds_bos: bool = False
    scores: list[float] = field(default_factory=list)  # SentencePiece has these in place of merges
    adds_space: bool = False  # before each run of text
    named: dict[str, int] = field(default_factory=dict, compare=False)  # token ids, by the names in NAMED_TOKENS

    @classmethod
    def read(cls, file: GgufFile) -> "Vocabulary":
        if (model := file.get(_KEY + "model", str)) not in _MODELS:
            raise file.unsupported(f"tokenizer {model!r}", [f"{name} ({kind})" for name, kind in _MODELS.items()])
        is_scored = model == "llama"
        pre = SENTENCEPIECE if is_scored else GEMMA4 if model == GEMMA4 else file.get(_KEY + "pre", str)
        if model == "gpt2" and pre not in PRE_TOKENIZERS:
            raise file.unsupported(f"pre-tokenizer {pre!r}", PRE_TOKENIZERS)
        tokens, merges = file.get(_KEY + "tokens", list), file.get(_KEY + "merges", list, [])
        types = file.get(_KEY + "token_type", list, [int(TokenType.NORMAL)] * len(tokens))
        roles = {role: file.get(key, int) for role in _ROLES if (key := f"{_KEY}{role}_token_id") in file.metadata}
        if not tokens or len(types) != len(tokens) or not all(isinstance(text, str) for text in tokens + merges):
            raise file.error("the tokenizer is damaged: its tokens, token types and merges do not match")
        if not all(0 <= token < len(tokens) for token in roles.values()):
            raise file.error("the tokenizer is damaged: a special token's id is outside the vocabulary")
        scores = file.get(_KEY + "scores", list) if is_scored else []
        if is_scored and (len(scores) != len(tokens) or not all(isinstance(score, float) for score in scores)):
            raise file.error("the tokenizer is damaged: it must have a score for each token")
        if is_scored:
            types = [
                int(TokenType.CONTROL) if it in _TURN_MARKS else kind for it, kind in zip(tokens, types, strict=True)
            ]
        # Gemma 4 needs it, though its first files say otherwise.
        adds_bos = pre == GEMMA4 or file.get(_KEY + "add_bos_token", bool, pre in (SENTENCEPIECE, "llama-bpe"))
        adds_space = is_scored and file.get(_KEY + "add_space_prefix", bool, True)
        ids = {name: file.get(f"{_KEY}{key}_token_id", int, -1) for name, key in NAMED_TOKENS.items()}
        named = {name: token for name, token in ids.items() if 0 <= token < len(tokens)}
        return cls(pre, tokens, types, merges, roles, adds_bos, scores, adds_space, named)

    def metadata(self) -> dict[str, Any]:
        listed = {"tokens": self.tokens, "token_type": self.types}
        keys: dict[str, Any] = {"model": "gpt2", "pre": self.pre, **listed, "merges": self.merges}
        if self.pre == SENTENCEPIECE:
            keys = {"model": "llama", "pre": "default", **listed, "scores": self.scores}
            keys["add_space_prefix"] = self.adds_space
        elif self.pre == GEMMA4:
            keys = {"model": GEMMA4, **listed, "merges": self.merges, "add_space_prefix": False}
        roles = {f"{role}_token_id": token for role, token in self.roles.items()}
        roles |= {f"{NAMED_TOKENS[name]}_token_id": token for name, token in self.named.items()}
        return {_KEY + key: value for key, value in (keys | roles | {"add_bos_token": self.adds_bos}).items()}

    @property
    def is_byte_level(self) -> bool:
        return self.pre in PRE_TOKENIZERS

    def text_of(self, role: str) -> str:
        return self.tokens[self.roles[role]] if role in self.roles else ""
