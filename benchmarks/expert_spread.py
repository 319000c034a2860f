"""How evenly a mixture's routers spread the benchmarks' text over the experts.

Each router is given its block's input, in place of the residual after the block's mixer.
"""

import argparse
from pathlib import Path

import numpy as np

from pflash import _native
from pflash.compression.assets.head import HeadSpec
from pflash.compression.scoring.native_head import load_head
from pflash.models.model_file import ModelFile
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.devices import open_device
from pflash_tools.bench_text import message_of_length


def loads(model: ModelFile, backend: _native.Backend, tokens: list[int], block: int) -> np.ndarray:
    """How many tokens choose each expert."""
    decoder, head = load_head(model, HeadSpec({block: (0,)}, False), backend)
    reading = _native.Reading(head, len(tokens), 1, True)
    reading.read([_native.Feed(decoder.new_sequence(), tokens)], np.arange(len(tokens)), np.full(len(tokens), -1))
    layer = model.shape.layers[block]
    roles = layer.roles(model.shape.width)
    norm, router = (model.tensors[f"blk.{block}.{next(iter(roles[role]))}"].floats() for role in ("ffn_norm", "router"))
    ratings = (reading.features(0, len(tokens)).reshape(len(tokens), -1) * norm) @ router.T
    return np.bincount(np.argsort(-ratings)[:, : layer.feed_forward.chosen].ravel(), minlength=len(router))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    model = ModelFile(arguments.model)
    backend = open_device(arguments.device, arguments.threads, "fastest").backend
    text = message_of_length(Renderer(ChatTemplate.of(model), model.tokenizer), arguments.tokens, 0)
    blocks = model.shape.attention_blocks
    for block in sorted({blocks[0], blocks[len(blocks) // 2], blocks[-1]}):
        load = loads(model, backend, model.tokenizer.encode(text)[0], block)
        print(
            f"block {block}: {np.count_nonzero(load)} of {len(load)} experts used, the busiest at "
            f"{load.max() / load.mean():.1f} times the mean, standard deviation {load.std() / load.mean():.2f} of it"
        )


if __name__ == "__main__":
    main()
