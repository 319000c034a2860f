"""The FP8 switches of a target. What each does to a matrix is decided in csrc/core/fp8.h."""

from dataclasses import dataclass

from pflash import _native
from pflash.config.settings import Settings


@dataclass(frozen=True)
class Fp8:
    prefill: bool = False
    weights: bool = False
    head: bool = True
    linear_attention: bool = True
    scales: str = "amax"

    @classmethod
    def of(cls, s: Settings) -> "Fp8":
        return cls(s.fp8_prefill, s.fp8_weights, s.fp8_head, s.fp8_linear_attention, s.fp8_scales)

    @property
    def is_used(self) -> bool:
        return self.prefill or self.weights

    def native(self) -> _native.Fp8Switches:
        rule = getattr(_native.ScaleRule, self.scales.upper())
        return _native.Fp8Switches(self.prefill, self.weights, self.head, self.linear_attention, rule)

    @property
    def mark(self) -> str:
        """Part of the name of saved snapshots, so that keys and values made one way never serve another."""
        if not self.is_used:
            return ""
        return f"+fp8:{self.prefill:d}{self.weights:d}{self.head:d}{self.linear_attention:d}:{self.scales}"


PRECISE = Fp8()
