"""Sets up everything that the settings ask of a drafter."""

from dataclasses import dataclass

from pflash.assets.loading import load_assets
from pflash.config.settings import Settings
from pflash.models.devices import Device, open_device
from pflash.models.model_file import ModelFile
from pflash.prompt.renderer import Renderer
from pflash.scoring.scorer import Scorer
from pflash.tracing.selection_trace import SelectionTrace


@dataclass(frozen=True)
class Drafting:
    scorer: Scorer
    trace: SelectionTrace | None
    device: Device
    identity: tuple[str, ...]  # of the drafter and its assets

    @classmethod
    def open(cls, drafter: ModelFile, renderer: Renderer, device: Device, settings: Settings) -> "Drafting":
        """`renderer` and `device` are the target's."""
        assets = load_assets(drafter, settings)
        if settings.drafter_device and _card(settings.drafter_device) != _card(settings.device):
            device = open_device(settings.drafter_device, settings.threads)
        trace = None
        if settings.selection_trace:
            trace = SelectionTrace(settings.selection_trace, renderer, drafter.vocabulary)
        return cls(Scorer(drafter, device, assets, settings), trace, device, (drafter.file.identity, *assets.hashes))


def _card(name: str) -> int:
    return int(name.partition(":")[2] or 0)
