"""The size at which a tower sees an image. These are the rules of each model's processor in `transformers`."""

import math

from pflash.models.vision.shape import VisionShape

Size = tuple[int, int]  # a width, then a height

_FEWEST_TOKENS = 4
_USUAL_TOKENS = {"own": (64, 4096), "budget": (_FEWEST_TOKENS, 280)}  # the least and the most
_MOST_TOKENS = 16384


class Sizer:
    def __init__(self, shape: VisionShape, least_tokens: int | None, most_tokens: int | None) -> None:
        """The bounds are on an image's own tokens. A tower with one fixed square has no choice to make."""
        self._rule, self._side = shape.family.sizing, shape.token_side
        self.tile_tokens = shape.positions // shape.merge  # along a side, if the tower sees squares
        least, most = _USUAL_TOKENS.get(self._rule, (_FEWEST_TOKENS, _MOST_TOKENS))
        ceiling = self.tile_tokens if shape.family.has_axis_tables else _MOST_TOKENS
        self.most = max(_FEWEST_TOKENS, min(most_tokens or max(most, least_tokens or 0), ceiling))
        self.least = min(max(least_tokens or least, _FEWEST_TOKENS), self.most)
        fitting = (n for n in range(shape.most_tiles + 1) if (n * n + 1) * self.tile_tokens**2 <= self.most)
        self.most_tiles = max(1, max(fitting, default=0))  # along a side

    def tiles(self, image: Size) -> Size:
        """How many there are across and down."""
        if self._rule != "tiles":
            return 1, 1
        side, (width, height) = self.tile_tokens * self._side, self.sizes(image)[-1]
        return width // side, height // side

    def sizes(self, image: Size) -> list[Size]:
        """In pixels, after each resizing."""
        if self._rule == "tiles":
            return self._tiled(*image)
        if self._rule == "square":
            return [(self.tile_tokens * self._side,) * 2]
        columns, rows = self._near_own(*image) if self._rule == "own" else self._filling(*image)
        # Of a very thin image, the short side has been rounded up by much.
        columns, rows = min(columns, max(1, self.most // rows)), min(rows, max(1, self.most // columns))
        return [(columns * self._side, rows * self._side)]

    def _near_own(self, width: int, height: int) -> Size:
        side = self._side
        columns, rows = round(width / side), round(height / side)
        if columns * rows > self.most:
            shrink = math.sqrt(width * height / (self.most * side**2))
            return max(1, math.floor(width / shrink / side)), max(1, math.floor(height / shrink / side))
        if columns * rows < self.least:
            grow = math.sqrt(self.least * side**2 / (width * height))
            columns, rows = math.ceil(width * grow / side), math.ceil(height * grow / side)
            while columns * rows > self.most:  # the two bounds are close
                columns, rows = (columns - 1, rows) if columns > rows else (columns, rows - 1)
        return columns, rows

    def _filling(self, width: int, height: int) -> Size:
        factor = math.sqrt(self.most * self._side**2 / (width * height))
        columns, rows = math.floor(factor * width / self._side), math.floor(factor * height / self._side)
        if columns and rows:
            return columns, rows
        return max(1, width // height), max(1, height // width)

    def _tiled(self, width: int, height: int) -> list[Size]:
        side, ratio = self.tile_tokens * self._side, width / height
        long = self.most_tiles * side
        short = int(long / ratio if width >= height else long * ratio)
        short = max(1, short + short % 2)
        whole = side * max(
            1, math.ceil(int(long / (long / short) if width >= height else long * (short / long)) / side)
        )
        return [(long, short), (long, whole)] if width >= height else [(short, long), (whole, long)]
