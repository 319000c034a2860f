"""Fits a launch into its devices' memory, from the files' headers alone."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.limits import SPARE_PAGES, pages_for
from pflash.errors import SettingsError
from pflash.models.fp8 import Fp8
from pflash.models.model_file import ModelFile
from pflash.models.prediction_block import prediction_block_fault
from pflash.planning.footprint import MIB, Footprint
from pflash.planning.plan import Choices, DevicePlan, Plan
from pflash.runtime.devices import default_chunk

log = logging.getLogger(__name__)

OPENED_BYTES = 520 * MIB  # what opening a card has taken before its free memory can be read
_RUNTIME_BYTES = OPENED_BYTES + 280 * MIB  # and then kernels, libraries and recorded launches
_AMPLE_CONTEXT, _LEAST_CONTEXT = 65536, 4096  # speed and precision are given up for the first; the second is a must
_PLANNED_PROMPT = 131072  # tokens of a drafter session; longer prompts get the room of the other sessions
_SNAPSHOTS_SHARE_ON_GPU, _SNAPSHOTS_SHARE_ON_CPU = 0.5, 0.25  # of what is left in the end
_STATES_ON_HOST = 8


@dataclass(frozen=True)
class DrafterNeeds:
    model: ModelFile
    stops: tuple[int, ...]  # per decoder that is loaded: the block before which it stops
    reading_bytes: int  # per token of a session
    reads_whole: bool  # then a session holds KV too


@dataclass(frozen=True)
class Placed:
    """Each model, and the name of its device."""

    target: ModelFile | None
    drafter: DrafterNeeds | None
    draft: ModelFile | None
    devices: Mapping[str, str]  # by role: target, drafter, draft
    capacities: Mapping[str, int]  # by device


def choose_speculator(target: ModelFile, settings: Settings) -> str:
    fault = prediction_block_fault(target)
    if settings.speculator == "mtp" and fault:
        raise target.file.error(f"--speculator mtp cannot be used: {fault}")
    if settings.speculator != "auto":
        return settings.speculator
    return "draft" if settings.draft else "lookup" if fault else "mtp"


def make_plan(placed: Placed, settings: Settings) -> Plan:
    planner = _Planner(placed, settings)
    if (plan := planner.plan()) is None:
        raise SettingsError(f"{planner.shortfall()}. {_advice(placed, settings)}")
    if placed.target and plan.context > placed.target.shape.context:
        trained = placed.target.shape.context
        log.warning("--max-ctx %d is beyond the %d tokens that the model was trained for", plan.context, trained)
    return plan


def _advice(placed: Placed, settings: Settings) -> str:
    def fits(**changes: object) -> Plan | None:
        return _Planner(placed, replace(settings, **changes)).plan()  # type: ignore[arg-type]

    changes: dict[str, dict[str, object]] = {
        "--cache-type-k q8_0 --cache-type-v q8_0": {"key_type": "q8_0", "value_type": "q8_0"},
        "--cache-type-k q8_0 --cache-type-v q4_0": {"key_type": "q8_0", "value_type": "q4_0"},
        "--cache-type-k q4_0 --cache-type-v q4_0": {"key_type": "q4_0", "value_type": "q4_0"},
        "--parallel 1": {"parallel": 1},
        "--chunk 512": {"chunk": 512},
        "--speculator off": {"speculator": "off"},
        "leaving out --prefill-skip-park": {"skip_park": False},
        "--draft-residency auto": {"residency": "auto"},
    }
    ways = [flags for flags, change in changes.items() if fits(**change)]
    if settings.max_context and (largest := _Planner(placed, settings).largest_context()) > 0:
        ways.insert(0, f"--max-ctx {largest}")
    if ways:
        return "Any one of these would make it fit: " + "; ".join(ways)
    together: dict[str, object] = {}
    for count, change in enumerate(list(changes.values())[2:], 3):
        if fits(**(together := together | change)):
            return "These together would make it fit: " + "; ".join(list(changes)[2:count])
    return "No flag makes it fit: use a smaller quantisation, or put another engine behind --prefill-upstream-base"


class _Planner:
    def __init__(self, placed: Placed, settings: Settings) -> None:
        self._placed, self._settings, self._home = placed, settings, placed.devices["target"]
        self._is_gpu = self._home != "cpu"
        self._speculator = choose_speculator(placed.target, settings) if placed.target else "off"
        self._target = placed.target and Footprint(
            placed.target, self._is_gpu, predicts=self._speculator == "mtp", fp8=Fp8.of(settings)
        )
        self._draft = Footprint(placed.draft, self._is_gpu) if placed.draft and self._speculator == "draft" else None
        needs = placed.drafter
        self._drafters = [Footprint(needs.model, self._is_gpu, stop) for stop in needs.stops] if needs else []
        self._drafter_chunk = max(default_chunk(self._is_gpu), 1024)
        self._shares_card = bool(self._target and needs) and placed.devices["drafter"] == self._home

    def plan(self) -> Plan | None:
        """The first choices that give an ample context; else the last without parking that give a usable one."""
        trained, asked = self._placed.target.shape.context if self._placed.target else 0, self._settings.max_context
        options = [(choices, self._largest(choices, asked or trained)) for choices in self._concessions()]
        unparked = [option for option in options if option[0].parks == options[0][0].parks]
        for candidates, goal in (
            (unparked, _AMPLE_CONTEXT),
            (unparked[-1:], _LEAST_CONTEXT),
            (options[-1:], _LEAST_CONTEXT),
        ):
            for choices, context in candidates:
                if context >= (asked or min(trained, goal)):
                    return self._finished(choices, context if self._target else 0)
        return None

    def largest_context(self) -> int:
        return max(self._largest(choices, self._settings.max_context or 0) for choices in self._concessions())

    def shortfall(self) -> str:
        *_, leanest = self._concessions()
        context = self._settings.max_context or _LEAST_CONTEXT
        over = {name: plan for name, plan in self._devices(leanest, context).items() if plan.peak > plan.capacity}
        return (
            f"with a context of {context}, the launch does not fit on " + Plan(leanest, 0, 0, 0, over).device_lines()[0]
        )

    def _concessions(self) -> Iterator[Choices]:
        """From the best to the leanest, each step giving up what costs least. What the user set stays."""
        settings = self._settings
        may_park = self._is_gpu and self._shares_card and not settings.skip_park

        def parked(choices: Choices, parks: bool) -> Choices:
            stays = settings.residency == "persistent" or (settings.residency == "auto" and not parks)
            return replace(choices, parks=parks, drafter_stays=stays, sessions_stay=stays and choices.sessions_stay)

        def kv(default: str) -> tuple[str, str]:
            return settings.key_type or default, settings.value_type or default

        chunk = settings.chunk or default_chunk(self._is_gpu)
        best = Choices(kv("f16"), chunk, settings.parallel or 4, self._speculator, 9, True, True, False)
        yield (choices := parked(best, may_park and settings.profile == "builtin"))
        yield (choices := replace(choices, cached_states=3))
        yield (choices := replace(choices, chunk=settings.chunk or min(chunk, 4096)))
        yield (choices := replace(choices, parallel=settings.parallel or 2))
        if self._is_gpu and settings.residency != "persistent":
            yield (choices := replace(choices, sessions_stay=False))
        if self._target and self._target.model.shape.attention.head_size % 32 == 0:
            yield (choices := replace(choices, kv=kv("q8_0")))
        yield (choices := replace(choices, parallel=settings.parallel or 1, chunk=settings.chunk or min(chunk, 2048)))
        yield parked(choices, may_park)

    def _largest(self, choices: Choices, most: int) -> int:
        """`most` if that fits, else whole pages; -1 if nothing does."""

        def fits(context: int) -> bool:
            return all(plan.peak <= plan.capacity for plan in self._devices(choices, context).values())

        if fits(most):
            return most
        low, high = -1, pages_for(most)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle * _native.PAGE_TOKENS) else (low, middle)
        return max(-1, low * _native.PAGE_TOKENS)

    def _devices(self, choices: Choices, context: int, snapshot_pages: int = 0) -> dict[str, DevicePlan]:
        names, pages = self._placed.devices, self._running_pages(choices, context)
        lines: dict[str, dict[str, int]] = {name: {} for name in names.values()}
        if target := self._target:
            undo = target.undo if choices.speculator != "off" else 0
            states = min(choices.cached_states, self._settings.cache_slots) * target.state
            lines[self._home] |= {
                "weights": target.weights,
                "KV": pages * target.page(choices.kv),
                "recurrent state": choices.parallel * (target.state + undo) + target.state,
                "snapshots": states + snapshot_pages * target.page(choices.kv),
                "workspace": target.workspace(choices.chunk, choices.kv, context),
            }
        if draft := self._draft:
            held = (pages + snapshot_pages) * draft.page() + 2 * (choices.parallel + 1) * draft.state
            lines[names["draft"]]["draft model"] = draft.weights + draft.workspace(choices.chunk) + held
        if self._drafters:
            lines[names["drafter"]] |= {"drafter": self._drafter_bytes, "sessions": self._sessions_bytes(choices)}
        plans = {
            name: DevicePlan(
                self._placed.capacities[name], parts | ({"runtime": _RUNTIME_BYTES} if self._is_gpu else {})
            )
            for name, parts in lines.items()
            if parts
        }
        if target and choices.parks and not choices.drafter_stays:
            passing = self._drafter_bytes + self._sessions_bytes(choices)  # gone by the time that the target is back
            plans[self._home] = replace(plans[self._home], shared=min(target.weights, passing))
        return plans

    def _finished(self, choices: Choices, context: int) -> Plan:
        """Shares out what is left: first to snapshots, then as headroom, most of it for prompts longer than planned."""
        devices, target, extra_pages = self._devices(choices, context), self._target, 0
        if target:
            share = _SNAPSHOTS_SHARE_ON_GPU if self._is_gpu else _SNAPSHOTS_SHARE_ON_CPU
            page, asked = target.page(choices.kv), self._settings.cache_mib
            roomier = self._devices(choices, context, 1)
            extra_pages = min(
                int((plan.capacity - plan.peak) * (share if asked is None else 0.9)) // (roomier[name].peak - plan.peak)
                for name, plan in devices.items()
                if roomier[name].peak > plan.peak
            )
            useful = (
                asked * MIB // page if asked else (self._settings.cache_slots + choices.parallel) * pages_for(context)
            )
            devices = self._devices(choices, context, extra_pages := min(extra_pages, useful))

        limits, scored = {}, 0
        if self._drafters:
            card = devices[self._placed.devices["drafter"]]
            headroom = int((card.capacity - card.peak) * (0.75 if self._shares_card else 1))
            freed = target.weights - card.shared if target and card.shared else 0
            limits["drafter"] = card.lines["drafter"] + card.lines["sessions"] + headroom + freed
            scored = min(
                self._settings.max_raw_tokens, (limits["drafter"] - self._drafter_bytes) // self._session_token
            )
        if not target:
            return Plan(choices, 0, 0, 0, devices, limits, scored)
        home = devices[self._home]
        beside = limits["drafter"] if self._shares_card and not home.shared else 0
        limits["target"] = (
            home.capacity - home.lines.get("runtime", 0) - beside - (0 if self._is_gpu else target.weights)
        )
        pages = self._running_pages(choices, context) + extra_pages
        cache_bytes = pages * target.page(choices.kv) + (choices.cached_states + _STATES_ON_HOST) * target.state
        return Plan(choices, context, pages, cache_bytes, devices, limits, scored)

    def _running_pages(self, choices: Choices, context: int) -> int:
        return pages_for(context) + SPARE_PAGES * choices.parallel

    @cached_property
    def _drafter_bytes(self) -> int:
        return sum(
            drafter.weights + drafter.workspace(self._drafter_chunk) + 4 * drafter.state for drafter in self._drafters
        )

    @cached_property
    def _session_token(self) -> int:
        needs = self._placed.drafter
        assert needs
        return needs.reading_bytes + needs.reads_whole * max(drafter.kv_per_token() for drafter in self._drafters)

    def _sessions_bytes(self, choices: Choices) -> int:
        kept = self._settings.drafter_sessions if choices.sessions_stay else 0
        return max(1, kept) * min(_PLANNED_PROMPT, self._settings.max_raw_tokens) * self._session_token
