"""Fits a launch into its devices' memory, from the files' headers alone."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.limits import most_snapshots, pages_for
from pflash.errors import SettingsError
from pflash.models.model_file import ModelFile
from pflash.models.placement import HOST, Placement, shared_out, stage_roles
from pflash.models.prediction_block import prediction_block_fault
from pflash.planning.dry_run import DryRuns, Footprint, Placed, running_pages
from pflash.planning.plan import MIB, Choices, DevicePlan, Plan
from pflash.planning.stepping import Kernels
from pflash.runtime.devices import default_chunk

log = logging.getLogger(__name__)

OPENED_BYTES = 520 * MIB  # what opening a card has taken before its free memory can be read
_RUNTIME_BYTES = {"cuda": OPENED_BYTES + 160 * MIB, "hip": OPENED_BYTES + 280 * MIB}  # with kernels and recordings
_AMPLE_CONTEXT, _LEAST_CONTEXT = 65536, 4096  # speed and precision are given up for the first; the second is a must
_FAIR_CONTEXT = 32768  # of a dense model with blocks on the host. Each gigabyte more there costs 10 ms a token
_PLANNED_PROMPT = 131072  # tokens of a drafter session; longer prompts get the room of the other sessions
_SNAPSHOTS_SHARE_ON_GPU, _SNAPSHOTS_SHARE_ON_CPU = 0.5, 0.25  # of what is left in the end
_STATES_SHARE, _MOST_CACHED_STATES = 0.25, 64  # of what is left before that
_CHUNK_SHARE = 0.1  # and before that
_STATES_ON_HOST = 8
_LEANER_CHUNK, _LARGEST_CHUNK = 4096, 32768
_SPILLED_SHARE_OF_HOST = 0.25
_NO_WAY = "No flag makes it fit: use a smaller quantisation, or put another engine behind --prefill-upstream-base"
_LET_GO = "It fits if --host-blocks and --tensor-split are left to the plan"
_MOST_TOKENS = 2**24  # of a context or a scored prompt


def choose_speculator(target: ModelFile, settings: Settings) -> str:
    fault = prediction_block_fault(target)
    if settings.speculator == "mtp" and fault:
        raise target.file.error(f"--speculator mtp cannot be used: {fault}")
    if settings.speculator != "auto":
        return settings.speculator
    return "draft" if settings.draft else "lookup" if fault else "mtp"


def make_plan(placed: Placed, settings: Settings) -> Plan:
    runs = DryRuns(placed, settings)
    planner = _Planner(placed, settings, runs)
    if (choices := planner.choose()) is None:
        freer = replace(settings, host_blocks=None, tensor_split=None)
        is_held = freer != settings and _Planner(placed, freer, runs).choose()
        advice = _advice(placed, settings, runs, otherwise="" if is_held else _NO_WAY)
        raise SettingsError(". ".join(filter(None, [planner.shortfall(), advice, _LET_GO if is_held else ""])))
    plan = planner.finished(choices)
    if choices.placement.host_blocks and settings.host_blocks is None:
        advice = _advice(placed, replace(settings, host_blocks=0), runs, otherwise="A smaller quantisation may fit")
        log.warning("the model does not fit on the card, so a part stays in host memory, which is slower. %s", advice)
    if placed.target and plan.context > placed.target.shape.context:
        trained = placed.target.shape.context
        log.warning("--max-ctx %d is beyond the %d tokens that the model was trained for", plan.context, trained)
    return plan


def fits_without_host(placed: Placed, settings: Settings) -> bool:
    """Or with as many blocks there as the user asked for."""
    settings = replace(settings, host_blocks=settings.host_blocks or 0)
    return _Planner(placed, settings, DryRuns(placed, settings)).choose() is not None


def _advice(placed: Placed, settings: Settings, runs: DryRuns, otherwise: str) -> str:
    def fits(**changes: object) -> Choices | None:
        return _Planner(placed, replace(settings, **changes), runs).choose()  # type: ignore[arg-type]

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
    if settings.max_context and (largest := _Planner(placed, settings, runs).largest_context()) > 0:
        ways.insert(0, f"--max-ctx {largest}")
    blind = replace(placed, projector=None)
    if placed.projector and _Planner(blind, settings, DryRuns(blind, settings)).choose():
        ways.append("--mmproj off")
    if ways:
        return "Any one of these would make it fit: " + "; ".join(ways)
    together: dict[str, object] = {}
    for count, change in enumerate(list(changes.values())[2:], 3):
        if fits(**(together := together | change)):
            return "These together would make it fit: " + "; ".join(list(changes)[2:count])
    return otherwise


def _largest(most: int, fits: Callable[[int], bool], step: int = _native.PAGE_TOKENS) -> int:
    """`most` if that fits, else whole steps; 0 if none does."""
    if fits(most):
        return most
    low, high = 0, -(-most // step)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle * step) else (low, middle)
    return low * step


class _Planner:
    def __init__(self, placed: Placed, settings: Settings, runs: DryRuns) -> None:
        if placed.target and (settings.max_context or 0) > _MOST_TOKENS:
            raise SettingsError(f"--max-ctx can be at most {_MOST_TOKENS}")
        self._placed, self._settings, self._runs, self._home = placed, settings, runs, placed.devices["target"]
        self._is_gpu, self._target = self._home != "cpu", placed.target
        self._speculator = choose_speculator(placed.target, settings) if placed.target else "off"
        self._shares_card = bool(placed.target and placed.drafter) and placed.devices["drafter"] == self._home
        self._most = (settings.max_context or placed.target.shape.context) if placed.target else 0
        self._blocks = placed.target.shape.blocks if placed.target else 0
        self._stages = stage_roles(sum(role.startswith("target") for role in placed.devices))
        self._host_blocks = min(settings.host_blocks or 0, self._blocks) if HOST in placed.devices else 0
        self._may_host = HOST in placed.devices and settings.host_blocks is None

    def choose(self) -> Choices | None:
        """The first choices that give an ample context; else the last without parking that give a usable one. The host
        comes after those, but experts cost so little there that they go to it for an ample context."""
        options = list(self._concessions())
        unparked = [choices for choices in options if choices.parks == options[0].parks]
        is_mixture = bool(self._target and self._target.shape.experts)
        chunk = options[0].chunk if is_mixture else self._settings.chunk or _LEANER_CHUNK
        streaming = replace(unparked[-1], chunk=chunk, parallel=self._settings.parallel or 2)
        usable = [(unparked[-1], _LEAST_CONTEXT, False), (options[-1], _LEAST_CONTEXT, False)]
        hosting = [(it, _AMPLE_CONTEXT if is_mixture else _FAIR_CONTEXT, True) for it in (streaming, unparked[-1])]
        attempts = [(choices, _AMPLE_CONTEXT, False) for choices in unparked]
        attempts += hosting + usable if is_mixture else usable + hosting
        for choices, goal, hosts in attempts + [(choices, goal, True) for choices, goal, _ in usable]:
            context = self._settings.max_context or min(self._most, goal)
            if (self._may_host or not hosts) and self._fits(placed := self._place(choices, context, hosts), context):
                return placed
        return None

    def largest_context(self) -> int:
        """Under the leanest choices, which are the last that a launch tries."""
        *_, leanest = self._concessions()
        return _largest(self._most, lambda context: self._fits(self._place(leanest, context, self._may_host), context))

    def shortfall(self) -> str:
        *_, leanest = self._concessions()
        context = self._settings.max_context or _LEAST_CONTEXT
        plans = self._devices(self._place(leanest, context, self._may_host), context)
        over = Plan(leanest, 0, 0, 0, {name: plan for name, plan in plans.items() if plan.peak > plan.capacity})
        return f"with a context of {context}, the launch does not fit on " + ", nor on ".join(over.device_lines())

    def _place(self, choices: Choices, context: int, hosts: bool) -> Choices:
        """If it `hosts`, with the fewest blocks on the host that let the rest fit, or else with all."""
        if not hosts:
            return self._split(choices, context, self._host_blocks)

        def fits(on_cards: int) -> bool:
            return min(self._spare(self._split(choices, context, self._blocks - on_cards), context)) >= 0

        on_cards = _largest(self._blocks, fits, step=1) if fits(0) else 0
        return self._split(choices, context, self._blocks - on_cards)

    def _split(self, choices: Choices, context: int, host_blocks: int) -> Choices:
        """Unless the user has said how, blocks move between the stages while that gives the fullest card more room."""
        asked, names = self._settings.tensor_split, [self._placed.devices[stage] for stage in self._stages]
        shares = list(filter(None, asked)) if asked else [self._placed.capacities[name] + 1 for name in names]
        counts = shared_out(self._blocks, shares) if self._target else ()

        def with_counts(counts: tuple[int, ...]) -> Choices:
            return replace(choices, placement=Placement(counts, host_blocks))

        while len(set(names)) > 1 and not asked:
            moved = (
                tuple(count + (stage == to) - (stage == source) for stage, count in enumerate(counts))
                for source, to in permutations(range(len(counts)), 2)
                if counts[source] > 1
            )
            best = max([counts, *moved], key=lambda it: self._spare(with_counts(it), context))
            if best == counts:
                break
            counts = best
        return with_counts(counts)

    def _spare(self, choices: Choices, context: int) -> list[int]:
        """The bytes that each of the target's cards has left, ascending."""
        plans, names = self._devices(choices, context), {self._placed.devices[stage] for stage in self._stages}
        return sorted(plans[name].capacity - plans[name].peak for name in names & plans.keys())

    def _concessions(self) -> Iterator[Choices]:
        """From the best to the leanest, each step giving up what costs least. What the user set stays."""
        settings = self._settings
        may_park = self._is_gpu and self._shares_card and not settings.skip_park

        def parked(choices: Choices, parks: bool) -> Choices:
            stays = settings.residency == "persistent" or (settings.residency == "auto" and not parks)
            return replace(choices, parks=parks, drafter_stays=stays, sessions_stay=stays and choices.sessions_stay)

        def kv(default: str) -> tuple[str, str]:
            return settings.key_type or default, settings.value_type or default

        chunk, slots = settings.chunk or default_chunk(self._is_gpu), most_snapshots(settings.cache_slots)
        best = Choices(kv("f16"), chunk, settings.parallel or 4, self._speculator, min(9, slots), True, True, False)
        if self._target:
            best = replace(best, kernels=Kernels.of(self._target, self._home, settings))
        yield (choices := parked(best, may_park and settings.profile == "builtin"))
        yield (choices := replace(choices, cached_states=min(3, slots)))
        yield (choices := replace(choices, chunk=settings.chunk or min(chunk, _LEANER_CHUNK)))
        yield (choices := replace(choices, parallel=settings.parallel or 2))
        if self._is_gpu and settings.residency != "persistent":
            yield (choices := replace(choices, sessions_stay=False))
        if self._target and all(it.head_size % 32 == 0 for it in self._target.shape.attentions.values()):
            yield (choices := replace(choices, kv=kv("q8_0")))
        yield (choices := replace(choices, parallel=settings.parallel or 1, chunk=settings.chunk or min(chunk, 2048)))
        yield parked(choices, may_park)

    def _fits(self, choices: Choices, context: int) -> bool:
        return all(plan.peak <= plan.capacity for plan in self._devices(choices, context).values())

    def _footprints(self, choices: Choices, context: int, snapshot_pages: int) -> dict[str, Footprint]:
        """By role."""
        footprints = self._runs.generating(choices, context, snapshot_pages) if self._target else {}
        if not self._placed.drafter:
            return footprints
        sessions = max(1, self._settings.drafter_sessions if choices.sessions_stay else 0)
        return footprints | {
            "drafter": self._runs.scoring(min(_PLANNED_PROMPT, self._settings.max_raw_tokens), sessions)
        }

    def _devices(self, choices: Choices, context: int, snapshot_pages: int = 0) -> dict[str, DevicePlan]:
        footprints, lines = self._footprints(choices, context, snapshot_pages), dict[str, Counter[str]]()
        for role, footprint in footprints.items():
            lines.setdefault(self._placed.devices[role], Counter()).update(footprint.lines)
        for name in lines.keys() - {"cpu"}:
            lines[name]["runtime"] = _RUNTIME_BYTES[name.partition(":")[0]]
        plans = {name: DevicePlan(self._placed.capacities[name], dict(parts)) for name, parts in lines.items()}
        if choices.parks and not choices.drafter_stays:  # all but the encoder is gone when the target is back
            shared = min(
                lines[self._home]["weights"], footprints["drafter"].total - lines[self._home].get("encoder", 0)
            )
            plans[self._home] = replace(plans[self._home], shared=shared)
        return plans

    def finished(self, choices: Choices) -> Plan:
        """Shares out what is left: first to snapshots, then as headroom, most of it for prompts longer than planned."""
        context = _largest(self._most, lambda context: self._fits(choices, context))
        page, state = self._runs.block_bytes(choices) if self._target else (0, 0)
        if self._is_gpu and self._target:
            choices = self._with_larger_chunk(choices, context)
        if self._is_gpu and state:
            choices = self._with_more_states(choices, context, state)
        extra_pages = self._snapshot_pages(choices, context, page) if self._target else 0
        devices, footprints = (
            self._devices(choices, context, extra_pages),
            self._footprints(choices, context, extra_pages),
        )
        peaks, limits, scored = {role: footprint.peaks for role, footprint in footprints.items()}, {}, 0
        if self._placed.drafter:
            card = devices[self._placed.devices["drafter"]]
            headroom = int((card.capacity - card.peak) * (0.75 if "weights" in card.lines else 1))
            freed = card.lines["weights"] - card.shared if card.shared else 0
            limits["drafter"] = footprints["drafter"].total + headroom + freed
            most = min(self._settings.max_raw_tokens, _MOST_TOKENS)
            scored = _largest(most, lambda tokens: self._runs.scoring(tokens, 1).total <= limits["drafter"], 1024)
        if not self._target:
            return Plan(choices, 0, 0, 0, devices, limits, scored, peaks)
        for stage in self._stages:
            name = self._placed.devices[stage]
            card, others = devices[name], [it for it in self._stages if self._placed.devices[it] == name]
            has_drafter = self._placed.devices.get("drafter") == name and not card.shared
            beside = limits["drafter"] if has_drafter else card.lines.get("encoder", 0)
            left = card.capacity - card.lines.get("runtime", 0) - beside - sum(footprints[it].total for it in others)
            limits[stage] = footprints[stage].total + left // len(others)
        pages = running_pages(choices, context) + extra_pages
        cache_bytes = pages * page + (choices.cached_states + _STATES_ON_HOST) * state
        spilled = self._spilled_pages(choices, context, page, state, devices)
        return Plan(choices, context, pages, cache_bytes, devices, limits, scored, peaks, spilled)

    def _spilled_pages(
        self, choices: Choices, context: int, page: int, state: int, devices: dict[str, DevicePlan]
    ) -> int:
        """The last request to be spilled may pass that number by all of its own. A draft model has room for none."""
        if HOST not in self._placed.devices or self._placed.draft_model:
            return 0
        free = self._placed.capacities["cpu"] - (devices["cpu"].peak if "cpu" in devices else 0)
        return max(0, int(_SPILLED_SHARE_OF_HOST * free - choices.parallel * state) // page - pages_for(context))

    def _snapshot_pages(self, choices: Choices, context: int, page: int) -> int:
        asked = self._settings.cache_mib
        share = 0.9 if asked is not None else _SNAPSHOTS_SHARE_ON_GPU if self._is_gpu else _SNAPSHOTS_SHARE_ON_CPU
        devices, fits = self._devices(choices, context), self._within_share(choices, context, share)
        useful = asked * MIB // page if asked else (self._settings.cache_slots + choices.parallel) * pages_for(context)
        most = min(useful, sum(plan.capacity for plan in devices.values()) // page, pages_for(_MOST_TOKENS))
        return _largest(most, lambda pages: fits(choices, pages), step=1)

    def _with_larger_chunk(self, choices: Choices, context: int) -> Choices:
        """Each doubling halves the work of expanding the weights. Several cards overlap better with smaller chunks."""
        is_open = not self._settings.chunk and len(self._stages) == 1
        while is_open and default_chunk(True) <= choices.chunk < min(context, _LARGEST_CHUNK):
            if not self._within_share(choices, context, _CHUNK_SHARE)(replace(choices, chunk=2 * choices.chunk), 0):
                break
            choices = replace(choices, chunk=2 * choices.chunk)
        return choices

    def _with_more_states(self, choices: Choices, context: int, state: int) -> Choices:
        """A state that stays on the card never has to be moved."""
        fits, asked = self._within_share(choices, context, _STATES_SHARE), self._settings.cache_mib
        most = min(most_snapshots(self._settings.cache_slots), asked * MIB // state if asked else _MOST_CACHED_STATES)
        count = _largest(most, lambda count: fits(replace(choices, cached_states=count), 0), step=1)
        return replace(choices, cached_states=max(count, choices.cached_states))

    def _within_share(self, choices: Choices, context: int, share: float) -> Callable[[Choices, int], bool]:
        """Tells whether other choices, with so many more pages, take at most that share of what these leave."""
        devices = self._devices(choices, context)
        bounds = {name: plan.peak + share * (plan.capacity - plan.peak) for name, plan in devices.items()}
        return lambda other, pages: all(
            plan.peak <= bounds[name] for name, plan in self._devices(other, context, pages).items()
        )
