"""The kinds of vocabulary, each as the bytes of its tokens and a BPE that the `tokenizers` library runs."""

import re
import string
from dataclasses import dataclass
from functools import partial

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from pflash.models.vocabulary import BYTE_SPELLINGS, PRE_TOKENIZERS, SENTENCEPIECE, Vocabulary

SPACE = "▁"  # as SentencePiece writes it
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPELLED_BYTES = {ord(spelling): byte for byte, spelling in BYTE_SPELLINGS.items()}
_AFTER_LETTER = r"(?<=[A-Za-z])[ \n]"
_SIGNS, _DIGITS = (string.punctuation + " \t\r\n").encode(), string.digits.encode()
_AFTER_CHINESE = r"(?<=[\u4e00-\u9fa5])[\n\u3002\uff0c]"  # a line end, full stop or comma
# Gemma 3 lists runs of white space and these HTML tags among its added tokens.
_ORDINARY = re.compile(
    rf"[\s{SPACE}]+|</?(?:table|caption|t(?:head|body|foot|[rhd])|h[1-6]|blockquote|strong|em|[abisu]|su[bp]|code|html"
    r"|body|img|span|bbox|ul|li|div|iframe|footer)>"
)
_AFTER_NUMBER, _AFTER_DIGIT = r"(?<=[0-9])[\n -/:-~]", r"(?<=[0-9])[\n -~]"
# The library's cache of words is kept by each thread, and takes 4 MB in every one. Long texts have `KnownWords`.
_BPE = partial(tokenizers.models.BPE, cache_capacity=0)


@dataclass(frozen=True)
class Bpe:
    bpe: "tokenizers.Tokenizer"
    byte_counts: list[int]  # of the plain tokens
    word_end: re.Pattern[str]  # finds a character before which text can be cut without changing a token
    after_letter: bytes  # after a letter of ASCII, it can be cut before any of these
    after_digit: bytes = b""
    composes: bool = False  # applies Unicode NFC


def build_bpe(vocabulary: Vocabulary, plain: dict[str, int]) -> Bpe:
    """`plain` holds the tokens that text may become."""
    return (_byte_level if vocabulary.is_byte_level else _of_characters)(vocabulary, plain)


def is_ordinary(vocabulary: Vocabulary, token: int) -> bool:
    """Whether an added token is no markup. Such a token is taken whole wherever any text has it."""
    is_added = vocabulary.types[token] == TokenType.USER_DEFINED and token not in vocabulary.roles.values()
    return is_added and not vocabulary.is_byte_level and bool(_ORDINARY.fullmatch(vocabulary.tokens[token]))


def plain_bytes(vocabulary: Vocabulary, token: int) -> bytes:
    """What a token that is not reserved stands for."""
    text, kind = vocabulary.tokens[token], vocabulary.types[token]
    if kind == TokenType.BYTE and (match := BYTE_TOKEN.fullmatch(text)):
        return bytes.fromhex(match[1])
    if kind != TokenType.NORMAL and not is_ordinary(vocabulary, token):
        return b""
    if not vocabulary.is_byte_level:
        return text.replace(SPACE, " ").encode()
    return text.translate(_SPELLED_BYTES).encode("latin-1", errors="ignore")


def scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a token: the best-scored first, and of equals the leftmost.

    Equal scores are given to runs of spaces, where the leftmost pair is the one whose left side has grown longest.
    """
    entries = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    scores = {text: score for text, kind, score in entries if kind == TokenType.NORMAL}
    pairs = [
        (text[:cut], text[cut:])
        for text in scores
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _listed_merges(vocabulary: Vocabulary, plain: dict[str, int]) -> list[tuple[str, str]]:
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary.merges)]
    for left, right in merges:
        if left not in plain or right not in plain or left + right not in plain:
            raise ValueError(f"the merge of {left!r} and {right!r} uses a token that the vocabulary lacks")
    return merges


def _of_characters(vocabulary: Vocabulary, plain: dict[str, int]) -> Bpe:
    unknown = {
        vocabulary.tokens[token]: token for token, kind in enumerate(vocabulary.types) if kind == TokenType.UNKNOWN
    }
    options = {"unk_token": min(unknown), "fuse_unk": True} if unknown else {}
    wholes = [text for text, token in plain.items() if vocabulary.types[token] == TokenType.USER_DEFINED]
    wholes_by_text = {text.replace(" ", SPACE): plain[text] for text in wholes}
    spelled = plain | wholes_by_text | unknown
    merges = scored_merges(vocabulary) if vocabulary.pre == SENTENCEPIECE else _listed_merges(vocabulary, spelled)
    bpe = tokenizers.Tokenizer(_BPE(spelled, merges, byte_fallback=True, **options))
    bpe.normalizer = tokenizers.normalizers.Replace(" ", SPACE)
    bpe.add_tokens([tokenizers.AddedToken(text, normalized=True) for text in wholes_by_text])
    byte_counts = [len(plain_bytes(vocabulary, token)) for token in range(len(vocabulary.tokens))]
    joins_words = re.search(f"[A-Za-z][{SPACE}\n]", "\0".join(plain))
    return Bpe(bpe, byte_counts, re.compile("(?!)" if joins_words else _AFTER_LETTER), b"" if joins_words else b" \n")


def _byte_level(vocabulary: Vocabulary, plain: dict[str, int]) -> Bpe:
    rules = PRE_TOKENIZERS[vocabulary.pre]
    merges = _listed_merges(vocabulary, plain)
    bpe = tokenizers.Tokenizer(_BPE(plain, merges, ignore_merges=rules.whole_words_first))
    steps: list[pre_tokenizers.PreTokenizer] = (
        [pre_tokenizers.Digits(individual_digits=True)] if rules.single_digits else []
    )
    if rules.pattern:
        steps.append(pre_tokenizers.Split(tokenizers.Regex(rules.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rules.pattern))
    bpe.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if rules.composes:
        bpe.normalizer = tokenizers.normalizers.NFC()
    splits_digits = len(bpe.pre_tokenizer.pre_tokenize_str("12")) == 2
    word_end = re.compile("|".join([_AFTER_LETTER, _AFTER_CHINESE, _AFTER_DIGIT if splits_digits else _AFTER_NUMBER]))
    cuts = _SIGNS + _DIGITS, _SIGNS + _DIGITS * splits_digits
    return Bpe(bpe, [len(text) for text in vocabulary.tokens], word_end, *cuts, rules.composes)
