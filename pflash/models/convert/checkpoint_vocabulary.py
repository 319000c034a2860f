"""A checkpoint's tokenizer.json as a GGUF vocabulary. What cannot be stored raises ValueError."""

from dataclasses import replace
from typing import Any

from gguf import TokenType

from pflash.models.bpe import BYTE_TOKEN, SPACE, scored_merges
from pflash.models.gguf_file import unsupported
from pflash.models.vocabulary import GEMMA4, GEMMA4_MARKUP, NAMED_TOKENS, PRE_TOKENIZERS, SENTENCEPIECE, Vocabulary

Json = dict[str, Any]


def read_vocabulary(spec: Json, options: Json, config: Json, size: int) -> Vocabulary:
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise ValueError(unsupported(f"tokenizer {model['type']!r}", ["byte-level BPE", "SentencePiece BPE"]))
    entries = {token: (text, TokenType.NORMAL) for text, token in model["vocab"].items()}
    declared = [added | {"id": int(token)} for token, added in options.get("added_tokens_decoder", {}).items()]
    for added in declared + spec.get("added_tokens", []):
        text = added["content"]
        is_control = added["special"] and text not in GEMMA4_MARKUP
        if added["id"] < size or text != "<image_soft_token>":  # those of Gemma 3 that read no images lack its row
            entries[added["id"]] = (text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
    if max(entries) >= size:
        raise ValueError(f"the tokenizer has {max(entries) + 1} tokens, but the model only {size} embeddings")
    padded = [entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]

    ids = {text: token for token, (text, _) in entries.items()}
    roles: dict[str, int] = {}
    others: dict[str, int] = {}
    for role in ("bos", "eos", *NAMED_TOKENS):
        named = options.get(f"{role}_token")
        token = ids.get(named["content"] if isinstance(named, dict) else named, config.get(f"{role}_token_id"))
        if isinstance(token, int) and 0 <= token < size:
            (others if role in NAMED_TOKENS else roles)[role] = token
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    adds_bos = bool(options.get("add_bos_token", _opens_with_a_token(spec)))
    tokens, types = [text for text, _ in padded], [int(kind) for _, kind in padded]
    if model.get("byte_fallback"):
        types = _with_fallbacks(tokens, types, model.get("unk_token") or "<unk>")
        if "<|turn>" in ids and not _adds_space(spec):
            return Vocabulary(GEMMA4, tokens, types, merges, roles, adds_bos=True, named=others)
        return _with_scores(Vocabulary(SENTENCEPIECE, tokens, types, merges, roles, adds_bos, named=others), spec)
    return Vocabulary(_pre_tokenizer_name(spec), tokens, types, merges, roles, adds_bos, named=others)


def steps_of(spec: Json, stage: str, listed_as: str) -> dict[str, Json]:
    """A stage of the tokenizer is absent, one step, or a list of steps."""
    top = spec.get(stage) or {}
    return {step["type"]: step for step in top.get(listed_as, [top]) if step}


def _opens_with_a_token(spec: Json) -> bool:
    template = steps_of(spec, "post_processor", "processors").get("TemplateProcessing")
    return template is not None and "SpecialToken" in template["single"][0]


def _with_fallbacks(tokens: list[str], types: list[int], unknown: str) -> list[int]:
    return [
        int(TokenType.BYTE if BYTE_TOKEN.fullmatch(text) else TokenType.UNKNOWN if text == unknown else kind)
        for text, kind in zip(tokens, types, strict=True)
    ]


def _with_scores(vocabulary: Vocabulary, spec: Json) -> Vocabulary:
    """The file lists SentencePiece's merges in the order of their tokens' scores, so ranks can stand in for those."""
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(vocabulary.merges)))}
    tokens = [  # llama.cpp looks for added tokens before it has replaced spaces
        text.replace(SPACE, " ") if kind == TokenType.USER_DEFINED and not text.strip(SPACE) else text
        for text, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
    ]
    scores = [-float(ranks.get(text, len(vocabulary.merges))) for text in vocabulary.tokens]
    scored = replace(vocabulary, tokens=tokens, merges=[], scores=scores, adds_space=_adds_space(spec))
    if not set(map(" ".join, scored_merges(scored))) <= set(vocabulary.merges):
        raise ValueError(unsupported("tokenizer: it falls back to bytes, but its merges are not SentencePiece's"))
    return scored


def _adds_space(spec: Json) -> bool:
    steps = steps_of(spec, "normalizer", "normalizers") | steps_of(spec, "pre_tokenizer", "pretokenizers")
    if "Replace" in steps and steps.get("Split", {}).get("pattern") == {"String": " "}:
        del steps["Split"]  # no space is left for it to find
    if others := steps.keys() - {"Prepend", "Replace", "Metaspace"}:
        raise ValueError(unsupported(f"step {min(others)!r} in a SentencePiece tokenizer"))
    if "Metaspace" in steps:
        return steps["Metaspace"].get("prepend_scheme") != "never" and steps["Metaspace"].get("add_prefix_space", True)
    if steps.get("Replace", {}).get("content") != SPACE:
        raise ValueError(unsupported(f"tokenizer: it falls back to bytes, but does not write spaces as {SPACE}"))
    return "Prepend" in steps


def _pre_tokenizer_name(spec: Json) -> str:
    steps = steps_of(spec, "pre_tokenizer", "pretokenizers")
    pattern = steps.get("Split", {}).get("pattern", {}).get("Regex")
    if "ByteLevel" in steps and not steps["ByteLevel"].get("add_prefix_space"):
        for name, rules in PRE_TOKENIZERS.items():
            if (rules.pattern, rules.single_digits) == (pattern, "Digits" in steps):
                return name
    raise ValueError(unsupported("pre-tokenizer", PRE_TOKENIZERS))
