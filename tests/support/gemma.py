"""Gemma's tokenizers, small, as checkpoints have them."""

from dataclasses import replace

import transformers
from gguf import TokenType

from pflash.models.bpe import SPACE
from pflash_tools.synth import PRESETS, chat_template_for, synthetic_vocabulary


def small_vocabulary(architecture, size=2048):
    return synthetic_vocabulary(replace(PRESETS["tiny-llama"], architecture=architecture, vocabulary=size))


def reference_tokenizer(vocabulary):
    """Gemma 3's runs of white space and HTML tags are added tokens, and Gemma 4's markup is special."""
    ids = {text.replace(" ", SPACE): token for token, text in enumerate(vocabulary.tokens)}
    merges = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    kinds = list(zip(ids, vocabulary.types, strict=True))
    special = [text for text, kind in kinds if kind == TokenType.CONTROL]
    added = [text for text, kind in kinds if kind == TokenType.USER_DEFINED]
    if merges:
        special, added = special + added, []
    else:
        # As in the published file, the longest runs of white space are joined first.
        scores = dict(zip(ids, vocabulary.scores, strict=True)) | {text: len(text) for text in added}
        merges = transformers.tokenization_utils_base.generate_merges(ids, scores)
    options = {"mask_token": None, "add_bos_token": True, "chat_template": chat_template_for(vocabulary)}
    tokenizer = transformers.GemmaTokenizer(ids, merges, extra_special_tokens=special[4:], **options)
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in added])
    return tokenizer


def save_gemma_tokenizer(folder, architecture, size):
    reference_tokenizer(small_vocabulary(architecture, size)).save_pretrained(folder)
