"""The table of vision towers. A row says all that a file's sizes do not."""

from dataclasses import dataclass, replace
from typing import Literal

from PIL.Image import Resampling


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]  # of the models that it serves
    model_types: tuple[str, ...]  # in a checkpoint's config.json
    marks: tuple[str, str, str]  # the tokens before an image, in place of each of its own, and after it
    marker: str  # what a chat template writes for an image
    # An image keeps about its own size, fills a budget of tokens, is stretched to one square, or is cut into squares.
    sizing: Literal["own", "budget", "square", "tiles"]
    merge: int  # unless the file says otherwise
    resampling: Resampling = Resampling.BICUBIC
    padding: str = ""  # text on both sides of an image
    # "siglip" has layer norms and biases. "gemma" has RMS norms on results and heads too, and a gated network.
    blocks: Literal["siglip", "gemma", "none"] = "siglip"
    # What follows the blocks: a square of patches is joined and goes through one layer or two, or is averaged.
    head: Literal["linear", "network", "scaled mean", "mean"] = "linear"
    has_frames: bool = False  # a patch has weights for two frames of a video, and an image is both
    has_axis_tables: bool = False  # a patch's position is that of its column plus that of its row
    rope_base: float = 0  # 0 if heads are not turned
    is_grid: bool = False  # in the decoder, its tokens have a row and a column
    is_two_way: bool = False  # in the decoder, its tokens see each other

    @property
    def pools(self) -> bool:
        return self.head in ("scaled mean", "mean")

    @property
    def tokens(self) -> list[str]:
        """That a model must have."""
        places = range(1, MOST_TILES + 1)
        tiles = [OVERVIEW, *(tile_mark(row, column) for row in places for column in places)]
        return list(dict.fromkeys([*self.marks, *tiles * (self.sizing == "tiles")]))


OVERVIEW = "<global-img>"
MOST_TILES = 6  # along a side


def tile_mark(row: int, column: int) -> str:
    return f"<row_{row}_col_{column}>"


_QWEN_MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
FAMILIES = {  # by `clip.projector_type`
    "qwen3vl_merger": Family(
        ("qwen35", "qwen35moe"),
        ("qwen3_5", "qwen3_5_moe"),
        _QWEN_MARKS,
        "".join(_QWEN_MARKS),
        "own",
        merge=2,
        head="network",
        has_frames=True,
        rope_base=10000,
        is_grid=True,
    ),
    "idefics3": Family(
        ("llama",),
        ("idefics3", "smolvlm"),
        ("<fake_token_around_image>", "<image>", "<fake_token_around_image>"),
        "<image>",
        "tiles",
        merge=2,
        resampling=Resampling.LANCZOS,
    ),
    "gemma3": Family(
        ("gemma3",),
        ("gemma3",),
        ("<start_of_image>", "<pad>", "<end_of_image>"),
        "<start_of_image>",
        "square",
        merge=4,
        resampling=Resampling.BILINEAR,
        padding="\n\n",
        head="scaled mean",
        is_two_way=True,
    ),
    "gemma4v": Family(
        ("gemma4",),
        ("gemma4",),
        ("<|image>", "<pad>", "<image|>"),
        "<|image|>",
        "budget",
        merge=3,
        blocks="gemma",
        head="mean",
        has_axis_tables=True,
        rope_base=100,
        is_two_way=True,
    ),
}
FAMILIES["gemma4uv"] = replace(FAMILIES["gemma4v"], model_types=("gemma4_unified",), blocks="none", rope_base=0)
