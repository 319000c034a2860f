"""Which encoder a launch gets."""

import logging

from pflash.compression.judging.classifier import bundled_classifier
from pflash.config.settings import Settings
from pflash.errors import ModelError
from pflash.models.encoder.file import EncoderFile
from pflash.models.hub import locate_model

log = logging.getLogger(__name__)

WITHOUT_ENCODER = (
    "no request can be told to be a lookup, so prose and code are served whole unless they do not fit the context, or "
    "a keep ratio is set"
)


def find_encoder(settings: Settings) -> EncoderFile | None:
    """One that the user names must open. Without the default one, compression is still safe, only less often used."""
    is_named = "encoder" in settings.user_set
    if not (settings.safeguards or is_named):
        return None
    if settings.encoder is None:
        if settings.safeguards:
            log.info("the encoder is off: %s", WITHOUT_ENCODER)
        return None
    try:
        encoder = EncoderFile(locate_model(settings.encoder, settings.cache_dir))
    except (ModelError, OSError) as error:
        if is_named:
            raise
        advice = "Launch once with a network, or name an encoder's GGUF with --prefill-encoder"
        log.warning("the default encoder is missing: %s. Without it, %s. %s", error, WITHOUT_ENCODER, advice)
        return None
    if (judge := bundled_classifier()).encoder == encoder.fingerprint:
        return encoder.with_adapter(judge.adapter)
    if settings.safeguards:
        log.warning("the judge was trained for another encoder, so %s", WITHOUT_ENCODER)
    return encoder
