"""A GGUF in several files, NAME-00001-of-0000N.gguf and so on. The first has the metadata; all may have tensors."""

import hashlib
import re
from functools import cached_property
from pathlib import Path

from pflash.errors import ModelError
from pflash.models.gguf_file import GgufFile

_PART = re.compile(r"-(\d{5})-of-(?!00000)(\d{5})\.gguf$")


def part_names(name: str) -> list[str]:
    """The names of all parts, given any of them. A file that is not split is its only part."""
    if not (match := _PART.search(name)):
        return [name]
    return [f"{name[: match.start()]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def unsplit_name(name: str) -> str:
    return _PART.sub(".gguf", name)


def open_gguf(path: Path) -> GgufFile:
    file = GgufFile(path)
    count, names = file.get("split.count", int, 1), part_names(path.name)
    if count <= 1:
        return file
    if len(names) != count or path.name not in names:
        number = file.get("split.no", int) + 1
        raise file.error(f"is part {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf")
    if missing := [name for name in names if not path.with_name(name).exists()]:
        raise ModelError(f"{path}: of the model's {count} parts, these are not beside it: {', '.join(missing)}")
    return _JoinedFile([path.with_name(name) for name in names])


class _JoinedFile(GgufFile):
    def __init__(self, paths: list[Path]) -> None:
        super().__init__(paths[0])
        self._later = [GgufFile(path) for path in paths[1:]]
        total = self.get("split.tensors.count", int)
        for number, part in enumerate([self, *self._later]):
            place = part.get("split.no", int), part.get("split.count", int)
            if place != (number, len(paths)):
                raise part.error(f"is named as part {number + 1} of {len(paths)}, but is {place[0] + 1} of {place[1]}")
            if part.get("split.tensors.count", int) != total:
                raise part.error(f"belongs to another model than {self.path.name}")
        for part in self._later:
            if repeated := self.tensors.keys() & part.tensors.keys():
                raise part.error(f"belongs to another split: an earlier part has tensor {min(repeated)} too")
            self.tensors |= part.tensors
        if len(self.tensors) != total:
            raise self.error(f"the parts are not of one split: they hold {len(self.tensors)} of {total} tensors")

    @cached_property
    def identity(self) -> str:
        parts = [super().identity, *(part.identity for part in self._later)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def content_hash(self, cache_dir: Path | None) -> str:
        return " ".join([super().content_hash(cache_dir), *(part.content_hash(cache_dir) for part in self._later)])

    @property
    def modified_ns(self) -> int:
        return max(super().modified_ns, *(part.modified_ns for part in self._later))
