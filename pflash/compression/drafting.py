"""Sets up everything that the settings ask of a drafter."""

from dataclasses import dataclass

from pflash.compression.assets.loading import Assets, load_assets
from pflash.compression.scoring.scorer import Scorer
from pflash.compression.tracing.selection_trace import SelectionTrace
from pflash.config.settings import Settings
from pflash.models.model_file import ModelFile
from pflash.prompt.renderer import Renderer
from pflash.runtime.devices import Device


@dataclass(frozen=True)
class Drafting:
    scorer: Scorer
    trace: SelectionTrace | None
    identity: tuple[str, ...]  # of the drafter and its assets

    @classmethod
    def open(
        cls, drafter: ModelFile, renderer: Renderer, device: Device, settings: Settings, assets: Assets | None = None
    ) -> "Drafting":
        """`renderer` is the target's."""
        assets = assets or load_assets(drafter, settings)
        trace = None
        if settings.selection_trace:
            trace = SelectionTrace(settings.selection_trace, renderer, drafter.vocabulary)
        return cls(Scorer(drafter, device, assets, settings), trace, (drafter.file.identity, *assets.hashes))
