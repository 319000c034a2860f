"""Where a model's blocks lie. A stage is a run of blocks on one back end, and each back end has a role's name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pflash import _native
from pflash.errors import SettingsError

HOST = "host"


def stage_roles(count: int) -> list[str]:
    return ["target", *(f"target {number}" for number in range(2, count + 1))]


@dataclass(frozen=True)
class Placement:
    stage_blocks: tuple[int, ...] = ()  # how many each stage has; nothing if there is one
    host_blocks: int = 0  # the first ones, whose experts, or else all of whose matrices, stay in host memory

    @property
    def stages(self) -> list[str]:
        return stage_roles(len(self.stage_blocks))

    @property
    def roles(self) -> list[str]:
        return self.stages + [HOST] * bool(self.host_blocks)

    def on(self, backends: Mapping[str, _native.Backend]) -> _native.Placement:
        starts = list(accumulate(self.stage_blocks))[:-1]
        return _native.Placement([backends[role] for role in self.stages], starts, backends.get(HOST), self.host_blocks)


def shared_out(blocks: int, shares: Sequence[float]) -> tuple[int, ...]:
    """In proportion, but at least one for each stage."""
    if len(shares) > blocks:
        raise SettingsError(f"a model of {blocks} blocks cannot be split over {len(shares)} devices")
    ends = [0]
    for index, reached in enumerate(accumulate(shares), 1):
        ends.append(min(max(round(blocks * reached / sum(shares)), ends[-1] + 1), blocks - len(shares) + index))
    return tuple(end - start for start, end in pairwise(ends)) if len(shares) > 1 else ()
