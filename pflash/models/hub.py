"""Turns MODEL, a path or hf:owner/repo[:type], into a GGUF file on disk."""

import fnmatch
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import CacheNotFound, GatedRepoError, RepositoryNotFoundError

from pflash.errors import ModelError
from pflash.models.convert.conversion import CONVERSION_TYPES, convert
from pflash.models.downloads import download
from pflash.models.hub_names import best_file, choose_file, model_files, parse_name
from pflash.models.split_files import part_names

log = logging.getLogger(__name__)

_CONVERTED_FOLDER = "converted-v1"  # a new number makes every repository convert again
_LISTINGS_FOLDER = "listings-v1"
_HEADERS_FOLDER = "headers-v1"
_HEADER_BYTES = 48 << 20  # a vocabulary of 250,000 tokens and its merges take about a quarter of this
_DEFAULT_CONVERSION = "q8_0"


def locate_model(model: str, cache_dir: Path) -> Path:
    """The hub is asked only for what is not on disk."""
    if path := model_on_disk(model, cache_dir):
        return path
    repository, wanted = parse_name(model)
    conversion = wanted or _DEFAULT_CONVERSION
    converted = converted_file(cache_dir, repository, conversion)
    listing, downloaded, names = known_files(repository, cache_dir)
    can_convert = conversion in CONVERSION_TYPES and any(name.endswith(".safetensors") for name in downloaded)
    if model_files(names) or not can_convert:
        names = list_and_keep(repository, listing)
    if model_files(names):
        return _download_parts(repository, choose_file(repository, names, wanted), names)

    if not any(name.endswith(".safetensors") for name in names):
        raise ModelError(f"{repository} has neither a model's GGUF nor safetensors; it has {', '.join(names):.300}")
    if conversion not in CONVERSION_TYPES:
        raise ModelError(f"{repository} has no GGUF files, and can be converted only to {', '.join(CONVERSION_TYPES)}")
    log.info("converting %s to %s, once", repository, conversion)
    folder = download_checkpoint(repository)
    converted.parent.mkdir(parents=True, exist_ok=True)
    convert(folder, converted, conversion, repository)
    return converted


def model_on_disk(model: str, cache_dir: Path) -> Path | None:
    """None for a hub model that is still to be downloaded or converted."""
    if not model.startswith("hf:"):
        return Path(model).expanduser()
    repository, wanted = parse_name(model)
    converted = converted_file(cache_dir, repository, wanted or _DEFAULT_CONVERSION)
    if converted.is_file():
        return converted
    _, downloaded, names = known_files(repository, cache_dir)
    first = best_file(names, wanted)
    return downloaded[first] if first and _is_whole(first, downloaded) else None


def locate_wording(model: str, cache_dir: Path) -> Path:
    """As `locate_model`, but no weights are fetched: it may give a GGUF's header, or a folder with a tokenizer."""
    if not model.startswith("hf:"):
        return Path(model).expanduser()
    repository, wanted = parse_name(model)
    converted = converted_file(cache_dir, repository, wanted or _DEFAULT_CONVERSION)
    header, downloaded = _kept_file(cache_dir / _HEADERS_FOLDER, repository, wanted), downloaded_files(repository)
    for path in (converted, header, downloaded.get(best_file(list(downloaded), wanted) or "")):
        if path and path.is_file():
            return path
    names = [] if "tokenizer_config.json" in downloaded else list_files(repository)
    with hub_errors(repository):
        if not model_files(names):
            patterns = ["tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
            return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))
        data = _beginning(huggingface_hub.hf_hub_url(repository, choose_file(repository, names, wanted)))
        header.parent.mkdir(parents=True, exist_ok=True)
        partial = header.with_suffix(f".{os.getpid()}")
        partial.write_bytes(data)
        partial.replace(header)
    return header


def list_files(repository: str) -> list[str]:
    with hub_errors(repository):
        return huggingface_hub.list_repo_files(repository)


def list_and_keep(repository: str, listing: Path) -> list[str]:
    names = list_files(repository)
    with suppress(OSError):  # the cache may be read-only
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text("\n".join(names), "utf-8")
    return names


def converted_file(cache_dir: Path, repository: str, type_name: str) -> Path:
    return _kept_file(cache_dir / _CONVERTED_FOLDER, repository, type_name)


def downloaded_files(repository: str) -> dict[str, Path]:
    """Each name's latest download, by any program that uses the hub's cache."""
    files: dict[str, Path] = {}
    with hub_errors(repository), suppress(CacheNotFound):
        for cached in huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos:
            if (cached.repo_type, cached.repo_id) == ("model", repository):
                for revision in sorted(cached.revisions, key=lambda it: ("main" in it.refs, it.last_modified)):
                    paths = (file.file_path for file in revision.files)
                    files |= {str(path.relative_to(revision.snapshot_path)): path for path in paths}
    return files


def download_checkpoint(repository: str) -> Path:
    names = []
    with suppress(ModelError):  # without the hub, an earlier download may do
        names = list_files(repository)
    with hub_errors(repository):
        for name in fnmatch.filter(names, "model*.safetensors"):
            download(repository, name)
        patterns = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors", "model*.index.json"]
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns))


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub client lets its HTTP library's errors through, and has changed library
        raise ModelError(f"could not download {repository} from the Hugging Face hub: {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    has_token = huggingface_hub.get_token()
    token = "check that the token in HF_TOKEN (or from `hf auth login`) is" if has_token else "set HF_TOKEN to a token"
    advice = f"{token} of an account that may read it"
    for link in (error, error.__cause__):
        if isinstance(link, GatedRepoError):
            return f"the repository is gated. Accept its terms on its page, and {advice}"
        if isinstance(link, RepositoryNotFoundError):
            return f"the repository does not exist, or is private. Check its name; if it is private, {advice}"
        if (status := getattr(getattr(link, "response", None), "status_code", None)) in (401, 403):
            return f"access was refused (HTTP {status}). If the repository is gated or private, {advice}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def known_files(repository: str, cache_dir: Path) -> tuple[Path, dict[str, Path], list[str]]:
    """The last listing's file, the downloads, and the names in both. The listing tells whether a downloaded file is
    the one meant, or only the nearest to it."""
    listing, downloaded = cache_dir / _LISTINGS_FOLDER / repository.replace("/", "--"), downloaded_files(repository)
    listed = listing.read_text("utf-8", "replace").splitlines() if listing.is_file() else []
    return listing, downloaded, [*downloaded, *listed]


def _kept_file(folder: Path, repository: str, type_name: str) -> Path:
    return folder / f"{repository.replace('/', '--')}.{type_name}.gguf"


def _beginning(url: str) -> bytearray:
    token, data = huggingface_hub.get_token(), bytearray()
    headers = {"Range": f"bytes=0-{_HEADER_BYTES - 1}"} | ({"Authorization": f"Bearer {token}"} if token else {})
    with httpx2.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        for part in response.raise_for_status().iter_bytes():
            data += part
            if len(data) >= _HEADER_BYTES:
                break
    return data


def _is_whole(first: str, downloaded: dict[str, Path]) -> bool:
    """Parts of different revisions lie in different folders."""
    return downloaded.keys() >= set(parts := part_names(first)) and len({downloaded[it].parent for it in parts}) == 1


def _download_parts(repository: str, first: str, listed: list[str]) -> Path:
    if missing := [name for name in part_names(first) if name not in listed]:
        raise ModelError(f"{repository} lacks parts of a split model: {', '.join(missing)}")
    with hub_errors(repository):
        paths = [download(repository, name) for name in part_names(first)]
    return paths[0]
