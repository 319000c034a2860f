"""Where in the cache folder a launch keeps its views. To change what goes into this name is to lose those saved."""

import json
from dataclasses import replace

from pflash.compression.assets.bundled import bundled_settings
from pflash.compression.assets.hashes import file_sha256
from pflash.config.settings import Settings, view_fingerprint
from pflash.models.model_file import ModelFile
from pflash.prompt.template import ChatTemplate
from pflash.runtime.disk import Disk, Shelf


def view_shelf(disk: Disk, target: str, drafter: ModelFile, template: ChatTemplate, settings: Settings) -> Shelf:
    """`target` is the identity of the model whose tokens are counted."""
    models = [target, drafter.file.identity, *_asset_hashes(drafter, settings)]
    identity = json.dumps([*models, template.source, view_fingerprint(settings)])
    # Only the drafter's weights choose what a view keeps.
    return Shelf(disk, "view", identity, drafter.file.content_hash(settings.cache_dir))


def _asset_hashes(drafter: ModelFile, settings: Settings) -> list[str]:
    """As in 0.1.0, the bundled files count exactly if no drafter was named."""
    if "drafter" not in settings.user_set:
        settings = replace(settings, **bundled_settings(drafter, replace(settings, profile="release")))
    request_probe = settings.request_probe_file if settings.query_probe and not settings.probe_stub else None
    files = (settings.head_file, settings.segment_probe_file, request_probe, settings.stage2_file)
    return [file_sha256(file) for file in files if file]
