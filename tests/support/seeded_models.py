import json
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers
import torch
import transformers
from gguf import TokenType
from tokenizers import pre_tokenizers

from pflash.models.convert.conversion import convert
from pflash_tools.synth import CHAT_TEMPLATE, PRESETS, synthetic_vocabulary
from support.seeded_gemmas import GEMMAS, finish_gemma

VOCABULARY = 512
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
HYBRID = {"num_hidden_layers": 5, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**COMMON, tie_word_embeddings=True),
    "qwen2": lambda: transformers.Qwen2Config(**COMMON),
    "qwen3": lambda: transformers.Qwen3Config(**COMMON, head_dim=128),
    "qwen35": lambda: transformers.Qwen3_5TextConfig(**COMMON | HYBRID),
    # Sizes that fill no vector, which only the CPU runs.
    "odd": lambda: transformers.Qwen3_5TextConfig(
        **COMMON | HYBRID | {"hidden_size": 52, "intermediate_size": 72, "head_dim": 24},
        linear_key_head_dim=12,
        linear_value_head_dim=20,
        linear_conv_kernel_dim=3,
    ),
}


@dataclass
class SeededModel:
    reference: transformers.PreTrainedModel
    folder: Path
    gguf: Path

    def logits(self, tokens):
        with torch.no_grad():
            return self.reference(torch.tensor(tokens, dtype=torch.long)[None]).logits[0].numpy()


def draw_weights(model):
    """The usual initialisation leaves norms and biases neutral and attention flat, which would hide mistakes."""
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.uniform_(-6, 1)
        elif parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
        parameter.copy_(parameter.half())


def remember_long(model):
    """A hybrid's heads then neither forget nor overwrite much in a thousand tokens. Their rate of writing has no bias,
    so one channel of the residual is held constant for it."""
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.uniform_(-11, -8)
        elif key.endswith("embed_tokens.weight"):
            parameter *= 16
            parameter[:, 0] = 4
        elif key.endswith(("out_proj.weight", "o_proj.weight", "down_proj.weight")):
            parameter[0] = 0
        elif key.endswith("in_proj_b.weight"):
            parameter[:, 0] = -2
        parameter.copy_(parameter.half())


def save_seeded_model(name, folder, config=None, adjust=lambda model: None):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config or (CONFIGS | GEMMAS)[name](), dtype=torch.float32
    ).eval()
    with torch.no_grad():
        draw_weights(model)
        adjust(model)
        finish_gemma(name, model, folder) if name in GEMMAS else save_tokenizer(folder)
    model.save_pretrained(folder)
    convert(folder, folder / "model.gguf", "f16", name)
    return SeededModel(model, folder, folder / "model.gguf")


def save_tokenizer(folder, vocabulary=None):
    vocabulary = vocabulary or synthetic_vocabulary(replace(PRESETS["tiny-llama"], vocabulary=VOCABULARY))
    first_reserved = vocabulary.types.index(TokenType.CONTROL)
    plain = {text: token for token, text in enumerate(vocabulary.tokens[:first_reserved])}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(plain, [tuple(merge.split()) for merge in vocabulary.merges])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(vocabulary.tokens[first_reserved:])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE})
    )
