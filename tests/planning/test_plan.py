"""The memory plan, against sizes worked out by hand and against what is really allocated."""

import json
import re

import pytest
from gguf import GGMLQuantizationType

from luce_server.launch import Launch
from pflash.config.resolve import resolve_settings
from pflash.errors import SettingsError
from pflash_tools.synth import PRESETS
from support.gguf_editing import header_only
from support.scripted import scripted_server
from support.servers import run_module
from support.talks import document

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
    assert lines["KV"] == pytest.approx(139264 * 16 * 4 * 2 * 144, rel=0.03)
    assert lines["recurrent state"] == pytest.approx(3 * 48 * 48 * 128 * 128 * 4, rel=0.35)
    assert plan.devices["cuda:0"].peak <= 24 * GIB and plan.choices.sessions_stay and plan.scored_tokens >= 262144


@pytest.mark.setting("memory_limit")
def test_a_smaller_card_gets_leaner_values(plan_for):
    plans = [plan_for(size) for size in (80, 32, 24, 20)]
    assert [plan.choices.kv[0] for plan in plans] == ["f16", "f16", "f16", "q8_0"]
    assert plans[0].context == 262144 > plans[1].context > plans[2].context >= 65536 > plans[3].context
    for plan, size in zip(plans[1:], (32, 24, 20), strict=True):
        assert 0.995 * size * GIB < plan.devices["cuda:0"].peak <= size * GIB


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
        (24, {"max_context": 262144}, r"--max-ctx (\d+); .*--cache-type-k q4_0 --cache-type-v q4_0$"),
        (17, {}, "leaving out --prefill-skip-park"),
        (18, {"max_context": 100000}, "together would make it fit|--max-ctx"),
        (12, {}, "smaller quantisation"),
    ],
)
def test_a_launch_that_cannot_fit_is_told_what_would(plan_for, size, flags, advice):
    with pytest.raises(SettingsError, match=r"does not fit on cuda:0: [\d,]+ of [\d,]+ MiB \(weights") as refusal:
        plan_for(size, **flags)
    found = re.search(advice, str(refusal.value))
    assert found, refusal.value
    if found.groups():
        assert plan_for(size, max_context=found[1]).context == int(found[1])
        with pytest.raises(SettingsError):
            plan_for(size, max_context=int(found[1]) + 256)


def test_the_command_plans_for_a_card_that_is_not_here(real_shapes):
    arguments = ("plan", real_shapes[0], "--target-device", "hip:7")
    plan = json.loads(run_module("pflash_tools", *arguments, "--device-memory-limit", "32G", "--json").stdout)
    assert plan["devices"]["hip:7"]["capacity"] == 32 * GIB and plan["max_ctx"] > 100000
    assert "pass --device-memory-limit" in run_module("pflash_tools", *arguments).stderr


@pytest.mark.parametrize(("preset", "limit"), [("tiny-qwen35", "130M"), ("tiny-llama", "56M")])
def test_a_busy_server_stays_within_its_plan_and_comes_near_it(synthetic, preset, limit):
    flags = {
        "max_context": 2048,
        "parallel": 1,
        "cache_mib": 0,
        "memory_limit": limit,
        "threads": 2,
        "speculator": "off",
    }
    with scripted_server(synthetic(preset), **flags) as server:
        for number in range(5):
            server.ask(document(70, f"text{number}_"))
        lines, backend = server.service.plan.devices["cpu"].lines, server.service.device.backend
    planned = sum(lines.values()) - lines["weights"]  # the CPU reads them where they lie
    assert 0.5 * planned < backend.peak_bytes <= planned
