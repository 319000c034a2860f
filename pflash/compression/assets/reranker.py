"""The reranker's file. It belongs to an encoder, and suits any drafter."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pflash.compression.assets.asset_file import RERANKER, AssetContents
from pflash.compression.assets.ranker import RERANKER_FEATURES, Ranker, read_ranker
from pflash.config.settings import Settings
from pflash.errors import SettingsError
from pflash.models.encoder.file import EncoderFile

log = logging.getLogger(__name__)

BUNDLED = Path(__file__).parent / "trained" / "granite-107m" / RERANKER.file_name


@dataclass(frozen=True)
class Reranker:
    networks: Ranker
    # Encoders differ in their scale. These are the median cosines of a question to its nearest sentence.
    chance_cosine: float  # in a text that does not answer it
    answer_cosine: float

    def nearness(self, cosine: float) -> float:
        """0 is as near as by chance, and 1 as near as the usual answer."""
        return (cosine - self.chance_cosine) / (self.answer_cosine - self.chance_cosine)


def reranker_path(encoder: EncoderFile | None, settings: Settings) -> Path | None:
    """The user's, or else the bundled one where it applies."""
    if settings.reranker_file:
        if not encoder:
            raise SettingsError("PFLASH_RERANKER_GGUF needs an encoder; name one with --prefill-encoder")
        return settings.reranker_file
    if not encoder or not settings.safeguards or settings.scorer_in_use == "legacy":
        return None
    if AssetContents(BUNDLED, RERANKER).get("encoder", str) == encoder.fingerprint:
        return BUNDLED
    log.warning("the bundled reranker is for another encoder, so scores ignore meaning; see `pflash train reranker`")
    return None


def read_reranker(path: Path, encoder: EncoderFile) -> Reranker:
    asset = AssetContents(path, RERANKER)
    asset.one_of("schema", RERANKER.schema)
    asset.get("encoder", str, f"the encoder's fingerprint, {encoder.fingerprint!r}", encoder.fingerprint.__eq__)
    chance = asset.get("chance_cosine", float, "from -1 to 1", lambda value: -1 <= value <= 1)
    answer = asset.get("answer_cosine", float, "above chance_cosine and at most 2", lambda value: chance < value <= 2)
    return Reranker(read_ranker(asset, RERANKER_FEATURES), chance, answer)
