"""What a launch takes at most. The native code says so itself: it does the engine's most demanding work on a back end
that only counts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from pflash import _native
from pflash.config.settings import Settings
from pflash.engine.limits import SHORT_TOKENS, SPARE_PAGES, Stepping, pages_for
from pflash.models.block_draft import BlockDraftFile
from pflash.models.encoder.encoder import after_largest_pass
from pflash.models.encoder.file import EncoderFile
from pflash.models.fp8 import PRECISE, Fp8
from pflash.models.loading import HALVES, Loader, decoder_loader
from pflash.models.model_file import ModelFile
from pflash.models.placement import HOST
from pflash.models.vision.projector import Projector
from pflash.planning.plan import Choices
from pflash.runtime.memory import peaks_by_use

# Loads a drafter on the back end, and scores a prompt of so many tokens beside so many sessions in all.
ScoringRun = Callable[[_native.Backend, int, int], None]


@dataclass(frozen=True)
class Placed:
    """Each model, and the name of its device."""

    target: ModelFile | None
    drafter: ScoringRun | None
    draft_model: ModelFile | None
    devices: Mapping[str, str]  # by role: the target's stages, drafter, draft, and the host if weights may stay there
    capacities: Mapping[str, int]  # by device
    encoder: EncoderFile | None = None  # on the drafter's back end
    projector: Projector | None = None  # on the target's first
    block_draft: BlockDraftFile | None = None  # on the target's last


@dataclass(frozen=True)
class Footprint:
    """Of one back end."""

    lines: dict[str, int]  # of the plan
    peaks: dict[str, int]  # of what it allocates, by use

    @property
    def total(self) -> int:
        return sum(self.lines.values())


def running_pages(choices: Choices, context: int) -> int:
    return pages_for(context) + SPARE_PAGES * choices.parallel


class DryRuns:
    """Each result is kept, for a plan is found by trying many choices."""

    def __init__(self, placed: Placed, settings: Settings) -> None:
        self._placed, self._settings = placed, settings
        self._loader, self._largest_image = cache(self._new_loader), cache(self._encode_largest_image)
        self.generating, self.scoring = cache(self._generating), cache(self._scoring)

    def block_bytes(self, choices: Choices) -> tuple[int, int]:
        """Of one KV page of the target, and of one recurrent state."""
        decoder = self._load_target(self._target_backends(choices), choices)
        return decoder.kv_bytes_per_token * _native.PAGE_TOKENS, decoder.recurrent_bytes

    def _generating(self, choices: Choices, context: int, snapshot_pages: int) -> dict[str, Footprint]:
        """By role. A draft model beside the target shares its back end."""
        backends, pages = self._target_backends(choices), running_pages(choices, context)
        decoder = self._load_target(backends, choices)

        def peaks_now() -> dict[str, dict[str, int]]:
            return {role: peaks_by_use(backend) for role, backend in backends.items()}

        _holding(decoder, pages * _native.PAGE_TOKENS)
        reserved = peaks_now()
        _holding(decoder, (pages + snapshot_pages) * _native.PAGE_TOKENS)
        held = self._serve(decoder, choices, context)
        _step(decoder, held, choices.stepping)
        running = peaks_now()
        held += [_holding(decoder, 1) for _ in range(choices.cached_states)]
        footprints = {role: _footprint(reserved[role], running[role], peaks) for role, peaks in peaks_now().items()}
        if self._placed.projector:
            footprints["target"] = self._with_tower(footprints["target"], choices.chunk)
        if on_host := footprints.get(HOST):
            footprints[HOST] = Footprint({use: on_host.lines[use] for use in ("weights", "workspace")}, on_host.peaks)
        if not (choices.speculator == "draft" and self._placed.draft_model):
            return footprints
        if self._placed.devices["draft"] != self._placed.devices["target"]:
            apart = self._draft_footprint(self._backend("draft"), choices, context, snapshot_pages)
            return footprints | {"draft": apart}
        target = footprints["target"]
        draft = self._draft_footprint(backends["target"], choices, context, snapshot_pages)
        both = {use: size + draft.peaks[use] for use, size in target.peaks.items()}
        return footprints | {"target": Footprint(target.lines | draft.lines, both)}

    def _with_tower(self, target: Footprint, chunk: int) -> Footprint:
        """It encodes one image beside the embeddings of the others in the same chunk. It is never parked."""
        assert self._placed.target
        peaks = dict(self._largest_image())
        peaks["workspace"] += chunk * self._placed.target.shape.width * np.float32().itemsize
        both = {use: size + peaks[use] for use, size in target.peaks.items()}
        return Footprint(target.lines | {"images": sum(peaks.values())}, both)

    def _encode_largest_image(self) -> dict[str, int]:
        assert self._placed.projector
        self._placed.projector.after_largest_image(backend := self._backend("target"))
        return peaks_by_use(backend)

    def _draft_footprint(
        self, backend: _native.Backend, choices: Choices, context: int, snapshot_pages: int
    ) -> Footprint:
        """What the draft model adds to a back end. It reads whatever the running requests do."""
        assert self._placed.draft_model
        backend.reset_peak()
        before = peaks_by_use(backend)
        decoder = self._loader(self._placed.draft_model, False, PRECISE, None)(backend, HALVES)
        _holding(decoder, (running_pages(choices, context) + snapshot_pages) * _native.PAGE_TOKENS)
        held = self._serve(decoder, choices, context)
        guessers = held[: (rows := choices.stepping.guessing_rows)]
        _run(decoder, guessers[:1], rows, _native.Phase.DECODE)
        _run(decoder, [sequence.fork() for sequence in guessers], 1, _native.Phase.DECODE)
        peaks = {use: size - before[use] for use, size in peaks_by_use(backend).items()}
        return Footprint({"draft model": sum(peaks.values())}, peaks)

    def _scoring(self, tokens: int, sessions: int) -> Footprint:
        assert self._placed.drafter
        backend, encoder = self._backend("drafter"), self._placed.encoder
        _held = encoder and after_largest_pass(encoder, backend, self._placed.devices["drafter"] != "cpu")
        resident = sum(peaks_by_use(backend).values())
        self._placed.drafter(backend, tokens, sessions)
        peaks = peaks_by_use(backend)
        kept = peaks["kv"] + peaks["readings"]
        lines = {"drafter": sum(peaks.values()) - kept - resident, "sessions": kept}
        return Footprint(lines | ({"encoder": resident} if encoder else {}), peaks)

    def _serve(self, decoder: _native.Decoder, choices: Choices, context: int) -> list[_native.Sequence]:
        """The largest prefill of each kind. Returns the sequences of as many requests as can run."""
        projector = self._placed.projector
        at_once = projector.most_tokens if projector and projector.is_two_way else 0
        chunk = max(1, min(max(choices.chunk, at_once), context))
        _run(decoder, [_holding(decoder, context - chunk)], chunk, _native.Phase.PREFILL)
        requests = [_holding(decoder, 1) for _ in range(choices.parallel + 1)]
        # A GPU runs a short pass without a stop. On the CPU, each request may be in the middle of one.
        readers = requests if self._placed.devices["target"] == "cpu" else requests[:1]
        tokens = np.zeros(min(chunk, SHORT_TOKENS), np.int32)
        for unfinished in [_native.Pass(decoder, [_native.Feed(s, tokens, 1)], _native.Phase.PREFILL) for s in readers]:
            unfinished.finish()
        return requests

    def _backend(self, role: str) -> _native.Backend:
        kind = self._placed.devices[role].partition(":")[0]
        return _native.open_counting(kind, self._settings.gpu_kernels == "portable")

    def _target_backends(self, choices: Choices) -> dict[str, _native.Backend]:
        return {role: self._backend(role) for role in choices.placement.roles}

    def _load_target(self, backends: Mapping[str, _native.Backend], choices: Choices) -> _native.Decoder:
        assert self._placed.target
        draft = self._placed.block_draft if choices.speculator == "draft" else None
        load = self._loader(self._placed.target, choices.speculator == "mtp", Fp8.of(self._settings), draft)
        return load(choices.placement.on(backends), choices.kv)

    @staticmethod
    def _new_loader(model: ModelFile, predicts: bool, fp8: Fp8, draft: BlockDraftFile | None) -> Loader:
        return decoder_loader(model, None, predicts, fp8, draft)


def _footprint(reserved: dict[str, int], running: dict[str, int], in_the_end: dict[str, int]) -> Footprint:
    """From the peaks with the running requests' pages, with all their work, and with the cached states too."""
    peaks = in_the_end | {"kv": running["kv"]}  # those snapshots' pages are counted already
    lines = {
        "weights": peaks["weights"],
        "KV": reserved["kv"],
        "recurrent state": running["state"],
        "snapshots": peaks["kv"] - reserved["kv"] + peaks["state"] - running["state"],
        "workspace": peaks["workspace"],
    }
    return Footprint(lines, peaks)


def _holding(decoder: _native.Decoder, tokens: int) -> _native.Sequence:
    sequence = decoder.new_sequence()
    if tokens > 0:
        sequence.start_restoring(tokens)
    return sequence


def _run(decoder: _native.Decoder, sequences: list[_native.Sequence], tokens: int, phase: _native.Phase) -> None:
    _native.Pass(decoder, [_native.Feed(s, np.zeros(tokens, np.int32), 1) for s in sequences], phase).finish()


def _step(decoder: _native.Decoder, requests: list[_native.Sequence], stepping: Stepping) -> None:
    """The largest decode step. All its extra rows but one are the first request's."""
    if decoder.predicts:
        decoder.predict([(sequence, 0) for sequence in requests[: stepping.guessing_rows]], 1)
    tentative = bool(stepping.guessing_rows or stepping.prompt_tokens)
    rows = [(stepping.extra_rows, max(1, stepping.guessing_rows)), (2, 1 + bool(stepping.guessing_rows))]
    rows += [(1, 1)] * (len(requests) - 2)
    feeds = [
        _native.Feed(s, np.zeros(n, np.int32), read, tentative) for s, (n, read) in zip(requests, rows, strict=True)
    ]
    running = _native.Pass(decoder, feeds, _native.Phase.DECODE)
    running.finish()
    running.keep({index: count for index, (count, _) in enumerate(rows) if tentative})
