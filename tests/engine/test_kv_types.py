"""Each KV type against `transformers` with a cache that `gguf` rounds."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize

from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from support.decoding import all_logits, random_tokens
from support.scripted import scripted_server

BYTES_PER_32 = {"f16": 64, "bf16": 64, "q8_0": 34, "q4_0": 18}


class RoundedCache(transformers.DynamicCache):
    def update(self, keys, values, *rest, **options):
        kinds = (GGMLQuantizationType[name.upper()] for name in self.types)
        keys, values = (
            torch.tensor(dequantize(quantize(rows.contiguous().numpy(), kind), kind)).float()
            for rows, kind in zip((keys, values), kinds, strict=True)
        )
        return super().update(keys, values, *rest, **options)


@pytest.mark.parametrize(
    "types", [("q4_0", "q4_0"), ("q8_0", "q4_0"), ("q4_0", "bf16"), ("bf16", "q8_0")], ids="/".join
)
def test_logits_are_those_of_a_rounded_cache(seeded, device, types):
    model, tokens = seeded("qwen3"), random_tokens(300)
    cache = RoundedCache()
    cache.types = types
    with torch.no_grad():
        wanted = model.reference(torch.tensor(tokens)[None], past_key_values=cache).logits[0]
    decoder = load_decoder(ModelFile(model.gguf), device.backend, kv=types)
    logits = torch.tensor(all_logits(decoder, tokens, (70, 257), decoded=6))
    # A value that falls on the other side of a step moves later ones, so the two differ by a part of the whole effect.
    effect = (torch.tensor(model.logits(tokens)) - wanted).norm(dim=-1)
    for rows in (slice(0, 294), slice(294, 300)):
        assert (logits - wanted)[rows].norm(dim=-1).mean() < (0.6 if "q4_0" in types else 1) * effect[rows].mean()
    assert decoder.kv_bytes_per_token == 3 * 2 * 128 // 32 * sum(BYTES_PER_32[name] for name in types)


@pytest.mark.setting("key_type", "value_type")
def test_the_flags_choose_each_side(synthetic):
    held = {}
    for types in (("f16", "f16"), ("q4_0", "f16"), ("q4_0", "q8_0")):
        with scripted_server(synthetic("tiny-llama"), key_type=types[0], value_type=types[1]) as server:
            server.ask("Hello.")
            held[types] = server.service.target.engine.cache.bytes_held / sum(BYTES_PER_32[name] for name in types)
    assert len(set(held.values())) == 1 and held["f16", "f16"] > 0
