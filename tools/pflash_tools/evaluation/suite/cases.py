"""The suite's cases and their material, which lie in `data`."""

import json
import lzma
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pflash_tools.json_lines import read_json_lines

TUNING, HELD_OUT_CASES, HELD_OUT_KINDS, FRESH = SPLITS = ("tuning", "held-out-cases", "held-out-kinds", "fresh")

_DATA = Path(__file__).parent / "data"
_FILES = {  # with the splits that the cases of a kind go to, in turn
    "tuning.jsonl": (TUNING, TUNING, HELD_OUT_CASES),
    "follow_ups.jsonl": (TUNING,),
    "harder.jsonl": (TUNING,),
    "traps.jsonl": (TUNING,),
    "second_traps.jsonl": (TUNING,),
    "manuals.jsonl": (TUNING,),
    "mixed.jsonl": (TUNING,),
    "held_out.jsonl": (HELD_OUT_KINDS,),
    "fresh.jsonl": (FRESH,),
    "last.jsonl": (FRESH,),
    "questions.jsonl": (FRESH,),
    "unseen.jsonl": (FRESH,),
    "sealed.jsonl": (FRESH,),
}
_NEED = re.compile(r"([^:=]+)(?::(\d+)-(\d+)|=(.+))?")


@dataclass(frozen=True)
class Material:
    name: str
    text: str
    command: str = ""  # that printed it


@dataclass(frozen=True)
class Case:
    kind: str
    split: str
    number: int  # within its kind
    language: str  # of the request
    arrival: str
    material: tuple[Material, ...]
    earlier: tuple[str, ...]  # for a follow-up, each question before it and the reply to that
    request: str
    needs: tuple[str, ...]  # the texts that the model must be shown; none for an idle remark


def all_cases() -> list[Case]:
    return [case for file, splits in _FILES.items() for case in _read(file, splits)]


@cache
def materials() -> dict[str, Material]:
    records = json.loads(lzma.decompress((_DATA / "material.json.xz").read_bytes()))
    return {name: Material(name, **fields) for name, fields in records.items()}


def _read(file: str, splits: tuple[str, ...]) -> Iterator[Case]:
    counts: Counter[str] = Counter()
    for _, record in read_json_lines(str(_DATA / file)):
        counts[record["kind"]] += 1
        number = counts[record["kind"]]
        yield Case(
            kind=record["kind"],
            split=splits[(number - 1) % len(splits)],
            number=number,
            language=record["language"],
            arrival=record["arrival"],
            material=tuple(materials()[name] for name in record["material"]),
            earlier=tuple(record.get("earlier", ())),
            request=record["request"],
            needs=tuple(map(_needed_text, record["needs"])),
        )


def _needed_text(need: str) -> str:
    """`NAME` is all of a material, `NAME:3-7` some of its lines, and `NAME=words` a part of one line."""
    match = _NEED.fullmatch(need)
    assert match, need
    name, first, last, words = match.groups()
    text = materials()[name].text
    return words or ("\n".join(text.split("\n")[int(first) - 1 : int(last)]) if first else text)
