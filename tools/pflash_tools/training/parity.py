"""Loads an exported file as serving does, and compares the engine's results with PyTorch's."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from pflash import _native
from pflash.compression.assets.asset_file import HEAD, REQUEST_PROBE, SEGMENT_PROBE, AssetFile, AssetKind, Floats
from pflash.compression.assets.head import HeadSpec, read_head
from pflash.compression.assets.probes import Network, read_request_probe, read_segment_probe
from pflash.compression.scoring.native_head import load_head
from pflash.compression.scoring.windows import OVERLAP, window_size, with_lead_in
from pflash.prompt.prompt import Span
from pflash_tools.training.capture import Capture, Features
from pflash_tools.training.fitting import floats, tensor

_ROWS, _QUERY_ROWS = 256, 12


def largest_difference(first: ArrayLike, second: ArrayLike) -> float:
    return float(np.abs(np.subtract(first, second)).max(initial=0))


def probabilities(logits: Floats) -> Floats:
    return floats(tensor(logits).sigmoid())


class Parity:
    """Each check returns a difference in probability: for a probe the largest, and for a head the total."""

    def __init__(self, capture: Capture, text: bytes) -> None:
        self._capture, read = capture, capture.text(text)
        self._count = min(_ROWS, read.rows.size, window_size(capture.drafter.shape.context) // 2)
        self._tokens = with_lead_in(read.prompt, Span(read.rows.begin, read.rows.begin + self._count), OVERLAP)
        self._features: Features = read.features[: self._count]

    def of_head(self, path: Path, network: torch.nn.Module) -> float:
        """The text's last rows ask about the others."""
        keys = max(1, self._count - _QUERY_ROWS)
        reading = self._read(read_head(self._open(path, HEAD)), [])
        native = reading.mass_of_rows(np.arange(keys, self._count) + 1, np.arange(self._count + 1) <= keys, False)
        wanted = floats(network(self._features[:keys], [self._features[keys:]]))[0]
        return float(np.abs(native[1 : keys + 1] - wanted).sum())

    def of_segment_probe(self, path: Path, network: torch.nn.Module) -> float:
        probe = read_segment_probe(self._open(path, SEGMENT_PROBE), self._capture.block)
        native = probe.probabilities(self._probe_values(probe.network))
        return largest_difference(native, floats(network(tensor(self._features)[None])[0].sigmoid()))

    def of_request_probe(self, path: Path, network: torch.nn.Module) -> float:
        probe = read_request_probe(self._open(path, REQUEST_PROBE), self._capture.block)
        assert probe.network
        native = probabilities(self._probe_values(probe.network)[0])
        return largest_difference(native, floats(network(tensor(self._features)).sigmoid()))

    def _open(self, path: Path, kind: AssetKind) -> AssetFile:
        return AssetFile(path, kind, self._capture.drafter, None)

    def _probe_values(self, network: Network) -> Floats:
        reading = self._read(HeadSpec({self._capture.block: (0,)}, True), [network])
        return reading.probe_values(0).reshape(-1, self._count + 1)[:, 1:]

    def _read(self, spec: HeadSpec, probes: list[Network]) -> _native.Reading:
        """Slot 0 is the prompt's first token, and the text follows."""
        decoder, head = load_head(self._capture.drafter, spec, self._capture.device.backend, probes)
        reading = _native.Reading(head, self._count + 1, 1, True)
        slots = np.full(len(self._tokens), -1)
        slots[0], slots[-self._count :] = 0, np.arange(self._count) + 1
        reading.read([_native.Feed(decoder.new_sequence(), self._tokens)], slots, np.full(len(slots), -1))
        return reading
