"""The drafter's most demanding work, for a back end that only counts its memory."""

from dataclasses import dataclass

import numpy as np

from pflash import _native
from pflash.compression.assets.loading import Assets
from pflash.compression.scoring.native_head import load_head, real_attention
from pflash.compression.scoring.whole_prompt import CARRIED_QUERIES
from pflash.compression.scoring.windows import window_size
from pflash.config.settings import Settings
from pflash.engine.limits import SHORT_TOKENS
from pflash.models.model_file import ModelFile

_PEAKS_AT_ONCE = 16  # more queries take turns


@dataclass(frozen=True)
class ScoringDryRun:
    drafter: ModelFile
    assets: Assets
    settings: Settings
    chunk: int  # of a prompt that is read whole

    def __call__(self, backend: _native.Backend, tokens: int, sessions: int) -> None:
        spec, scorer, context = self.assets.head, self.settings.scorer_in_use, self.drafter.shape.context
        if scorer != "legacy":
            _, head = load_head(self.drafter, spec, backend, self.assets.networks)
            keeps_features = self.assets.keeps_features(self.settings, spec.in_windows)
            held = [self._session(head, tokens, spec.in_windows, keeps_features) for _ in range(sessions)]
            reading, visible = held[0][0], np.ones(tokens, np.uint8)
            reading.mass(0, CARRIED_QUERIES, visible)
            if keeps_features:
                reading.mass_of_rows(np.arange(min(tokens, CARRIED_QUERIES)), visible, False)
        if scorer != "head":
            _, legacy = load_head(self.drafter, real_attention(self.drafter), backend, rotary=True)
            self._session(legacy, min(tokens, context), False, False)[0].peak_mass(0, _PEAKS_AT_ONCE, 0)

    def _session(
        self, head: _native.Head, tokens: int, in_windows: bool, keeps_features: bool
    ) -> tuple[_native.Reading, _native.Sequence | None]:
        """A prompt that is too long for the drafter is read in windows, whatever its head prefers."""
        context = self.drafter.shape.context
        reading, checkpoint = _native.Reading(head, tokens, CARRIED_QUERIES, keeps_features), None

        def read(sequence: _native.Sequence, rows: int) -> None:
            reading.read([_native.Feed(sequence, np.zeros(rows, np.int32))], np.full(rows, -1), np.full(rows, -1))

        read(head.drafter.new_sequence(), min(tokens, SHORT_TOKENS))
        if in_windows or tokens > context:
            read(head.drafter.new_sequence(), min(tokens, 2 * window_size(context) + 1))
        if not in_windows:
            checkpoint, length = head.drafter.new_sequence(), min(tokens, context)
            if length > self.chunk:
                checkpoint.start_restoring(length - self.chunk)
            _earlier = checkpoint.fork()
            read(checkpoint, min(length, self.chunk))
        return reading, checkpoint
