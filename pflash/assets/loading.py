"""Opens the assets that the settings name, and checks them against each other."""

import math
from dataclasses import dataclass
from pathlib import Path

from pflash.assets.asset_file import ORIGINAL_BLOCK, AssetFile
from pflash.assets.combiner import HEADS, Combiner, read_combiner
from pflash.assets.hashes import file_sha256
from pflash.assets.head import HeadSpec, read_head
from pflash.assets.own_heads import own_head
from pflash.assets.probes import RequestProbe, SegmentProbe, read_request_probe, read_segment_probe
from pflash.config.settings import Settings
from pflash.models.model_file import ModelFile


@dataclass(frozen=True)
class Assets:
    head: HeadSpec
    segment_probe: SegmentProbe | None = None
    request_probe: RequestProbe | None = None
    combiner: Combiner | None = None
    hashes: tuple[str, ...] = ()  # of the files that were read


def load_assets(drafter: ModelFile, settings: Settings) -> Assets:
    hashes = []

    def open_asset(path: Path, architecture: str, prefix: str | None = None) -> AssetFile:
        asset = AssetFile(path, architecture, prefix or architecture, drafter, settings.cache_dir)
        hashes.append(file_sha256(path))
        return asset

    if settings.head_file:
        head = read_head(open_asset(settings.head_file, "pflash_scoring_head", "scoringhead"))
    else:
        head = own_head(drafter, settings)
    segment_probe = request_probe = combiner = None
    if settings.segment_probe_file:
        segment_probe = read_segment_probe(open_asset(settings.segment_probe_file, "segmentprobe"), max(head.taps))
    if settings.query_probe:
        request_probe = RequestProbe(None, math.inf)
        if settings.request_probe_file and not settings.probe_stub:
            request_probe = read_request_probe(open_asset(settings.request_probe_file, "requestprobe"), max(head.taps))
        request_probe = request_probe.overridden(settings)
    if settings.stage2_file and request_probe:
        asset = open_asset(settings.stage2_file, "requeststage2")
        combiner = read_combiner(asset, hashes[0], request_probe)
        if head.taps != {ORIGINAL_BLOCK: tuple(range(HEADS))}:
            raise asset.error("heads", f"needs a scoring head that uses all of block {ORIGINAL_BLOCK}, and no other")
    return Assets(head, segment_probe, request_probe, combiner, tuple(hashes))
