"""Which of a repository's files hf:owner/repo[:type] means."""

import re

from pflash.errors import ModelError
from pflash.models.split_files import part_names, unsplit_name

_PREFERRED_TYPES = ("iq4_xs", "q4_k_m", "q4_0", "q8_0", "bf16", "f16")
_HEADS = "mtp|dflash|eagle3|dspark"  # for speculation
_SIDE_FILE = re.compile(rf"mmproj|(^|/)(({_HEADS})[-_]|imatrix)[^/]*$", re.IGNORECASE)
# These words name side files too, but also whole models that were made with one.
_HINT = re.compile(rf"(?<![a-z])({_HEADS}|imatrix)(?![a-z])", re.IGNORECASE)


def parse_name(model: str) -> tuple[str, str]:
    """The repository, and the type in lower case, which may be empty."""
    if not (match := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::([\w.+-]+))?", model)):
        raise ModelError(f"{model!r} is not of the form hf:owner/repo or hf:owner/repo:type")
    return match[1], (match[2] or "").lower()


def model_files(names: list[str]) -> list[str]:
    """Of a split model, the first part."""
    models = (name for name in names if name.lower().endswith(".gguf") and not _SIDE_FILE.search(name))
    return sorted({part_names(name)[0] for name in models})


def best_file(names: list[str], wanted: str) -> str | None:
    hints = {name: {word.lower() for word in _HINT.findall(name)} for name in model_files(names)}
    accepted = set(_HINT.findall(wanted)) | min(hints.values(), key=len, default=set())
    models = [name for name, words in hints.items() if words <= accepted]
    for after in (r"\.gguf$", r"[-./]"):  # the type ends the name; or else it is inside, or names a folder
        for type_name in [unsplit_name(wanted).removesuffix(".gguf")] if wanted else _PREFERRED_TYPES:
            spelling = "[-_]".join(map(re.escape, re.split("[-_]", type_name)))
            pattern = re.compile(rf"(^|[-._/]){spelling}{after}", re.IGNORECASE)
            if matching := [name for name in models if pattern.search(unsplit_name(name))]:
                return min(matching, key=lambda name: (bool(re.search("(?i)(^|[-._/])ud[-_]", name)), len(name)))
    return models[0] if len(models) == 1 and not wanted else None


def choose_file(repository: str, names: list[str], wanted: str) -> str:
    if chosen := best_file(names, wanted):
        return chosen
    listed = ", ".join(model_files(names))
    raise ModelError(f"{repository} has no single GGUF of type {wanted or 'that is usual'}; it has {listed}")
