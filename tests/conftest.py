import gc
import os
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import settings

from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.errors import ModelError
from pflash.models.architectures import ARCHITECTURES
from pflash.models.hub import locate_model
from pflash.models.layers import DeltaNet, FeedForward
from pflash.models.tensor_types import TYPE_NAMED
from pflash.runtime.devices import Device, open_device, physical_cores
from pflash_tools.synth import PRESETS, synthesize
from pflash_tools.synth_projectors import PROJECTOR_PRESETS, synthesize_projector
from support.assets import AssetWriter
from support.launches import Launch
from support.seeded_towers import save_seeded_tower

pytest_plugins = ["support.setting_marks"]

FROM_OUTSIDE = ("PFLASH_CACHE_DIR", "PFLASH_GPU_KERNELS")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


gc.set_threshold(50_000)  # as the server does


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of PyTorch


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    """Tests see no settings from outside, and run on the CPU unless they ask for a card.

    Random weights can tell no lookup from any other request, so the safeguards are off unless a test turns them on.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("PFLASH_") and name not in FROM_OUTSIDE]:
            patch.delenv(name)
        patch.setenv("LUCE_TARGET_DEVICE", "cpu")
        patch.setenv("PFLASH_CATCH_UP", "off")  # or what is cached would depend on timing
        patch.setenv("PFLASH_SAFEGUARDS", "0")
        yield


@pytest.fixture
def safeguarded(monkeypatch, request):
    """Leaves them as users have them, for servers and commands that the test starts. Only `hub` tests get the
    default encoder."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("PFLASH_ENCODER", "off")
    monkeypatch.delenv("PFLASH_SAFEGUARDS")


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu")


@pytest.fixture(scope="session")
def gpu():
    try:
        return open_device(_native.GPU_BACKEND or "cuda", kernels=resolve_settings({}).gpu_kernels)
    except ModelError:
        pytest.skip("needs a GPU build and a card")


@pytest.fixture(
    scope="session", params=["reference", "avx2", "avx512", "amx", "neon", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def device(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpu")
    if request.param not in _native.cpu_kernel_sets():
        pytest.skip(f"this CPU has no {request.param}")
    return Device(_native.open_cpu(physical_cores(), request.param), is_gpu=False)


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def fastest(request):
    """For what lies above the kernels."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """synthetic(preset, type) is the path of a model from `pflash synth`."""
    folder = tmp_path_factory.mktemp("synthetic")

    @cache
    def make(preset, type_name="f16"):
        path = folder / f"{preset}.{type_name}.gguf"
        synthesize(PRESETS[preset], path, TYPE_NAMED[type_name.upper()])
        return path

    return make


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing(preset) gives the paths of a tiny model from `pflash synth`, and of its projector."""
    folder = tmp_path_factory.mktemp("seeing")

    @cache
    def make(preset):
        model, projector = folder / f"{preset}.gguf", folder / f"{preset}-vision.gguf"
        synthesize(PRESETS[preset], model, TYPE_NAMED["F16"], image_tokens=True)
        synthesize_projector(PROJECTOR_PRESETS[f"{preset}-vision"], projector, TYPE_NAMED["F16"])
        return model, projector

    return make


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """seeded(name) is a small `transformers` model with random weights, and its conversion."""
    from support.seeded_models import save_seeded_model  # importing PyTorch takes seconds

    return cache(lambda name: save_seeded_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def seeded_tower(tmp_path_factory):
    """As `seeded`, for a model that reads images."""
    return cache(lambda name: save_seeded_tower(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smollm():
    """smollm(size, type) is the path of a real SmolLM2, converted once into the user's cache."""
    cache_dir = resolve_settings({}).cache_dir
    return lambda size, type_name="q8_0": locate_model(
        f"hf:HuggingFaceTB/SmolLM2-{size}-Instruct:{type_name}", cache_dir
    )


@pytest.fixture(scope="session")
def slim_drafter(tmp_path_factory):
    """Qwen3.5-0.8B's width and attention, which the original assets need, with little else."""
    real = PRESETS["qwen3.5-0.8b"]
    layers = ARCHITECTURES["qwen35"].layers([DeltaNet(1, 1)] * 15 + [real.attention], FeedForward(64))
    shape = replace(real, vocabulary=2048, layers=layers)
    path = tmp_path_factory.mktemp("slim") / "drafter.gguf"
    synthesize(shape, path, TYPE_NAMED["F16"])
    return path


@pytest.fixture
def assets(slim_drafter, tmp_path):
    return AssetWriter(tmp_path, slim_drafter)


@pytest.fixture
def launch(slim_drafter, cpu, tmp_path):
    return Launch(slim_drafter, cpu, tmp_path)
