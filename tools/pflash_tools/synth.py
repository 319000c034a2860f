"""Writes a model with a real shape and seeded random weights, for benchmarks and tests."""

import argparse
import math
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice, product
from pathlib import Path
from string import ascii_letters, ascii_lowercase
from typing import Any

from gguf import TokenType
from numpy.typing import NDArray

from pflash.compression.assets.asset_file import HEAD
from pflash.compression.assets.bundled import FOLDERS
from pflash.errors import ModelError
from pflash.models.architectures import ARCHITECTURES, interleaved
from pflash.models.bpe import SPACE
from pflash.models.convert.writing import write_model
from pflash.models.encoder.file import STANDS_IN_FOR
from pflash.models.encoder.shape import EncoderShape
from pflash.models.encoder.vocabulary import EncoderVocabulary
from pflash.models.gguf_file import GgufFile
from pflash.models.layers import DeltaNet, Experts, FeedForward
from pflash.models.rope import proportional_divisors
from pflash.models.shape import ROPE_DIVISORS, ModelShape, Multipliers
from pflash.models.tensor_types import TENSOR_TYPES, TYPE_NAMED, TensorType
from pflash.models.vocabulary import BYTE_SPELLINGS, Vocabulary
from pflash_tools.gemma_shapes import GEMMA_PRESETS
from pflash_tools.gemma_vocabularies import TEMPLATES, gemma_vocabulary
from pflash_tools.random_weights import random_tensor
from pflash_tools.synth_drafts import DRAFT_PRESETS, synthesize_draft
from pflash_tools.synth_projectors import PROJECTOR_PRESETS, synthesize_projector, with_image_marks


def preset(
    architecture: str,
    heads: tuple[int, int, int, int],  # query heads, KV heads, head size and rotary size
    delta: DeltaNet | None = None,
    blocks: int = 4,
    width: int = 256,
    ffn_width: int = 512,
    vocabulary: int = 2048,
    context: int = 32768,
    tied: bool = False,
    experts: Experts | None = None,
) -> ModelShape:
    row = ARCHITECTURES[architecture]
    attention = row.attention(*heads)
    mixers = interleaved(delta, attention, blocks, 4) if delta else [attention] * blocks
    layers = row.layers(mixers, experts or FeedForward(ffn_width))
    multipliers = Multipliers(12, 0.25, 0.125, 6) if row.has_multipliers else None
    return ModelShape(
        architecture, vocabulary, width, layers, 1e7 if delta else 1e6, 1e-6, context, tied, multipliers=multipliers
    )


_QWEN_VOCABULARY = 248320
_qwen35 = partial(preset, "qwen35", vocabulary=_QWEN_VOCABULARY, context=262144)
PRESETS = {
    "qwen3.8-27b": _qwen35((24, 4, 256, 64), DeltaNet(16, 48), blocks=64, width=5120, ffn_width=17408),
    "qwen3.5-0.8b": _qwen35((8, 2, 256, 64), DeltaNet(16, 16), blocks=24, width=1024, ffn_width=3584, tied=True),
    "qwen3.5-35b-a3b": preset(
        "qwen35moe",
        (16, 2, 256, 64),
        DeltaNet(16, 32),
        blocks=40,
        width=2048,
        vocabulary=_QWEN_VOCABULARY,
        context=262144,
        experts=Experts(256, 8, 512, 512),
    ),
    "smollm2-135m": preset("llama", (9, 3, 64, 64), None, 30, 576, 1536, vocabulary=49152, context=8192, tied=True),
    "tiny-llama": preset("llama", (4, 2, 64, 64), tied=True),
    "tiny-qwen2": preset("qwen2", (4, 2, 64, 64)),
    "tiny-qwen3": preset("qwen3", (4, 2, 128, 128)),
    "tiny-qwen35": preset("qwen35", (2, 1, 256, 64), DeltaNet(2, 4), blocks=8),
    "tiniest-qwen35": preset("qwen35", (1, 1, 32, 16), DeltaNet(1, 1), width=32, ffn_width=32),  # for soaks
    "tiny-qwen3moe": preset("qwen3moe", (4, 2, 128, 128), experts=Experts(8, 2, 256)),
    "tiny-qwen35moe": preset("qwen35moe", (2, 1, 256, 64), DeltaNet(2, 4), experts=Experts(8, 2, 256, 256)),
    "tiny-granitemoe": preset("granitemoe", (4, 2, 64, 64), tied=True, experts=Experts(8, 2, 256)),
    **GEMMA_PRESETS,
}
ENCODER_PRESETS = {
    "granite-107m": EncoderShape(250002, 384, 6, heads=12, ffn_width=1536, positions=512, window=512, pooling="first"),
    "tiny-encoder": EncoderShape(2048, 64, blocks=2, heads=2, ffn_width=128, positions=128, window=128),
}
_DEFAULT_ENCODER = "530c09f5119c0a31"  # its fingerprint

_PRE_TOKENIZERS = {"llama": "llama-bpe", "qwen2": "qwen2", "qwen3": "qwen2", "qwen35": "qwen35", "granite": "refact"}
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    types = [kind.name.lower() for kind in TENSOR_TYPES]
    parser.add_argument(
        "preset", type=str.lower, choices=[*PRESETS, *ENCODER_PRESETS, *DRAFT_PRESETS, *PROJECTOR_PRESETS]
    )
    parser.add_argument("output", metavar="OUT.gguf", type=Path)
    parser.add_argument("--type", type=str.lower, choices=types, default="q8_0", help="of the matrices; default: q8_0")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument(
        "--vocabulary", metavar="GGUF", type=Path, help="take this file's tokenizer; its header is enough"
    )
    parser.add_argument("--image-tokens", action="store_true", help="give the vocabulary those that a projector needs")


def run(arguments: argparse.Namespace) -> None:
    kind = TYPE_NAMED[arguments.type.upper()]
    if tower := PROJECTOR_PRESETS.get(arguments.preset):
        if arguments.vocabulary or arguments.image_tokens:
            raise ModelError("a projector has no vocabulary")
        synthesize_projector(tower, arguments.output, kind, arguments.seed)
    elif draft := DRAFT_PRESETS.get(arguments.preset):
        synthesize_draft(draft, arguments.output, kind, arguments.seed, arguments.vocabulary)
    else:
        shape = PRESETS.get(arguments.preset) or ENCODER_PRESETS[arguments.preset]
        synthesize(shape, arguments.output, kind, arguments.seed, arguments.vocabulary, arguments.image_tokens)


def synthesize(
    shape: ModelShape | EncoderShape,
    path: Path,
    kind: TensorType,
    seed: int = 0,
    vocabulary: Path | None = None,
    image_tokens: bool = False,
) -> None:
    """Those with the shapes of the default drafter and encoder pass for them, so that the bundled assets are used."""
    fixed, gains, lender = {}, {}, GgufFile(vocabulary, tensors=False) if vocabulary else None
    if lender and (size := len(lender.get("tokenizer.ggml.tokens", list))) > shape.vocabulary:
        raise lender.error(f"it has {size} tokens, and this preset has room for {shape.vocabulary}")
    if isinstance(shape, EncoderShape):
        metadata = (EncoderVocabulary.read(lender) if lender else synthetic_unigrams(shape.vocabulary)).metadata()
        metadata |= {STANDS_IN_FOR: _DEFAULT_ENCODER} if shape == ENCODER_PRESETS["granite-107m"] else {}
    else:
        words = _padded(Vocabulary.read(lender), shape.vocabulary) if lender else synthetic_vocabulary(shape)
        if image_tokens or shape.vocabulary == _QWEN_VOCABULARY:  # the real one has them
            words = with_image_marks(words, shape.architecture)
        metadata = {"tokenizer.chat_template": chat_template_for(words)} | words.metadata()
        if shape == PRESETS["smollm2-135m"]:
            head = GgufFile(FOLDERS["llama:576:30:49152"] / HEAD.file_name)
            fixed[f"blk.{shape.blocks // 2}.attn_norm.weight"] = head.tensors[f"{HEAD.prefix}.fingerprint"].floats()
        if isinstance(shape.layers[0].feed_forward, Experts) and not shape.tied:
            # Random mixers add nearly the same to every token, which would send all tokens to the same few experts.
            gains["token_embd.weight"] = 2 * math.sqrt(shape.width * shape.blocks)
        if shape.has_rope_divisors:
            fixed[ROPE_DIVISORS] = proportional_divisors(shape, 0.25)
        for block, it in shape.attentions.items():
            if it.head_norms and shape.multipliers:  # or attention would be far sharper than in a trained model
                gains[f"blk.{block}.attn_k_norm.weight"] = it.head_size**-0.5 / shape.multipliers.attention

    def source(name: str, size: tuple[int, ...], stored_as: TensorType) -> NDArray[Any]:
        return fixed[name] if name in fixed else random_tensor(seed, name, size, stored_as, gains.get(name, 1))

    write_model(path, shape, {"general.name": "random weights"} | metadata, kind, source)


def chat_template_for(words: Vocabulary) -> str:
    return next((template for opener, template in TEMPLATES.items() if opener in words.tokens), CHAT_TEMPLATE)


def _padded(words: Vocabulary, size: int) -> Vocabulary:
    spare = range(len(words.tokens), size)
    return replace(
        words,
        tokens=[*words.tokens, *(f"[PAD{token}]" for token in spare)],
        types=[*words.types, *[int(TokenType.UNUSED)] * len(spare)],
        scores=words.scores and [*words.scores, *[0.0] * len(spare)],
    )


def synthetic_unigrams(size: int) -> EncoderVocabulary:
    """All of printable ASCII, then ever longer runs of letters, with and without a space before them."""
    marks = {
        "<s>": TokenType.CONTROL,
        "<pad>": TokenType.CONTROL,
        "</s>": TokenType.CONTROL,
        "<unk>": TokenType.UNKNOWN,
    }
    runs = (
        "".join(run) for length in count(1) for run in product(SPACE + ascii_lowercase, *[ascii_lowercase] * length)
    )
    plain = list(islice(chain(SPACE, map(chr, range(33, 127)), runs), size - len(marks)))
    types = [*map(int, marks.values()), *[int(TokenType.NORMAL)] * len(plain)]
    return EncoderVocabulary([*marks, *plain], types, opening=0, closing=2, unknown=3, scores=[-1.0] * size)


def synthetic_vocabulary(shape: ModelShape) -> Vocabulary:
    """All bytes, then runs of two, three and four letters until the vocabulary is full."""
    is_gemma = shape.architecture.startswith("gemma")
    space = SPACE if is_gemma else BYTE_SPELLINGS[ord(" ")]
    openings = [first + second for first, second in product(space + ascii_letters, ascii_lowercase)]
    inner_pairs = [first + second for first, second in product(ascii_lowercase, repeat=2)]
    candidates = chain(
        (tuple(pair) for pair in openings), product(openings, ascii_lowercase), product(openings, inner_pairs)
    )
    if is_gemma:
        return gemma_vocabulary(shape.architecture, shape.vocabulary, candidates)
    merges = list(islice(candidates, shape.vocabulary - 256 - len(_CONTROLS) - len(_MARKUP)))
    plain = [BYTE_SPELLINGS[byte] for byte in range(256)] + ["".join(merge) for merge in merges]
    kinds = (
        [TokenType.NORMAL] * len(plain) + [TokenType.CONTROL] * len(_CONTROLS) + [TokenType.USER_DEFINED] * len(_MARKUP)
    )
    return Vocabulary(
        pre=_PRE_TOKENIZERS[shape.architecture.removesuffix("moe")],
        tokens=plain + _CONTROLS + _MARKUP,
        types=[int(kind) for kind in kinds],
        merges=[" ".join(merge) for merge in merges],
        roles={"bos": len(plain), "eos": len(plain) + _CONTROLS.index("<|im_end|>")},
    )
