"""A vision tower's sizes, as llama.cpp's projector files state them, and the tensors that follow from them."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

from pflash.models.gguf_file import GgufFile
from pflash.models.keys import Keys
from pflash.models.layers import TensorShapes
from pflash.models.vision.families import FAMILIES, MOST_TILES, Family

ARCHITECTURE = "clip"
PATCHES, POSITIONS, PROJECTION = "v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight"
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
Colours = tuple[float, ...]


@dataclass(frozen=True)
class VisionShape:
    architecture: ClassVar[str] = ARCHITECTURE
    kind: str  # a key of FAMILIES
    width: int
    blocks: int
    heads: int
    ffn_width: int
    patch: int  # pixels along a side
    merge: int  # patches along a token's side
    positions: int  # along a side of the table
    output_width: int
    epsilon: float = 1e-6
    mean: Colours = (0.5, 0.5, 0.5)
    deviation: Colours = (0.5, 0.5, 0.5)
    most_tiles: int = 1  # along a side
    is_bounded: bool = False  # each matrix of a block has bounds on its input and its output
    is_standardised: bool = False  # after pooling

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch * self.merge

    @classmethod
    def read(cls, file: GgufFile) -> "VisionShape":
        if (architecture := file.get("general.architecture", str)) != ARCHITECTURE:
            raise file.error(f"is not a projector: its architecture is {architecture!r}, not {ARCHITECTURE!r}")
        kind = file.get("clip.vision.projector_type", str, file.get("clip.projector_type", str, ""))
        if kind not in FAMILIES:
            raise file.unsupported(f"projector type {kind!r}", FAMILIES)
        if file.get("clip.use_silu", bool, False):
            raise file.unsupported(f"variant of {kind}: its activation is SiLU")
        family, keys = FAMILIES[kind], Keys(file, "clip.vision")
        patch, merge = keys.size("patch_size"), keys.size(_merge_key(family), family.merge)
        image_size, table = keys.size("image_size"), file.tensors.get(POSITIONS)
        positions = table.shape[1] if family.has_axis_tables and table and table.shape[1:] else image_size // patch
        if positions < 2 * merge or (family.sizing in ("square", "tiles") and image_size % (patch * merge)):
            raise file.error(f"{positions} patches to a side make too few whole tokens of {merge}")
        longest = keys.size("preproc_image_size", 4 * image_size) if family.sizing == "tiles" else image_size
        has_blocks = family.blocks != "none"
        shape = cls(
            kind=kind,
            width=keys.size("embedding_length"),
            blocks=keys.size("block_count") if has_blocks else 0,
            heads=keys.size("attention.head_count") if has_blocks else 0,
            ffn_width=keys.size("feed_forward_length") if has_blocks else 0,
            patch=patch if has_blocks else patch * merge,
            merge=merge if has_blocks else 1,
            positions=positions,
            output_width=keys.size("projection_dim"),
            epsilon=keys.positive("attention.layer_norm_epsilon"),
            mean=_colours(file, "image_mean", -math.inf),
            deviation=_colours(file, "image_std", 0),
            most_tiles=min(MOST_TILES, -(-longest // image_size)),
            is_bounded=family.blocks == "gemma" and any(name.endswith(BOUNDS) for name in own_tensors(file)),
            is_standardised=family.blocks == "gemma" and "v.std_bias" in file.tensors,
        )
        if shape.blocks > len(file.tensors):
            raise file.error(f"tensors are missing: {len(file.tensors)} cannot make {shape.blocks} blocks")
        if has_blocks and shape.width % (4 * shape.heads):
            raise file.error(f"a width of {shape.width} does not make {shape.heads} heads of a multiple of 4")
        return shape

    def metadata(self) -> dict[str, Any]:
        family = self.family
        keys = {
            "image_size": self.positions * self.patch,
            "patch_size": self.patch,
            _merge_key(family): self.merge,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "projection_dim": self.output_width,
            "block_count": self.blocks,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": float(self.epsilon),
            "image_mean": list(map(float, self.mean)),
            "image_std": list(map(float, self.deviation)),
        }
        if family.has_axis_tables:
            keys["image_size"] = 224  # of no use, but llama.cpp wants one
        if family.sizing == "tiles":
            keys["preproc_image_size"] = self.most_tiles * self.positions * self.patch
        general = {"general.type": "mmproj", "clip.projector_type": self.kind}
        switches = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
        return general | switches | {f"clip.vision.{key}": value for key, value in keys.items()}

    def tensor_shapes(self) -> TensorShapes:
        blocks = {
            f"v.blk.{block}.{name}": size for block in range(self.blocks) for name, size in self._block_shapes().items()
        }
        return self._input_shapes() | blocks | self._head_shapes()

    def _input_shapes(self) -> TensorShapes:
        family, width, values = self.family, self.width, 3 * self.patch**2
        table = (2, self.positions, width) if family.has_axis_tables else (self.positions**2, width)
        shapes: TensorShapes = {POSITIONS: table}
        if family.blocks == "none":
            norms = {"v.patch_norm.1": (values,), "v.patch_norm.2": (width,), "v.patch_norm.3": (width,)}
            return shapes | _biased({"v.patch_embd": (width, values), **norms})
        shapes |= dict.fromkeys([PATCHES, f"{PATCHES}.1"][: 1 + family.has_frames], (width, 3, self.patch, self.patch))
        return shapes | ({"v.patch_embd.bias": (width,)} if family.blocks == "siglip" else {})

    def _block_shapes(self) -> TensorShapes:
        width, hidden = self.width, self.ffn_width
        matrices: TensorShapes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        if self.family.has_frames:
            matrices = {"attn_qkv": (3 * width, width), "attn_out": (width, width)}
        matrices |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        norms: TensorShapes = {"ln1": (width,), "ln2": (width,)}
        if self.family.blocks == "siglip":
            return _biased(matrices | norms)
        matrices["ffn_gate"] = (hidden, width)
        norms |= {"attn_post_norm": (width,), "ffn_post_norm": (width,)}
        norms |= {f"attn_{name}_norm": (width // self.heads,) for name in "qk"}
        bounds = {f"{name}.{bound}": (1,) for name, bound in product(matrices, BOUNDS) if self.is_bounded}
        return {f"{name}.weight": size for name, size in (matrices | norms).items()} | bounds

    def _head_shapes(self) -> TensorShapes:
        width, joined, output = self.width, self.width * self.merge**2, self.output_width
        standards = {"v.std_bias": (width,), "v.std_scale": (width,)} if self.is_standardised else {}
        heads: dict[str, TensorShapes] = {
            "linear": {"mm.model.fc.weight": (output, joined)},
            "network": _biased({"mm.0": (joined, joined), "mm.2": (output, joined)}),
            "scaled mean": {"mm.soft_emb_norm.weight": (width,), PROJECTION: (width, output)},
            "mean": {**standards, PROJECTION: (output, width)},
        }
        return heads[self.family.head] | (_biased({"v.post_ln": (width,)}) if self.family.blocks == "siglip" else {})


def own_tensors(file: GgufFile) -> list[str]:
    """Gemma 4's files also hold a tower for sound."""
    return [name for name in file.tensors if not name.startswith(("a.", "mm.a."))]


def _biased(layers: TensorShapes) -> TensorShapes:
    weights = {f"{name}.weight": size for name, size in layers.items()}
    return weights | {f"{name}.bias": size[:1] for name, size in layers.items()}


def _merge_key(family: Family) -> str:
    return "spatial_merge_size" if family.is_grid else "projector.scale_factor"


def _colours(file: GgufFile, key: str, above: float) -> Colours:
    values = file.get(f"clip.vision.{key}", list)
    if len(values) != 3 or not all(isinstance(it, int | float) and above < it < math.inf for it in values):
        raise file.error(f"clip.vision.{key} must be a usable number for each of three colours, not {values!r:.60}")
    return tuple(values)
