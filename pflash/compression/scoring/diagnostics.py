"""Binary records of what the request probe saw, for training it. Integers are i32 and values f32, little-endian."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pflash.compression.scoring.inquiry import Inquiry
from pflash.runtime.output_files import append_or_log


def write_request_features(path: Path, inquiry: Inquiry) -> None:
    session, length = inquiry.session, len(inquiry.logits)
    resume = 0 if session.windows else session.reused_tokens  # reused windows need not be a prefix
    features, count = session.reading.features(resume, length), length - resume
    header = integers([resume, count, len(features) // max(1, count)])
    append_or_log(path, b"RPF2" + header + floats(features) + floats(inquiry.logits[resume:]))


def integers(values: ArrayLike) -> bytes:
    return np.asarray(values, "<i4").tobytes()


def floats(values: ArrayLike) -> bytes:
    return np.asarray(values, "<f4").tobytes()
