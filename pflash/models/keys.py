"""A file's sizes, each checked as it is read."""

import math

from pflash.models.architectures import Heads
from pflash.models.gguf_file import GgufFile

LARGEST_SIZE = 2**24  # far above any real model, and keeps sums of sizes inside 32 bits


class Keys:
    """The metadata under the architecture's prefix."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, architecture + "."

    def size(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        value = self.file.get(self.prefix + key, int, default)
        if not lowest <= value <= LARGEST_SIZE:
            raise self.file.error(f"{self.prefix}{key} is {value}, which is out of range")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.file.get(self.prefix + key, float, default)
        if not 0 < value < math.inf:
            raise self.file.error(f"{self.prefix}{key} is {value}, but must be positive")
        return value

    def for_each_block(self, key: str, count: int, default: int | None = None, lowest: int = 1) -> list[int]:
        """A file gives one size for all, or a list."""
        values = self.file.metadata.get(self.prefix + key)
        if not isinstance(values, list):
            return [self.size(key, default, lowest)] * count
        if len(values) < count or not all(isinstance(it, int) and lowest <= it <= LARGEST_SIZE for it in values):
            raise self.file.error(f"{self.prefix}{key} must have a valid number for each of {count} blocks")
        return values[:count]

    def checked(self, it: Heads) -> Heads:
        if it.heads % it.kv_heads:
            raise self.file.error(f"{it.heads} query heads cannot share {it.kv_heads} KV heads evenly")
        if it.rotary_size % 2 or it.rotary_size > it.head_size:
            raise self.file.error(f"cannot rotate {it.rotary_size} dimensions of heads of size {it.head_size}")
        return it
