from types import SimpleNamespace

import numpy as np

from luce_server.assembly import open_engine
from luce_server.launch import Launch
from pflash import _native
from pflash.config.resolve import resolve_settings
from pflash.engine.scheduler import Scheduler
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.runtime.cancellation import Cancellation

PREFILL, DECODE = _native.Phase.PREFILL, _native.Phase.DECODE


class CancelledAfter(Cancellation):
    def __init__(self, checks):
        super().__init__()
        self._checks_left = checks

    def is_set(self):
        self._checks_left -= 1
        return self._checks_left < 0


def engine_of(path, device, disk=None, **flags):
    """Without speculation, unless the flags ask for it."""
    given = {"max_context": 8192, "speculator": "off", "device": "cuda" if device.is_gpu else "cpu"} | flags
    launch = Launch.of(
        str(path), resolve_settings({name: str(value) for name, value in given.items() if value is not None})
    )
    devices, schedulers = (dict.fromkeys(launch.device_names, one) for one in (device, Scheduler()))
    return open_engine(launch, launch.plan({"target": device}), devices, schedulers, disk)


def guide(allowed=lambda size: None, accept=lambda token: True):
    return SimpleNamespace(allowed=allowed, accept=accept)


def load(path, device):
    return load_decoder(ModelFile(path), device.backend)


def feed(decoder, sequence, tokens, phase=PREFILL):
    """The logits of every token."""
    return _native.Pass(decoder, [_native.Feed(sequence, tokens, len(tokens))], phase).finish()


def all_logits(decoder, tokens, cuts=(), decoded=0):
    """Prefills in the chunks that `cuts` make, then decodes the last `decoded` tokens one by one."""
    sequence, prefilled = decoder.new_sequence(), len(tokens) - decoded
    logits = [feed(decoder, sequence, chunk) for chunk in np.split(np.array(tokens[:prefilled]), list(cuts))]
    return np.concatenate(logits + [feed(decoder, sequence, [token], DECODE) for token in tokens[prefilled:]])


def state_of(sequence):
    state = np.empty(sequence.block_bytes(sequence.block_count - 1), np.uint8)
    sequence.read_block(sequence.block_count - 1, 0, state)
    return state


def random_tokens(count, vocabulary=512, seed=0):
    return np.random.default_rng(seed).integers(0, vocabulary, count)


def worst_row_error(got, wanted):
    return float(np.max(np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)))
