"""Trains the judge, and reports on requests that it was not trained on."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pflash.compression.assets.asset_file import JUDGE
from pflash.compression.assets.writing import write_asset
from pflash.compression.judging.classifier import Classifier, Reading, read_classifier
from pflash.models.encoder.encoder import Encoder
from pflash.models.encoder.file import EncoderFile
from pflash.runtime.devices import Device
from pflash_tools.training.judge.examples import JOBS, Example
from pflash_tools.training.judge.networks import fit_classifier

_ONE_IN = 16  # of the written requests is held out, with its variants
_OWN_ROWS = ("en", "de", "es", "fr", "ru", "zh", "ja")


def train_judge(examples: Sequence[Example], encoder: EncoderFile, device: Device, path: Path, scale: float) -> str:
    """Returns the report, which is of the file as a server would run it."""
    learned = [example for example in examples if not _is_held_out(example)]
    write_asset(path, JUDGE, None, fit_classifier(learned, Encoder(encoder, device), scale).contents())
    classifier = read_classifier(path)
    adapted = Encoder(encoder.with_adapter(classifier.adapter), device)
    unseen = [example for example in examples if _is_held_out(example) and not example.is_variant]
    readings = classifier.read([example.text for example in unseen], partial(adapted.embed, adapted=True))
    needs = [(it, _need(classifier, it.text, reading)) for it, reading in zip(unseen, readings, strict=True)]
    lines = [f"{path}: {len(learned)} examples", ""]
    lines += ["| Held out | Lookups recognised | Work recognised | Jobs taken for lookups |", "|---" * 4 + "|"]
    return "\n".join([*lines, *_table_rows(needs)])


def _is_held_out(example: Example) -> bool:
    is_request = example.label in ("passages", *JOBS) and not example.is_public
    return is_request and zlib.crc32(example.wording.encode()) % _ONE_IN == 0


def _need(classifier: Classifier, text: str, reading: Reading) -> str:
    """What is no request to the judge is served whole."""
    return classifier.judgement(text, reading).need if reading.lookup + reading.job >= 0.5 else "everything"


def _table_rows(needs: Sequence[tuple[Example, str]]) -> Iterator[str]:
    for language in (*_OWN_ROWS, "others", "all"):
        rows = [
            (example.label, need)
            for example, need in needs
            if language in ("all", example.language if example.language in _OWN_ROWS else "others")
        ]
        columns = (
            [need == "passages" for label, need in rows if label == "passages"],
            [need == "work" for label, need in rows if label == "work"],
            [need == "passages" for label, need in rows if label in JOBS],
        )
        shares = (f"{np.mean(hits):.1%} of {len(hits)}" if hits else "" for hits in columns)
        yield f"| {language} | {' | '.join(shares)} |"
