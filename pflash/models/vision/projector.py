"""A projector file, checked against its model: what an image becomes in a prompt, and the tower that embeds it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL.Image import Image, fromarray

from pflash import _native
from pflash.models.loading import native_tensors
from pflash.models.model_file import ModelFile
from pflash.models.split_files import open_gguf
from pflash.models.tokenizer import Tokens
from pflash.models.vision.families import OVERVIEW, tile_mark
from pflash.models.vision.positions import position_taps
from pflash.models.vision.resizing import Bytes, resized
from pflash.models.vision.shape import VisionShape
from pflash.models.vision.sizing import Size, Sizer
from pflash.models.vision.weights import checked_tensors, native_shape, tower_weights


@dataclass(frozen=True)
class Run:
    """Tokens whose rows the tower gives."""

    offset: int
    count: int
    columns: int


@dataclass(frozen=True, eq=False)
class Layout:
    tokens: Tokens  # all that replaces the template's marker. Those of a run are placeholders
    runs: tuple[Run, ...]


@dataclass(frozen=True, eq=False)
class Patches:
    layout: Layout
    pixels: Bytes  # [run][line][pixel][colour]

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


class Projector:
    def __init__(
        self, path: Path, model: ModelFile, most_tokens: int | None = None, least_tokens: int | None = None
    ) -> None:
        """It needs no device. The bounds are on an image's tokens, without its marks."""
        self.path, self.file = path, open_gguf(path)
        self.shape = VisionShape.read(self.file)
        self._tensors, family = checked_tensors(self.file, self.shape), self.shape.family
        self._ids = self._marks_in(model)
        self._line_ends = {count: model.tokenizer.encode("\n" * count)[0].tolist() for count in (1, 2)}
        self._sizer = Sizer(self.shape, least_tokens, most_tokens)
        self.marker, self.padding, self.placeholder = family.marker, family.padding, self._ids[family.marks[1]]
        # The Gemmas with per-layer inputs read an image from left to right.
        self.is_two_way = family.is_two_way and "per_layer_token_embd.weight" not in model.file.tensors
        self.most_tokens = len(self._largest_layout().tokens)

    @cached_property
    def identity(self) -> str:
        return f"{self.file.content_hash(None)} {self._sizer.least} {self._sizer.most}"

    def layout(self, width: int, height: int) -> Layout:
        tiles, (wide, high) = self._sizer.tiles((width, height)), self._sizer.sizes((width, height))[-1]
        return self._layout(
            tiles, (wide // tiles[0] // self.shape.token_side, high // tiles[1] // self.shape.token_side)
        )

    def patches(self, image: Image) -> Patches:
        """Of an RGB image. Any thread may call it."""
        layout, (across, down) = self.layout(*image.size), self._sizer.tiles(image.size)
        resampling, (*earlier, size) = self.shape.family.resampling, self._sizer.sizes(image.size)
        for step in earlier:
            image = fromarray(resized(image, step, resampling))
        whole, side = resized(image, size, resampling), size[0] // across
        if len(layout.runs) == 1:
            return Patches(layout, whole[None])
        tiles = whole.reshape(down, side, across, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        return Patches(layout, np.concatenate([tiles, resized(fromarray(whole), (side, side), resampling)[None]]))

    def load(self, backend: _native.Backend) -> "Tower":
        try:
            return Tower(self, _native.Tower(backend, native_shape(self.shape), self._weights))
        except _native.NativeError as error:
            raise self.file.error(f"cannot be loaded on {backend.description}: {error}") from None

    def after_largest_image(self, backend: _native.Backend) -> tuple["Tower", list[_native.Insert]]:
        """For the memory plan."""
        tower, layout, side = self.load(backend), self._largest_layout(), self.shape.token_side
        run = layout.runs[0]
        pixels = np.zeros((len(layout.runs), run.count // run.columns * side, run.columns * side, 3), np.uint8)
        return tower, tower.encode(Patches(layout, pixels), 0)

    @property
    def table_side(self) -> int:
        """Of the positions that the tower is given."""
        needed = self._sizer.most * self.shape.merge
        return min(needed, self.shape.positions) if self.shape.family.has_axis_tables else self.shape.positions

    @cached_property
    def _weights(self) -> dict[str, list[_native.Tensor]]:
        return native_tensors(tower_weights(self.shape, self._tensors, self.table_side))

    def _marks_in(self, model: ModelFile) -> dict[str, int]:
        """Their ids, if the model is one that this projector serves."""
        shape, theirs = self.shape, model.shape
        needed = set(shape.family.tokens)
        ids = {text: token for token, text in enumerate(model.vocabulary.tokens) if text in needed}
        pairs = theirs.attention.rotary_size // 2
        sections = model.file.get(f"{theirs.architecture}.rope.dimension_sections", list, [])
        if theirs.architecture not in shape.family.architectures:
            problem = f"its type {shape.kind} serves {' or '.join(shape.family.architectures)}, "
            problem += f"and the model is {theirs.architecture}"
        elif shape.output_width != theirs.width:
            problem = f"its embeddings are {shape.output_width:,} wide, and the model's {theirs.width:,}"
        elif missing := needed - ids.keys():
            problem = f"the model has no token {min(missing)}"
        elif shape.family.is_grid and sections[:3] != [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]:
            problem = f"the model shares its rotary pairs among time, row and column as {sections}, and not in turn"
        else:
            return ids
        raise self.file.error(f"is not the projector of {model.file.path.name}: {problem}")

    def _largest_layout(self) -> Layout:
        if self.shape.family.sizing in ("square", "tiles"):
            return self.layout(1, 1)
        return self._layout((1, 1), (self._sizer.most, 1))

    def _layout(self, tiles: Size, grid: Size) -> Layout:
        ids, (opening, _, closing) = self._ids, self.shape.family.marks
        count, (across, down) = grid[0] * grid[1], tiles
        tokens: list[int] = []
        runs: list[Run] = []

        def add_run(*marks: str) -> None:
            tokens.extend(ids[mark] for mark in (opening, *marks))
            runs.append(Run(len(tokens), count, grid[0]))
            tokens.extend([self.placeholder] * count)

        for row in range(1, down + 1) if tiles != (1, 1) else ():
            for column in range(1, across + 1):
                add_run(tile_mark(row, column))
            tokens += self._line_ends[2 if row == down else 1]
        add_run(*[OVERVIEW] * (OVERVIEW in ids))
        return Layout(np.array([*tokens, ids[closing]], np.int32), tuple(runs))


class Tower:
    def __init__(self, projector: Projector, native: _native.Tower) -> None:
        self._projector, self._native = projector, native

    def encode(self, patches: Patches, position: int, pause: Callable[[], None] = lambda: None) -> list[_native.Insert]:
        """For a prompt that has the layout's tokens from `position` on. `pause` is called between blocks. The
        embeddings lie on the device, and last as long as an insert does."""
        projector, shape = self._projector, self._projector.shape
        grid = patches.pixels.shape[2] // shape.patch, patches.pixels.shape[1] // shape.patch
        running = _native.TowerPass(self._native, patches.pixels, *position_taps(shape, grid, projector.table_side))
        while running.advance():
            pause()
        rows = running.finish()
        return [
            _native.Insert(
                rows,
                index * run.count,
                run.count,
                position + run.offset,
                projector.placeholder,
                run.columns if shape.family.is_grid else 0,
                projector.is_two_way,
            )
            for index, run in enumerate(patches.layout.runs)
        ]
