"""Small encoders with random weights, as `transformers` saves and runs them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from pflash.models.convert.conversion import convert
from pflash_tools.synth import synthetic_unigrams

WINDOW = 80


@dataclass
class Reference:
    folder: Path
    gguf: Path
    first_token_only: bool = False

    def __post_init__(self):
        self.model = transformers.AutoModel.from_pretrained(self.folder, dtype=torch.float32).eval()
        self.tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def embed_ids(self, ids):
        with torch.no_grad():
            rows = self.model(torch.tensor([ids])).last_hidden_state[0]
        return (rows[0] if self.first_token_only else rows.mean(0)).numpy()

    def embed(self, texts):
        return np.stack([self.embed_ids(self.tokenizer.encode(text).ids) for text in texts])


def save_seeded_encoder(kind, folder):
    """BERT has WordPiece, heads of 32 and the mean. XLM-RoBERTa has unigrams, heads of 64 and the first token."""
    is_bert = kind == "bert"
    tokenizer = _word_piece() if is_bert else _unigram()
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 192, "max_position_embeddings": 100}
    sizes |= {"num_attention_heads": 4 if is_bert else 2, "type_vocab_size": 2 if is_bert else 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=tokenizer.get_vocab_size() + 5, **sizes)
    model = transformers.AutoModel.from_config(config)
    for name, values in model.named_parameters():
        values.data = (torch.randn_like(values) * 0.12 + name.endswith("LayerNorm.weight")).half().float()
    model.save_pretrained(folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": WINDOW}))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": is_bert, "pooling_mode_cls_token": not is_bert}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    convert(folder, folder / "model.gguf", "f16", kind)
    return Reference(folder, folder / "model.gguf", not is_bert)


def _word_piece():
    marks, plain = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], synthetic_unigrams(900).tokens[5:]
    pieces = [*plain[:94], *(text[1:] if text[0] == "▁" else f"##{text}" for text in plain)]
    ids = {text: token for token, text in enumerate(dict.fromkeys(marks + pieces))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(marks)
    return tokenizer


def _unigram():
    tokens = synthetic_unigrams(900).tokens
    scores = np.random.default_rng(0).uniform(-9, -5, len(tokens)).astype(np.float32).tolist()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(list(zip(tokens, scores, strict=True)), 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    tokenizer.add_special_tokens(tokens[:4])
    return tokenizer
