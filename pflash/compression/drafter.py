"""The drafter is the small model that scores prompts. This sets up all that the settings ask of it."""

from dataclasses import dataclass

from pflash.compression.assets.loading import Assets, load_assets
from pflash.compression.scoring.scorer import Scorer
from pflash.compression.tracing.selection_trace import SelectionTrace
from pflash.config.settings import Settings
from pflash.models.model_file import ModelFile
from pflash.prompt.renderer import Renderer
from pflash.runtime.devices import Device


@dataclass(frozen=True)
class Drafter:
    scorer: Scorer
    trace: SelectionTrace | None
    identity: tuple[str, ...]  # of the drafter and its assets

    @classmethod
    def open(
        cls, model: ModelFile, renderer: Renderer, device: Device, settings: Settings, assets: Assets | None = None
    ) -> "Drafter":
        """`renderer` is the target's."""
        assets = assets or load_assets(model, settings)
        trace = None
        if settings.selection_trace:
            trace = SelectionTrace(settings.selection_trace, renderer, model.vocabulary)
        return cls(Scorer(model, device, assets, settings), trace, (model.file.identity, *assets.hashes))
