import pytest

from pflash import _native
from pflash.errors import ModelError
from pflash.runtime.devices import open_device


@pytest.fixture
def cpu_build_beside_a_gpu(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(_native, "GPU_BACKEND", None)


@pytest.mark.parametrize("name", ["auto", "cuda:0"])
def test_a_cpu_build_does_not_quietly_leave_a_gpu_idle(cpu_build_beside_a_gpu, name):
    with pytest.raises(ModelError, match=r"CPU-only build.*PFLASH_BACKEND=cuda pip install.*--target-device cpu"):
        open_device(name)


def test_the_cpu_can_still_be_asked_for(cpu_build_beside_a_gpu):
    assert open_device("cpu", threads=3).backend.description.endswith("3 threads)")


@pytest.mark.gpu
def test_a_card_that_is_not_there(gpu):
    with pytest.raises(ModelError, match="there is no cuda:99"):
        open_device("cuda:99")
