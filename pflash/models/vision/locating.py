"""Finds the projector of a model on the hub: the repository's own file, or one converted from its checkpoint."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from pflash.errors import ModelError
from pflash.models.convert.checkpoint import read_json
from pflash.models.convert.conversion import convert_projector
from pflash.models.convert.vision_checkpoint import kind_of
from pflash.models.downloads import download
from pflash.models.hub import converted_file, download_checkpoint, hub_errors, known_files, list_and_keep
from pflash.models.hub_names import model_files, parse_name

log = logging.getLogger(__name__)

_PREFERRED_TYPES = ("f16", "bf16", "f32", "q8_0")  # a tower is small beside its model, and is used seldom


def locate_projector(model: str, cache_dir: Path) -> Path | None:
    """None for a path, and for a repository that has none. The hub is asked only for what is not on disk."""
    return _from_repository(parse_name(model)[0], "", cache_dir) if model.startswith("hf:") else None


def locate_named_projector(name: str, cache_dir: Path) -> Path:
    """`name` is a path, or hf:owner/repo[:type]."""
    if not name.startswith("hf:"):
        return Path(name).expanduser()
    repository, wanted = parse_name(name)
    if path := _from_repository(repository, wanted, cache_dir, insists=True):
        return path
    raise ModelError(f"{repository} has no projector" + f" of type {wanted}" * bool(wanted))


def _from_repository(repository: str, wanted: str, cache_dir: Path, insists: bool = False) -> Path | None:
    converted = converted_file(cache_dir, repository, "mmproj")
    if converted.is_file() and wanted in ("", "f16"):
        return converted
    listing, downloaded, names = known_files(repository, cache_dir)
    if (name := _best_projector(names, wanted)) in downloaded:
        return downloaded[name]
    if insists:
        names = list_and_keep(repository, listing)
    elif not listing.is_file() and "config.json" not in downloaded:
        with suppress(ModelError):  # the model may be on disk, and the hub out of reach
            names = list_and_keep(repository, listing)
    if name := _best_projector(names, wanted):
        with hub_errors(repository):
            return download(repository, name)
    if model_files(names) or wanted not in ("", "f16") or not any(it.endswith("processor_config.json") for it in names):
        return None
    with hub_errors(repository):
        if not kind_of(read_json(downloaded.get("config.json") or download(repository, "config.json"))):
            return None
    log.info("converting the projector of %s, once", repository)
    converted.parent.mkdir(parents=True, exist_ok=True)
    convert_projector(download_checkpoint(repository), converted, "f16", repository)
    return converted


def _best_projector(names: list[str], wanted: str) -> str:
    projectors = sorted(
        {name for name in names if re.search(r"(?i)mmproj.*\.gguf$", name)}, key=lambda it: (len(it), it)
    )
    for type_name in [wanted.removesuffix(".gguf")] if wanted else _PREFERRED_TYPES:
        for name in projectors:
            if re.search(rf"(?i)(^|[-._/]){re.escape(type_name)}[-.]", name):
                return name
    return projectors[0] if projectors and not wanted else ""
