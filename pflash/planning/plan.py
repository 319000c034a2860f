"""What a launch will hold on each device, and the values that were chosen so that it fits."""

from dataclasses import dataclass, field

from pflash.engine.limits import Limits, Stepping
from pflash.models.loading import KvTypes
from pflash.models.placement import Placement
from pflash.planning.stepping import Kernels

MIB = 1 << 20


@dataclass(frozen=True)
class Choices:
    kv: KvTypes
    chunk: int
    parallel: int
    speculator: str  # off, lookup, draft or mtp
    cached_states: int  # of snapshots; the others' recurrent states lie on the host
    sessions_stay: bool  # on the device, between requests
    drafter_stays: bool
    parks: bool  # the target's weights leave the device while the drafter works
    placement: Placement = field(default_factory=Placement)
    kernels: Kernels = field(default_factory=Kernels)

    @property
    def stepping(self) -> Stepping:
        return self.kernels.stepping(self.chunk, self.parallel, self.speculator != "off", self.placement)


@dataclass(frozen=True)
class DevicePlan:
    capacity: int
    lines: dict[str, int]
    shared: int = 0  # by the drafter and the parked weights, and so in the lines twice

    @property
    def peak(self) -> int:
        return sum(self.lines.values()) - self.shared


@dataclass(frozen=True)
class Plan:
    choices: Choices
    context: int
    pages: int  # of KV, for requests and snapshots together
    cache_bytes: int  # the default size of the prefix cache, on the device and the host together
    devices: dict[str, DevicePlan]
    limits: dict[str, int] = field(default_factory=dict)  # on what the target's and the drafter's back end allocate
    scored_tokens: int = 0  # the longest prompt that the drafter has room for
    peaks: dict[str, dict[str, int]] = field(default_factory=dict)  # of each back end, by role and use
    spilled_pages: int = 0  # that running requests may have beyond `pages`, since some can wait on the host

    @property
    def engine_limits(self) -> Limits:
        it = self.choices
        return Limits(
            self.context,
            self.pages,
            self.cache_bytes,
            it.kv,
            it.chunk,
            it.parallel,
            it.speculator,
            it.cached_states,
            it.placement,
            it.stepping,
            self.spilled_pages,
        )

    def summary(self) -> str:
        choices = self.choices
        flags = (
            f"--max-ctx {self.context} --cache-type-k {choices.kv[0]} --cache-type-v {choices.kv[1]} "
            f"--chunk {choices.chunk} --parallel {choices.parallel} --speculator {choices.speculator}"
        )
        if blocks := choices.placement.stage_blocks:
            flags += " --tensor-split " + ",".join(map(str, blocks))
        if choices.placement.host_blocks:
            flags += f" --host-blocks {choices.placement.host_blocks}"
        notes = {
            "the target is parked while the drafter scores": choices.parks,
            "the drafter is unloaded after each use": self.scored_tokens and not choices.drafter_stays,
            "drafter sessions wait on the host": self.scored_tokens and not choices.sessions_stay,
            f"room to score {self.scored_tokens:,} tokens": self.scored_tokens,
        }
        return "; ".join([flags if self.context else "no target", *(note for note, holds in notes.items() if holds)])

    def device_lines(self) -> list[str]:
        return [
            f"{name}: {device.peak // MIB:,} of {device.capacity // MIB:,} MiB ("
            + ", ".join(f"{part} {size // MIB:,}" for part, size in device.lines.items())
            + (f"; {device.shared // MIB:,} shared through parking)" if device.shared else ")")
            for name, device in self.devices.items()
        ]
