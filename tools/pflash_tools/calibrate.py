"""Finds a drafter's retrieval heads and writes a head file. It needs neither PyTorch nor outside data."""

import argparse
import logging
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pflash import _native
from pflash.compression.assets.asset_file import HEAD
from pflash.compression.assets.head import HeadSpec
from pflash.compression.scoring.lexical import Lexicon
from pflash.compression.scoring.native_head import load_head, real_attention
from pflash.compression.scoring.windows import OVERLAP, window_size, windows_of, with_lead_in
from pflash.config.command_line import add_flags
from pflash.models.model_file import ModelFile
from pflash.prompt.chat import parse_chat
from pflash.prompt.prompt import Span
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.devices import Device
from pflash_tools.asset_writing import head_contents, write_asset
from pflash_tools.corpus.composing import PLAIN_STYLES, Composer, Document
from pflash_tools.corpus.library import library_sets
from pflash_tools.options import DEVICE_FLAGS, check_output, count, open_model
from pflash_tools.progress import progress

log = logging.getLogger(__name__)

_TOKENS, _PER_DOCUMENT = 3000, 15
_HEADS = 4
_BLOCK_COST = 0.08  # a head at the last block must score this much better than one at the first, which costs nothing
_SHARPNESSES, _LEXICAL_WEIGHTS = (1.0, 1.5, 2.0), (0.1, 0.3, 0.5, 0.7, 0.9)
_DEFAULTS = {"query_parser": "latest_user", "segment_tokens": "128", "fallback_spread": "off", "recall_floor": "1.25"}


@dataclass(frozen=True)
class _Trial:
    """One question. Masses are over the document's tokens."""

    by_head: NDArray[np.float32]  # [heads of all blocks, tokens]
    by_words: NDArray[np.float64]
    starts: NDArray[np.int64]  # of the passages
    gold: int

    def reciprocal_rank(self, mass: NDArray[np.floating]) -> NDArray[np.float64]:
        """Of the gold passage, for each row of `mass`."""
        densities = np.add.reduceat(mass, self.starts, axis=-1) / np.diff(self.starts, append=mass.shape[-1])
        return np.asarray(1 / (~(densities < densities[..., self.gold, None])).sum(axis=-1), np.float64)

    def fused(self, heads: list[int], sharpness: float, lexical_weight: float) -> NDArray[np.float64]:
        mass = self.by_head[heads].sum(axis=0, dtype=np.float64) ** sharpness
        return np.asarray((1 - lexical_weight) * mass / (mass.sum() or 1) + lexical_weight * self.by_words, np.float64)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DRAFTER", help="a GGUF path or hf:owner/repo[:type]")
    parser.add_argument(
        "--out", metavar="HEAD.gguf", type=Path, default=Path(HEAD.file_name), help="default: %(default)s"
    )
    parser.add_argument(
        "--documents", type=count, metavar="N", default=4, help="of code, and of prose (default: %(default)s)"
    )
    add_flags(parser, only=DEVICE_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    drafter, device, _ = open_model(arguments.model, arguments)
    check_output("--out", arguments.out, [str(drafter.file.path)])
    spec = calibrate(drafter, device, arguments.documents)
    write_asset(arguments.out, HEAD, drafter, head_contents(spec, _DEFAULTS))
    for block, heads in spec.taps.items():
        print(f"block {block}: heads {', '.join(map(str, heads))}")
    print(f"sharpness {spec.sharpness:g}, lexical weight {spec.lexical_weight:g}")
    print(f"To use it: PFLASH_SCORING_HEAD_GGUF={arguments.out}")


def calibrate(drafter: ModelFile, device: Device, documents: int) -> HeadSpec:
    everything = real_attention(drafter)
    names = [(block, head) for block, heads in everything.taps.items() for head in heads]
    composer = Composer(drafter.tokenizer, _TOKENS, PLAIN_STYLES[:1], "calibration")
    sets = library_sets(documents * _PER_DOCUMENT)
    texts = [text for data in sets for text in islice(composer.documents(data.questions, _PER_DOCUMENT), documents)]
    reader = _Reader(drafter, device, everything)
    trials = [trial for text in progress(texts, "reading") for trial in reader.trials(text)]

    heads = _best_heads(trials, _BLOCK_COST * np.array([block for block, _ in names]) / drafter.shape.blocks)
    by_mix = {
        mix: np.mean([trial.reciprocal_rank(trial.fused(heads, *mix)) for trial in trials])
        for mix in product(_SHARPNESSES, _LEXICAL_WEIGHTS)
    }
    mix = max(by_mix, key=by_mix.__getitem__)
    alone, by_words = (np.mean([t.reciprocal_rank(t.fused(heads, 1, weight)) for t in trials]) for weight in (0, 1))
    summary = "mean reciprocal rank over %d questions: %.2f by attention, %.2f by words, %.2f by both"
    log.info(summary, len(trials), alone, by_words, by_mix[mix])
    if by_mix[mix] <= by_words:
        log.warning("this drafter's attention adds nothing to the question's words")
    chosen = sorted(names[index] for index in heads)
    return HeadSpec({block: tuple(h for b, h in chosen if b == block) for block, _ in chosen}, True, *mix)


def _best_heads(trials: list[_Trial], costs: NDArray[np.float64]) -> list[int]:
    """Each on its own merit: with so few questions, a search among combinations would fit noise."""
    scores = np.mean([trial.reciprocal_rank(trial.by_head) for trial in trials], axis=0) - costs
    return [int(index) for index in np.argsort(-scores, kind="stable")[:_HEADS]]


class _Reader:
    def __init__(self, drafter: ModelFile, device: Device, spec: HeadSpec) -> None:
        self._renderer, self._lexicon = (
            Renderer(ChatTemplate.of(drafter), drafter.tokenizer),
            Lexicon(drafter.tokenizer),
        )
        self._decoder, self._head = load_head(drafter, spec, device.backend)
        self._size = window_size(drafter.shape.context)

    def trials(self, document: Document) -> list[_Trial]:
        """The questions follow the document as further messages, but each is read apart, as in serving."""
        texts = [document.text.decode(), *(ask.question for ask in document.asks)]
        prompt = self._renderer.prompt(parse_chat([{"role": "user", "content": text} for text in texts]))
        rows, *questions = (prompt.token_span(located.content) for located in prompt.rendering.spans)
        reading = _native.Reading(self._head, len(prompt), 1, True)
        windows = windows_of(prompt.tokens, Span(0, rows.end), self._size)
        for span, lead_in in [*((window, OVERLAP) for window in windows), *((question, 0) for question in questions)]:
            tokens = with_lead_in(prompt, span, lead_in)
            slots = np.append(np.full(len(tokens) - span.size, -1), np.arange(*span))
            reading.read([_native.Feed(self._decoder.new_sequence(), tokens)], slots, np.full(len(tokens), -1))

        visible, inside = np.arange(len(prompt)) < rows.end, slice(*rows)
        starts = prompt.positions(0, document.starts) - rows.begin
        trials = []
        for ask, question in zip(document.asks, questions, strict=True):
            by_head = reading.mass_of_rows(np.arange(*question), visible, True).reshape(-1, len(prompt))[:, inside]
            by_words = self._lexicon.mass(prompt.tokens, [question], visible)[inside]
            trials.append(_Trial(by_head, by_words, starts, ask.gold[0]))
        return trials
