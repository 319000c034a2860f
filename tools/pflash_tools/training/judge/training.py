"""Trains the judge, and reports on requests that it was not trained on."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pflash.compression.assets.asset_file import JUDGE, Floats
from pflash.compression.assets.writing import write_asset
from pflash.compression.judging.classifier import WITNESS, Classifier, Embed, Reading, embedded
from pflash.runtime.progress import progress
from pflash_tools.training.judge.examples import Example
from pflash_tools.training.judge.networks import BLOCKS, EARLY_BLOCKS, fit_classifier, fit_spotter

HeldOut = list[tuple[Example, Reading]]

_FOLDS, _MEMBERS, _BATCH = 4, 3, 256
_PLAIN_FAMILIES = ("when", "who", "where", "amount", "what")
_UNFAMILIAR_SHARE = 0.005  # of plain lookups
_OWN_ROWS = ("en", "de", "es", "fr", "ru", "zh", "ja")
# What is held out together. English and the public sets always stay when languages leave, and lookups when families do.
_SPLITS: dict[str, Callable[[Example], str | None]] = {
    "wording": lambda example: example.wording,
    "language": lambda example: example.language if example.language != "en" else None,
    "family": lambda example: example.family if example.label in ("work", "everything") else None,
}


def train_judge(examples: Sequence[Example], embed: Embed, path: Path, scale: float) -> str:
    """Returns the report."""
    starts = progress(range(0, len(examples), _BATCH), "embedding")
    texts = [it.text for it in examples]
    vectors = np.concatenate([embedded(texts[at : at + _BATCH], embed, EARLY_BLOCKS, BLOCKS) for at in starts])
    held_out = {name: list(_held_out(examples, vectors, group, scale)) for name, group in _SPLITS.items()}
    plain = [reading for example, reading in held_out["wording"] if _is_plain(example)]
    classifier = replace(
        fit_classifier(examples, vectors, _MEMBERS, scale),
        familiar=float(np.quantile([reading.familiarity for reading in plain], _UNFAMILIAR_SHARE)),
        witness=embed([WITNESS], BLOCKS)[0],
        spotter=fit_spotter(examples, scale),
    )
    write_asset(path, JUDGE, None, classifier.contents())
    lines = [f"{path}: {len(examples)} examples", ""]
    lines += ["| Held out by | Language | Plain lookups | All lookups | Work | Everything | Jobs taken for lookups |"]
    lines += ["|---" * 7 + "|"]
    return "\n".join(lines + [line for name, rows in held_out.items() for line in _table_rows(name, rows, classifier)])


def _held_out(
    examples: Sequence[Example], vectors: Floats, group: Callable[[Example], str | None], scale: float
) -> Iterator[tuple[Example, Reading]]:
    """Each written request, as read by a classifier that saw none of its group."""
    names = sorted(
        {group(it) or "" for it in examples if not it.is_public} - {""}, key=lambda it: zlib.crc32(it.encode())
    )
    fold_of = {name: rank % _FOLDS for rank, name in enumerate(names)}
    folds = np.array([fold_of.get(group(example) or "", -1) for example in examples])
    for fold in sorted(set(fold_of.values())):
        kept, left = np.flatnonzero(folds != fold).tolist(), np.flatnonzero(folds == fold).tolist()
        classifier = fit_classifier([examples[index] for index in kept], vectors[kept], 1, scale)
        for index, reading in zip(left, classifier.read_embedded(vectors[left]), strict=True):
            if not examples[index].is_variant:
                yield examples[index], reading


def _is_plain(example: Example) -> bool:
    return example.label == "passages" and example.family in _PLAIN_FAMILIES


def _table_rows(split: str, held_out: HeldOut, classifier: Classifier) -> Iterator[str]:
    """What is no request to the judge is served whole."""
    judged = [
        (example, classifier.judgement("", reading).need if reading.lookup + reading.job >= 0.5 else "everything")
        for example, reading in held_out
    ]
    for language in (*(_OWN_ROWS if split != "family" else ()), "others", "all")[split == "family" :]:
        rows = [
            (example, need)
            for example, need in judged
            if language in ("all", example.language if example.language in _OWN_ROWS else "others")
        ]
        columns = (
            [need == "passages" for example, need in rows if _is_plain(example)],
            [need == "passages" for example, need in rows if example.label == "passages"],
            [need == "work" for example, need in rows if example.label == "work"],
            [need == "everything" for example, need in rows if example.label == "everything"],
            [need == "passages" for example, need in rows if example.label in ("work", "everything")],
        )
        if rows:
            shares = (f"{np.mean(hits):.1%} of {len(hits)}" if hits else "" for hits in columns)
            yield f"| {split} | {language} | {' | '.join(shares)} |"
