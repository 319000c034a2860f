"""Turns MODEL, a path or hf:owner/repo[:type], into a GGUF file on disk."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants

from pflash.errors import ModelError
from pflash.models.convert.conversion import CONVERSION_TYPES, convert
from pflash.models.split_files import part_names, unsplit_name

log = logging.getLogger(__name__)

_CONVERTED_FOLDER = "converted-v1"  # a new number makes every repository convert again
_DEFAULT_CONVERSION = "q8_0"
_PREFERRED_TYPES = ("iq4_xs", "q4_k_m", "q4_0", "q8_0", "bf16", "f16")


def locate_model(model: str, cache_dir: Path) -> Path:
    if not model.startswith("hf:"):
        return Path(model).expanduser()
    match = re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::(\w+))?", model)
    if not match:
        raise ModelError(f"{model!r} is not of the form hf:owner/repo or hf:owner/repo:type")
    repository, wanted = match[1], (match[2] or "").lower()
    conversion = wanted or _DEFAULT_CONVERSION
    converted = cache_dir / _CONVERTED_FOLDER / f"{repository.replace('/', '--')}.{conversion}.gguf"
    if converted.is_file():
        return converted

    with _hub_errors(repository):
        ready = [name for name in _list_files(repository) if name.endswith(".gguf") and "mmproj" not in name]
        if ready:
            return _download_parts(repository, choose_file(repository, ready, wanted), ready)
    if conversion not in CONVERSION_TYPES:
        raise ModelError(f"{repository} has no GGUF files, and can be converted only to {', '.join(CONVERSION_TYPES)}")
    log.info("converting %s to %s, once", repository, conversion)
    folder = download_checkpoint(repository)
    converted.parent.mkdir(parents=True, exist_ok=True)
    convert(folder, converted, conversion, repository)
    return converted


def download_checkpoint(repository: str) -> Path:
    with _hub_errors(repository):
        patterns = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors", "model*.index.json"]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))


def choose_file(repository: str, names: list[str], wanted: str) -> str:
    """Of a split model, the first part."""
    names = list(dict.fromkeys(part_names(name)[0] for name in names))
    for type_name in [wanted] if wanted else _PREFERRED_TYPES:
        ending = re.compile(rf"(^|[-._/]){type_name}\.gguf$", re.IGNORECASE)
        if matching := [name for name in names if ending.search(unsplit_name(name))]:
            return min(matching, key=len)
    if len(names) == 1 and not wanted:
        return names[0]
    raise ModelError(f"{repository} has no single GGUF of type {wanted or 'that is usual'}; it has {', '.join(names)}")


def _download_parts(repository: str, first: str, listed: list[str]) -> Path:
    if missing := [name for name in part_names(first) if name not in listed]:
        raise ModelError(f"{repository} lacks parts of a split model: {', '.join(missing)}")
    paths = [Path(huggingface_hub.hf_hub_download(repository, name)) for name in part_names(first)]
    return paths[0]


def _list_files(repository: str) -> list[str]:
    try:
        return list(huggingface_hub.list_repo_files(repository))
    except Exception:
        # Without a network, what was downloaded before will do.
        for cached in huggingface_hub.scan_cache_dir().repos if _has_cache() else ():
            if cached.repo_id == repository:
                return [str(file.file_path.relative_to(r.snapshot_path)) for r in cached.revisions for file in r.files]
        raise


def _has_cache() -> bool:
    return Path(huggingface_hub.constants.HF_HUB_CACHE).is_dir()


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub client lets its HTTP library's errors through, and has changed library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"could not download {repository} from the Hugging Face hub: {reason}") from None
