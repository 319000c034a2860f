"""Each kind of model that reads images, as a small `transformers` model with its processor and its conversion."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from pflash import _native
from pflash.models.convert.conversion import convert, convert_projector
from pflash.models.model_file import ModelFile
from pflash.models.vision.families import FAMILIES
from pflash.models.vision.projector import Projector
from pflash_tools.synth import PRESETS, synthetic_vocabulary
from pflash_tools.synth_projectors import with_image_marks
from support.decoding import DECODE, PREFILL, feed
from support.gemma import small_vocabulary
from support.seeded_gemmas import GEMMAS, finish_gemma
from support.seeded_models import COMMON, HYBRID, VOCABULARY, draw_weights, save_tokenizer

# Heads of 72, and networks whose width fills no group, as in the published towers.
_WIDE = {"hidden_size": 288, "intermediate_size": 80}
_SIGLIP = {"num_hidden_layers": 2, "num_attention_heads": 4}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 4, "position_embedding_size": 840, "patch_size": 4}
_LARGE = _GEMMA4 | _WIDE | {"head_dim": 72, "standardize": True}
_SMALL = _GEMMA4 | {"hidden_size": 256, "intermediate_size": 96, "use_clipped_linears": True}
_UNIFIED = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 128, "output_proj_dims": 128}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
_IMAGE_TOKENS = {"qwen35": "<|image_pad|>", "llama": "<image>", "gemma3": "<image_soft_token>", "gemma4": "<|image|>"}


def _qwen():
    sizes = {"depth": 2, "num_heads": 4, "patch_size": 4, "num_position_embeddings": 256, "out_hidden_size": 256}
    config = transformers.Qwen3_5Config(text_config=COMMON | HYBRID, vision_config=_WIDE | sizes)
    bounds = {"shortest_edge": 64 * 8**2, "longest_edge": 4096 * 8**2}
    return config, transformers.Qwen2VLImageProcessorPil(patch_size=4, size=bounds, **_COLOURS)


def _idefics():
    tower = _SIGLIP | {"hidden_size": 128, "intermediate_size": 96, "patch_size": 4, "image_size": 32}
    config = transformers.Idefics3Config(text_config=COMMON, vision_config=tower, scale_factor=4, pad_token_id=0)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    return config, transformers.Idefics3ImageProcessorPil(**sizes, **_COLOURS)


def _gemma3():
    tower = _SIGLIP | _WIDE | {"patch_size": 14, "image_size": 168, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=GEMMAS["gemma3"](), vision_config=tower, mm_tokens_per_image=36)
    return config, transformers.Gemma3ImageProcessorPil(size={"height": 168, "width": 168}, **_COLOURS)


def _gemma4(text, tower, sight="vision"):
    text.use_bidirectional_attention = sight
    config = transformers.Gemma4Config(text_config=text, vision_config=tower)
    return config, transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)


def _global_only_at_the_end():
    """Some versions of llama.cpp let an image see ahead in global layers too. In the last, no later token notices."""
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    sizes = {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 0, "sliding_window": 100}
    return transformers.Gemma4TextConfig(**COMMON | sizes, layer_types=kinds)


def _unified():
    """Its own processor needs torchvision, and gives what Gemma 4's does with patches as large as tokens."""
    text = GEMMAS["gemma4"]().to_dict() | {"use_bidirectional_attention": "vision", "model_type": "gemma4_unified_text"}
    config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=_UNIFIED)
    return config, transformers.Gemma4ImageProcessorPil(patch_size=8, pooling_kernel_size=1, max_soft_tokens=70)


TOWERS = {
    "qwen35": _qwen,
    "llama": _idefics,
    "gemma3": _gemma3,
    "gemma4": lambda: _gemma4(_global_only_at_the_end(), _SMALL | {"standardize": True}),
    "gemma4-past-f16": lambda: _gemma4(GEMMAS["gemma4"](), _LARGE),
    "gemma4-small": lambda: _gemma4(GEMMAS["gemma4-small"](), _SMALL, None),
    "gemma4-unified": _unified,
}


def drawing(width, height, seed=0):
    """Noise under a few shapes, so that both fine and coarse things matter."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    for _ in range(4):
        left, top = random.integers(0, (width, height))
        colour = tuple(random.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).ellipse((left, top, left + width // 2, top + height // 2), colour)
    return image


def prompt_with_images(tower, projector, parts):
    """`parts` are images and runs of tokens."""
    tokens, inserts = [], []
    for part in parts:
        if isinstance(part, Image.Image):
            patches = projector.patches(part)
            inserts += tower.encode(patches, len(tokens))
            part = patches.layout.tokens
        tokens += list(part)
    return tokens, inserts


def logits_with_images(decoder, tower, projector, parts, decoded=0):
    """Returns the prompt, which of its tokens are embeddings, and all logits."""
    tokens, inserts = prompt_with_images(tower, projector, parts)
    sequence, count = decoder.new_sequence(), len(tokens) - decoded
    fed = _native.Feed(sequence, tokens[:count], count, inserts=inserts)
    logits = [_native.Pass(decoder, [fed], PREFILL).finish().copy()]
    logits += [feed(decoder, sequence, [token], DECODE).copy() for token in tokens[count:]]
    is_image = np.zeros(len(tokens), bool)
    for insert in inserts:
        is_image[insert.position : insert.position + insert.rows] = True
    return np.array(tokens), is_image, np.concatenate(logits)


@dataclass
class SeededTower:
    reference: "transformers.PreTrainedModel"
    processor: "transformers.BaseImageProcessor"
    folder: Path

    @property
    def paths(self):
        return self.folder / "model.gguf", self.folder / "mmproj.gguf"

    def projector(self):
        return Projector(self.paths[1], ModelFile(self.paths[0]), getattr(self.processor, "max_soft_tokens", None))

    def logits(self, tokens, is_image, images):
        config, inputs = self.reference.config, dict(self.processor([images], return_tensors="pt"))
        inputs = {name: values for name, values in inputs.items() if not name.startswith("num_")}
        if config.model_type != "idefics3":
            kinds = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
            inputs[kinds] = torch.tensor(is_image[None]).int()
        ids = torch.tensor(np.where(is_image, config.image_token_id, tokens)[None]).long()
        if (
            config.model_type == "gemma4_unified"
        ):  # unlike its `generate`, its `forward` sees ahead in global layers too
            rows = torch.zeros(1, len(tokens), 1)
            inputs["attention_mask"] = self.reference.create_masks_for_generate(
                config, rows, None, None, None, inputs[kinds]
            )
        with torch.no_grad():
            return self.reference(input_ids=ids, **inputs).logits[0].numpy()


def save_seeded_tower(name, folder):
    architecture, (config, processor) = name.partition("-")[0], TOWERS[name]()
    if architecture.startswith("gemma"):
        words = small_vocabulary(architecture, VOCABULARY)
    else:
        words = with_image_marks(synthetic_vocabulary(replace(PRESETS["tiny-llama"], vocabulary=VOCABULARY)), name)
        words.tokens[256], words.merges[0] = "ĊĊ", "Ċ Ċ"  # an empty line, which llama.cpp takes for one token
    config.image_token_id = words.tokens.index(_IMAGE_TOKENS[architecture])
    if name == "qwen35":
        config.vision_start_token_id = words.tokens.index(FAMILIES["qwen3vl_merger"].marks[0])

    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        draw_weights(model)
        if architecture.startswith("gemma"):
            finish_gemma(name.removesuffix("-past-f16"), model, folder)
        else:
            save_tokenizer(folder, words)
        for key, values in model.state_dict().items():
            _adjust(key, values, name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    made = SeededTower(model, processor, folder)
    convert(folder, made.paths[0], "f16", name)
    convert_projector(folder, made.paths[1], "f16", name)
    return made


def _adjust(key, values, name):
    if values.ndim > 3:  # a convolution
        values.copy_((values * values[0].numel() ** -0.5 / values.std()).half())
    elif key.endswith(("input_min", "input_max")) and name == "gemma4":  # llama.cpp bounds a shared input in place
        values.fill_(-1.5 if key.endswith("min") else 1.5)
    elif key.endswith(("put_min", "put_max")):  # tight, and different for each matrix
        values.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
    elif key.endswith(("std_bias", "std_scale")):
        values.normal_(1, 0.3).mul_(10 if key.endswith("bias") else 1)
    elif key.endswith("text_model.embed_tokens.weight"):  # as large as an image's, which would drown them
        values.mul_(16)
    elif key.endswith("language_model.norm.weight") and name.startswith("gemma"):  # or it repeats its last token
        values.normal_(-1 if name == "gemma3" else 0, 1)
    elif "position_embedding" in key or "pos_embed" in key:
        values.mul_(8)
    elif (
        name.endswith("past-f16") and "vision_tower" in key and "layernorm" in key
    ):  # the residual and the gated values overflow
        values.mul_(1e5 if ".post_" in key else 400 if "pre_feedforward" in key else 1)
