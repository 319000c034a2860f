"""The memory plan, against sizes worked out by hand."""

import json
import math
import re
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType

from luce_server.launch import Launch
from pflash.config.resolve import resolve_settings
from pflash.errors import ModelError, SettingsError
from pflash.runtime.devices import Device
from pflash_tools.synth import PRESETS
from support.gguf_editing import header_only
from support.servers import run_module

GIB, MIB = 2**30, 2**20


@pytest.fixture(scope="module")
def real_shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return (
        header_only(folder / "target.gguf", PRESETS["qwen3.8-27b"], GGMLQuantizationType.IQ4_XS),
        header_only(folder / "drafter.gguf", PRESETS["qwen3.5-0.8b"], GGMLQuantizationType.BF16),
    )


@pytest.fixture
def plan_for(real_shapes):
    def plan(gibibytes, compresses=True, **flags):
        given = {"device": "cuda", "memory_limit": gibibytes, "skip_park": 1} | flags
        given = {name: str(value) for name, value in given.items() if value is not None}
        settings = resolve_settings(given, drafter=str(real_shapes[1]) if compresses else None)
        return Launch.of(str(real_shapes[0]), settings).plan()

    return plan


def test_the_lines_of_the_27b(plan_for):
    plan = plan_for(24, max_context=139264, key_type="q4_0", value_type="q4_0", residency="persistent", parallel=1)
    lines = plan.devices["cuda:0"].lines
    assert 13.32 * GIB < lines["weights"] < 13.65 * GIB
    pages, page = 139264 // 256 + 6, 256 * 16 * 4 * 2 * 144  # with one request's spare pages
    assert lines["KV"] == math.ceil(pages / (64 * MIB // page)) * 64 * MIB  # in slabs
    assert lines["recurrent state"] == pytest.approx(3 * 48 * 48 * 128 * 128 * 4, rel=0.35)
    assert plan.devices["cuda:0"].peak <= 24 * GIB and plan.choices.sessions_stay and plan.scored_tokens >= 262144


@pytest.mark.setting("memory_limit")
def test_a_smaller_card_gets_leaner_values(plan_for):
    plans = [plan_for(size) for size in (80, 32, 24, 20)]
    assert [plan.choices.kv[0] for plan in plans] == ["f16", "f16", "f16", "q8_0"]
    assert [plan.choices.chunk for plan in plans[:2]] == [32768, 8192] and plan_for(
        80, chunk=8192
    ).choices.chunk == 8192
    assert plans[0].context == 262144 > plans[1].context > plans[2].context >= 65536 > plans[3].context
    for plan, size in zip(plans[1:], (32, 24, 20), strict=True):
        assert 0.995 * size * GIB < plan.devices["cuda:0"].peak <= size * GIB


def test_a_roomy_card_keeps_a_state_for_every_snapshot(plan_for):
    assert [plan_for(size).choices.cached_states for size in (80, 24)] == [64, 3]
    assert plan_for(80, cache_slots=2).engine_limits.cached_states == 4  # what is read ahead has two slots more


def test_it_parks_only_if_it_must(plan_for, real_shapes):
    assert [plan_for(size, skip_park=None).choices.parks for size in (24, 17)] == [False, True]
    assert not plan_for(80, compresses=False, skip_park=None, enabled="on", drafter=real_shapes[1]).choices.parks
    builtin = plan_for(80, skip_park=None, profile="builtin").choices
    assert (builtin.parks, builtin.drafter_stays, builtin.sessions_stay) == (True, False, False)


@pytest.mark.setting("drafter_device", "draft_device")
@pytest.mark.parametrize("field", ["drafter_device", "draft_device"])
def test_another_card_takes_the_drafter_and_nothing_is_parked(plan_for, field):
    plan = plan_for(17, skip_park=None, **{field: "cuda:1"})
    assert not plan.choices.parks and "drafter" not in plan.devices["cuda:0"].lines
    assert set(plan.devices["cuda:1"].lines) == {"drafter", "sessions", "runtime"}


@pytest.mark.parametrize(
    ("size", "flags", "advice"),
    [
        (
            24,
            {"max_context": 262144},
            r"--max-ctx (\d+); .*--cache-type-k q4_0 --cache-type-v q4_0\. It fits if",
        ),
        (17, {}, "leaving out --prefill-skip-park"),
        (18, {"max_context": 100000}, "together would make it fit|--max-ctx"),
        (12, {}, r"\). It fits if --host-blocks"),
        (4, {}, "smaller quantisation"),
    ],
)
def test_a_launch_that_cannot_fit_is_told_what_would(plan_for, size, flags, advice):
    with pytest.raises(SettingsError, match=r"does not fit on cuda:0: [\d,]+ of [\d,]+ MiB \(weights") as refusal:
        plan_for(size, host_blocks=0, **flags)
    found = re.search(advice, str(refusal.value))
    assert found, refusal.value
    if found.groups():
        assert plan_for(size, host_blocks=0, max_context=found[1]).context == int(found[1])
        with pytest.raises(SettingsError):
            plan_for(size, host_blocks=0, max_context=int(found[1]) + 256)


def test_the_command_plans_for_a_card_that_is_not_here(real_shapes):
    arguments = ("plan", real_shapes[0], "--target-device", "hip:7")
    plan = json.loads(run_module("pflash_tools", *arguments, "--device-memory-limit", "32G", "--json").stdout)
    assert plan["devices"]["hip:7"]["capacity"] == 32 * GIB and plan["max_ctx"] > 100000
    assert "pass --device-memory-limit" in run_module("pflash_tools", *arguments).stderr


def test_guessing_takes_no_second_recurrent_state(plan_for):
    def states(**flags):
        return plan_for(80, **flags).devices["cuda:0"].lines["recurrent state"] / (150 * MIB)

    assert states(parallel=32, speculator="off") == 33 == states(parallel=32)
    assert states(parallel=64) - states(parallel=32) == pytest.approx(32)


def test_the_workspace_grows_with_the_rows_of_many_streams(plan_for):
    few, many = (
        plan_for(80, parallel=count, speculator="off").devices["cuda:0"].lines["workspace"] for count in (16, 64)
    )
    logits, mask, changes = 248320 * 4, 248320 // 8, 1024 * 16
    kept_projections, attention_partials = 48 * 16512 * 2, 24 * 64 * 258 * 4
    row = logits + mask + changes + kept_projections + attention_partials
    assert many - few == pytest.approx(48 * row, rel=0.1)


def test_a_context_that_no_device_could_hold_is_refused(plan_for):
    with pytest.raises(SettingsError, match="--max-ctx can be at most 16777216"):
        plan_for(80, max_context=10**12)
    with pytest.raises(SettingsError, match=r"would make it fit: --max-ctx \d+"):
        plan_for(80, max_context=2**24, host_blocks=0)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return header_only(folder / "moe.gguf", PRESETS["qwen3.5-35b-a3b"], GGMLQuantizationType.Q4_K)


@pytest.fixture(autouse=True)
def roomy_host(monkeypatch):
    monkeypatch.setattr("luce_server.launch.host_bytes", lambda: 64 * GIB)


def launch_of(path, **flags):
    return Launch.of(str(path), resolve_settings({name: str(value) for name, value in flags.items()}))


@pytest.mark.setting("host_blocks")
def test_as_few_experts_as_must_stay_on_the_host(mixture, caplog):
    plan = launch_of(mixture, device="cuda", memory_limit=12).plan()
    blocks, experts = plan.choices.placement.host_blocks, 257 * 3 * 2048 * 512 * 144 // 256
    assert plan.context >= 65536 and plan.choices.chunk == 8192 and "stays in host memory" in caplog.text
    assert plan.devices["cpu"].lines["weights"] == pytest.approx(blocks * experts, rel=0.01)
    assert 12 * GIB - experts < plan.devices["cuda:0"].peak <= 12 * GIB
    assert launch_of(mixture, device="cuda", memory_limit=12, host_blocks=blocks - 1).plan().choices.chunk < 8192
    assert "cpu" not in launch_of(mixture, device="cuda", memory_limit=24).plan().devices
    assert (
        launch_of(mixture, device="cuda", memory_limit=80, host_blocks=999).plan().choices.placement.host_blocks == 40
    )


@pytest.mark.parametrize("gibibytes", [12, 6])
def test_a_dense_model_keeps_whole_blocks_on_the_host(real_shapes, gibibytes):
    """Its mixers alone take 3.9 GiB, and its embedding and head 1.3."""
    plan = launch_of(real_shapes[0], device="cuda", memory_limit=gibibytes).plan()
    blocks, block = plan.choices.placement.host_blocks, 5120 * (3 * 17408 + 22000) * 17 // 32
    assert plan.devices["cpu"].lines["weights"] == pytest.approx(blocks * block, rel=0.02)
    assert plan.context >= 32768 and gibibytes * GIB - block < plan.devices["cuda:0"].peak <= gibibytes * GIB


def test_a_model_that_fits_nowhere_is_refused_with_the_sizes(mixture, monkeypatch):
    monkeypatch.setattr("luce_server.launch.host_bytes", lambda: 4 * GIB)
    with pytest.raises(SettingsError, match=r"does not fit on cpu: [\d,]+ of 4,096 MiB \(weights"):
        launch_of(mixture, device="cuda", memory_limit=12).plan()


def test_two_cards_are_filled_alike(plan_for):
    plan = plan_for(16, device="cuda:0,cuda:1", max_context=65536, cache_mib=1)
    first, second = (plan.devices[name] for name in ("cuda:0", "cuda:1"))
    blocks = plan.choices.placement.stage_blocks
    assert sum(blocks) == 64 and blocks[0] < blocks[1] and "drafter" in first.lines  # which takes the room of some
    assert abs(first.peak - second.peak) < 600 * MIB and not plan.choices.placement.host_blocks


@pytest.mark.setting("tensor_split")
def test_the_split_can_be_given(plan_for):
    plan = plan_for(24, tensor_split="3,0,1")
    assert plan.choices.placement.stage_blocks == (48, 16) and list(plan.devices) == ["cuda:0", "cuda:2"]
    with pytest.raises(SettingsError, match="one number for each device"):
        plan_for(24, tensor_split="3,1", device="cuda:1")


@pytest.mark.parametrize(("gibibytes", "cards", "uses_host"), [(24, 1, False), (14, 2, False), (5, 3, True)])
def test_it_takes_as_few_cards_as_fit(real_shapes, monkeypatch, gibibytes, cards, uses_host):
    free = SimpleNamespace(card_memory=SimpleNamespace(free=gibibytes * GIB, is_integrated=False))
    monkeypatch.setattr("luce_server.launch.open_device", lambda name, *_: Device(free, name != "cpu"))
    monkeypatch.setattr("pflash._native.gpu_count", lambda: 3)
    _, devices, plan = launch_of(real_shapes[0], device="cuda").planned()
    assert list(plan.devices) == [f"cuda:{index}" for index in range(cards)] + ["cpu"] * uses_host
    assert list(devices) == plan.choices.placement.roles


@pytest.mark.parametrize("second", ["too old", (24, True), (2, False)])
def test_a_second_card_that_cannot_help_is_left_out(mixture, monkeypatch, second):
    def opened(name, *_):
        if name == "cuda:1" and second == "too old":
            raise ModelError("cuda:1 is older than sm_80")
        size, is_integrated = second if name == "cuda:1" else (12, False)
        return Device(SimpleNamespace(card_memory=SimpleNamespace(free=size * GIB, is_integrated=is_integrated)), True)

    monkeypatch.setattr("luce_server.launch.open_device", opened)
    monkeypatch.setattr("pflash._native.gpu_count", lambda: 2)
    assert list(launch_of(mixture, device="cuda").planned()[2].devices) == ["cuda:0", "cpu"]
