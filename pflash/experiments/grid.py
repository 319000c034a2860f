"""Grid replay: tries several ways of finding the question on one drafter pass, and leaves the served result alone."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import Field

from pflash.compression.assets.probes import RequestProbe
from pflash.compression.scoring.inquiry import Asked, Inquiry, rows_of
from pflash.compression.scoring.request_runs import ask_by_runs
from pflash.compression.scoring.request_units import RankedUnits
from pflash.compression.selection.scores import Scores
from pflash.compression.selection.strict import Selector
from pflash.config.json_files import read_json_file
from pflash.config.settings import Settings
from pflash.errors import CompressionError
from pflash.experiments.oracle import Oracle, read_oracle
from pflash.models.tokenizer import Tokens
from pflash.prompt.pins import spans_of
from pflash.runtime.output_files import append, json_line

_STRICT = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
_Number = Annotated[float, Field(ge=0)]
_Weight = Annotated[float, Field(ge=0, lt=1)]
_QUERY_TILE = 64


class Config(pydantic.BaseModel):
    model_config = _STRICT

    name: str = Field(min_length=1)
    mode: Literal["s1", "p1", "cand", "oracle"] = "cand"
    k: int | None = Field(None, ge=1, le=8)
    unit_score: Literal["max", "mean"] = "max"
    agg: Literal["softmax", "wmax"] = "softmax"
    temp: float = Field(1, gt=0)
    null_margin: _Number = 0
    extent: _Number | Literal["gap"] = 0
    pin: int = Field(0, ge=0, le=4096)
    pin_margin: _Number | Literal["gap", "inf"] = "inf"
    tw: _Weight | Literal["score"] = 0
    end: _Weight = 0
    oracle_pin: bool = True

    @pydantic.model_validator(mode="after")
    def _fits_its_mode(self) -> "Config":
        if (self.k is None) == (self.mode == "cand"):
            raise ValueError("k is required for mode cand, and allowed for no other")
        if self.mode != "cand" and self.model_fields_set & {"tw", "end"}:
            raise ValueError("tw and end are allowed only for mode cand")
        if self.tw != "score" and self.tw + self.end >= 1:
            raise ValueError("tw and end must be below 1 together")
        return self

    def applied_to(self, settings: Settings) -> Settings:
        return replace(
            settings,
            query_candidates=self.k or 0,
            query_pin=self.pin,
            unit_score=self.unit_score,
            aggregation=self.agg,
            temperature=self.temp,
            null_margin=self.null_margin,
            extent=None if self.extent == "gap" else self.extent,
            pin_margin=None if self.pin_margin == "gap" else float(self.pin_margin),
            window_weight=None if self.tw == "score" else self.tw,
            end_weight=self.end,
        )


class _GridFile(pydantic.BaseModel):
    model_config = _STRICT

    configs: list[Config] = Field(min_length=1)

    @pydantic.field_validator("configs")
    @classmethod
    def _names_differ(cls, configs: list[Config]) -> list[Config]:
        if len({config.name for config in configs}) < len(configs):
            raise ValueError("each name may be used once")
        return configs


def fingerprint(tokens: Tokens) -> str:
    """FNV-1a, 64 bits, of the ids as little-endian u32."""
    value = 0xCBF29CE484222325
    for byte in tokens.astype("<u4").tobytes():
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return f"{value:016x}"


class Grid:
    def __init__(self, settings: Settings) -> None:
        assert settings.grid_file and settings.grid_output
        self._configs = read_json_file(settings.grid_file, _GridFile).configs
        self._output, self._oracle_folder = settings.grid_output, settings.oracle_folder

    def __call__(
        self, inquiry: Inquiry, probe: RequestProbe, scores_of: Callable[[Asked], Scores], forward_ms: float
    ) -> None:
        started, task = time.perf_counter(), inquiry.task
        units, by_runs = RankedUnits(inquiry, task.settings), ask_by_runs(inquiry, probe)
        rank_ms = _ms_since(started)
        name = fingerprint(task.prompt.tokens)
        oracle, oracle_problem = read_oracle(self._oracle_folder, name, len(task.prompt))
        results = {}
        for config in self._configs:
            config_started = time.perf_counter()
            result: dict[str, Any] = {"mode": config.mode, "error": oracle_problem}
            if config.mode != "oracle" or oracle:
                result = _try(config, inquiry, _starting_point(config, inquiry, by_runs, oracle), scores_of)
            results[config.name] = result | {"ms": _ms_since(config_started)}

        line = json_line(
            {
                "fp": name,
                "n_tokens": len(task.prompt),
                "budget": task.budget,
                "keep_ratio": task.keep_ratio,
                "query_window": inquiry.segmenter.main,
                "units": units.count,
                "latest": inquiry.latest.number if inquiry.latest else None,
                "system_used": units.system_used,
                "p1_fallback": by_runs.details["fallback"],
                "oracle": oracle_problem,
                "configs": results,
                "timing_ms": {"grid": _ms_since(started), "rank": rank_ms, "forward": forward_ms},
                "query_tiles": sum(
                    math.ceil(result.get("query_tokens", 0) / _QUERY_TILE) for result in results.values()
                ),
                "p1_tiles": math.ceil(len(by_runs.rows) / _QUERY_TILE),
                "rows_new": len(task.prompt) - inquiry.session.reused_tokens,
            }
        )
        try:
            append(self._output, line)
            if self._oracle_folder:
                (self._oracle_folder / f"{name}.result.json").write_bytes(line)
        except OSError as error:
            raise CompressionError("compress_failed", f"could not write {error.filename}: {error.strerror}") from None


def _starting_point(config: Config, inquiry: Inquiry, by_runs: Asked, oracle: Oracle | None) -> Asked:
    if config.mode == "oracle" and oracle:
        return oracle.ask(inquiry, config.oracle_pin)
    return by_runs if config.mode == "p1" else Asked()


def _try(config: Config, inquiry: Inquiry, start: Asked, scores_of: Callable[[Asked], Scores]) -> dict[str, Any]:
    asked = RankedUnits(inquiry, config.applied_to(inquiry.task.settings)).ask(start)
    kept = Selector(inquiry.segmenter, scores_of(asked), inquiry.task.pinned).choose(inquiry.task.budget).kept
    report, pinned = asked.details["query"], rows_of(asked.pins)
    return {
        "mode": config.mode,
        "kept": spans_of(kept),
        "kept_tokens": int(np.count_nonzero(kept)),
        "pins": inquiry.spans(pinned),
        "pin_tokens": len(pinned),
        "verbatim_pin": report["pin"],
        "verbatim_pin_tokens": report["pin_tokens"],
        "pin_cap_used": report["pin_cap_used"],
        "query_tokens": len(asked.rows),
        "fallback": start.details.get("fallback", ""),
        "candidates": report.get("candidates", []),
    } | {key: report[key] for key in ("latest_z", "latest_null", "blend") if key in report}


def _ms_since(started: float) -> float:
    return 1000 * (time.perf_counter() - started)
