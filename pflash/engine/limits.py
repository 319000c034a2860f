"""What the engine may hold. The memory plan works it out, and relies on the constants here."""

from dataclasses import dataclass

from pflash import _native
from pflash.models.loading import KvTypes
from pflash.models.placement import Placement

SHORT_TOKENS = 512  # up to here a prefill is short. One longer pass is open at a time, for it holds a large residual
FEW_TOKENS = 16  # up to here the decode kernels beat expanding the weights for prefill
MOST_GUESSES = 31  # of one reply in one step
REPLY_STRIDE = _native.PAGE_TOKENS  # a reply takes its pages for so many tokens at a time
SLICE_BYTES = 16 << 20  # of a copy to or from the host, between two pauses
SPARE_PAGES = 6  # per request: each snapshot that it takes keeps a partly filled page


def pages_for(tokens: int) -> int:
    return -(-tokens // _native.PAGE_TOKENS)


def most_snapshots(slots: int) -> int:
    """What is read ahead has slots of its own, as many again."""
    return 2 * slots


@dataclass(frozen=True)
class Stepping:
    """What a decode step may take on besides a row for each request."""

    extra_rows: int
    guessing_rows: int  # of those
    prompt_tokens: int  # with no more than these left, a prompt is read by a step alone
    runs_ahead: bool  # the device works by itself, so it is given work before that is known to be needed


@dataclass(frozen=True)
class Limits:
    context: int
    pages: int  # of KV, for requests and snapshots together
    cache_bytes: int  # the default size of the prefix cache
    kv: KvTypes
    chunk: int
    parallel: int  # one more request runs if short and long ones meet
    speculator: str
    cached_states: int  # of snapshots; the others' recurrent states lie on the host
    placement: Placement
    stepping: Stepping
    spilled_pages: int  # that running requests may have beyond `pages`, since some can wait on the host
