"""A model's vocabulary and chat template, read without its weights, and so whatever its architecture."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pflash.errors import ModelError
from pflash.models.convert.checkpoint import read_json, read_template
from pflash.models.convert.checkpoint_vocabulary import read_vocabulary
from pflash.models.gguf_file import GgufFile
from pflash.models.split_files import open_gguf
from pflash.models.tokenizer import Tokenizer
from pflash.models.vocabulary import PRE_TOKENIZERS, Vocabulary

log = logging.getLogger(__name__)

_STAND_IN = "qwen2"  # for a pre-tokenizer that we lack. It splits all digits, so it errs towards more tokens


@dataclass(frozen=True)
class Wording:
    identity: str
    template: str  # empty if it has none
    tokenizer: Tokenizer | None  # unless it is of a kind that we cannot build

    @classmethod
    def read(cls, path: Path) -> "Wording":
        """From a GGUF file, of which the header is enough, or from a checkpoint's folder."""
        return _of_checkpoint(path) if path.is_dir() else _of_gguf(path)


def _of_gguf(path: Path) -> Wording:
    file = GgufFile(path, tensors=False)
    identity = file.identity
    with suppress(ModelError):  # saved views are filed under the whole file's
        identity = open_gguf(path).identity

    def read(is_exact: bool) -> Vocabulary:
        file.metadata |= {} if is_exact else {"tokenizer.ggml.pre": _STAND_IN}
        return Vocabulary.read(file)

    return Wording(identity, file.get("tokenizer.chat_template", str, ""), _nearest_tokenizer(path, read))


def _of_checkpoint(folder: Path) -> Wording:
    options = read_json(folder / "tokenizer_config.json", required=not (folder / "tokenizer.json").is_file())
    spec = read_json(folder / "tokenizer.json", required=False)
    try:
        template = read_template(folder, options)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{folder}: the chat template cannot be read: {error}") from None
    split = {"type": "Split", "pattern": {"Regex": PRE_TOKENIZERS[_STAND_IN].pattern}}

    def read(is_exact: bool) -> Vocabulary:
        added = [*(token["id"] for token in spec.get("added_tokens", ())), *options.get("added_tokens_decoder", ())]
        size = max(len(spec["model"]["vocab"]), *(int(token) + 1 for token in added), 0)
        steps = {} if is_exact else {"pre_tokenizer": {"pretokenizers": [split, {"type": "ByteLevel"}]}}
        return read_vocabulary(spec | steps, options, {}, size)

    tokenizer = _nearest_tokenizer(folder, read)
    identity = hashlib.sha256(repr(tokenizer and tokenizer.vocabulary).encode()).hexdigest()
    return Wording(identity, template, tokenizer)


def _nearest_tokenizer(path: Path, read: Callable[[bool], Vocabulary]) -> Tokenizer | None:
    for is_exact in (True, False):
        with suppress(ModelError, ValueError, KeyError, TypeError):
            tokenizer = Tokenizer(read(is_exact))
            if not is_exact:
                log.warning("%s: its rule for splitting words is not one of ours, so token counts are estimates", path)
            return tokenizer
    log.warning("%s: its tokenizer is not of a kind that we can build, so the drafter's counts the tokens", path)
    return None
