"""Binary records of what the probes saw, for training them. Integers are i32 and values f32, little-endian."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.inquiry import Inquiry, Rows
from pflash.runtime.output_files import append_or_log

_ROLE_NUMBERS = {"system": 0, "developer": 0, "user": 1, "assistant": 2, "tool": 3}


def write_request_features(path: Path, inquiry: Inquiry) -> None:
    session, length = inquiry.session, len(inquiry.logits)
    resume = 0 if session.windows else session.reused_tokens  # reused windows need not be a prefix
    features, count = session.reading.features(resume, length), length - resume
    header = _integers([resume, count, len(features) // max(1, count)])
    append_or_log(path, b"RPF2" + header + _values(features) + _values(inquiry.logits[resume:]))


def write_stage2_features(
    path: Path,
    inquiry: Inquiry,
    verdicts: tuple[float, float],
    core: Rows,
    rows: Rows,
    attention: Floats,
    features: Floats,
    logits: Floats,
) -> None:
    messages = [(_ROLE_NUMBERS[role], *span) for _, role, span in sorted(inquiry.system_messages + inquiry.messages)]
    header = _integers([len(inquiry.logits), len(rows), features.shape[1], len(core), len(messages)]) + _values(
        verdicts
    )
    body = (
        _integers(messages) + _integers(core) + _integers(rows) + b"".join(map(_values, (attention, features, logits)))
    )
    append_or_log(path, b"S2F2" + header + body)


def _integers(values: ArrayLike) -> bytes:
    return np.asarray(values, "<i4").tobytes()


def _values(values: ArrayLike) -> bytes:
    return np.asarray(values, "<f4").tobytes()
