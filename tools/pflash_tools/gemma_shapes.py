"""Gemma's shapes, real and tiny."""

from pflash.models.architectures import ARCHITECTURES, Heads, WindowedSizes, usual_windows
from pflash.models.layers import Experts
from pflash.models.shape import ModelShape, RopeScaling


def gemma(
    architecture: str,
    width: int,
    hidden: list[int],  # of each block
    sliding: tuple[int, int, int],  # query heads, KV heads and head size
    full: tuple[int, int, int],
    window: int,
    interval: int = 6,
    vocabulary: int = 262144,
    context: int = 262144,
    experts: Experts | None = None,
    borrowers: int = 0,
    input_width: int = 0,
) -> ModelShape:
    row, is_fourth = ARCHITECTURES[architecture], architecture == "gemma4"
    slides = tuple(usual_windows(len(hidden), interval))
    kinds = Heads(*sliding, sliding[-1]), Heads(*full, full[-1])
    shares_keys = is_fourth and not input_width
    layers = row.windowed_layers(
        WindowedSizes(window, slides, *kinds, tuple(hidden), experts, borrowers, shares_keys, input_width)
    )
    return ModelShape(
        architecture,
        vocabulary,
        width,
        layers,
        rope_base=1e6,
        epsilon=1e-6,
        context=context,
        tied=True,
        rope_scaling=RopeScaling() if is_fourth else RopeScaling("linear", 8),
        has_rope_divisors=is_fourth,
        multipliers=row.implied_multipliers(width, layers),
        logit_cap=30 if is_fourth else 0,
    )


def _tiny(architecture: str, full: tuple[int, int, int], blocks: int = 4, **more: object) -> ModelShape:
    return gemma(architecture, 256, [512] * blocks, (4, 2, 64), full, 96, 2, 2048, 32768, **more)  # type: ignore[arg-type]


GEMMA_PRESETS = {
    "gemma-4-31b": gemma("gemma4", 5376, [21504] * 60, (32, 16, 256), (32, 4, 512), 1024),
    "gemma-4-26b-a4b": gemma(
        "gemma4", 2816, [2112] * 30, (16, 8, 256), (16, 2, 512), 1024, experts=Experts(128, 8, 704, fused=True)
    ),
    "gemma-4-e2b": gemma(
        "gemma4",
        1536,
        [6144] * 15 + [12288] * 20,
        (8, 1, 256),
        (8, 1, 512),
        512,
        interval=5,
        context=131072,
        borrowers=20,
        input_width=256,
    ),
    "gemma-3-27b": gemma("gemma3", 5376, [21504] * 62, (32, 16, 128), (32, 16, 128), 1024, context=131072),
    "tiny-gemma3": _tiny("gemma3", (4, 2, 64)),
    "tiny-gemma4": _tiny("gemma4", (4, 1, 128)),
    "tiny-gemma4-moe": _tiny("gemma4", (4, 1, 128), experts=Experts(8, 2, 256, fused=True)),
    "tiny-gemma4-e": _tiny("gemma4", (4, 2, 128), blocks=6, borrowers=2, input_width=32),
}
