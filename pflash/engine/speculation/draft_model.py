"""Guesses what a small model with the same vocabulary would write."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np

from pflash import _native
from pflash.engine.limits import MOST_GUESSES, SHORT_TOKENS, Limits
from pflash.engine.prefilling import Prefiller
from pflash.engine.scheduler import Priority, Scheduler
from pflash.engine.speculation.speculator import NEUTRAL_EVIDENCE
from pflash.models.loading import load_decoder
from pflash.models.model_file import ModelFile
from pflash.models.tokenizer import Tokens
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.devices import Device


def check_vocabulary(draft: ModelFile, target: ModelFile) -> None:
    ours, theirs = draft.vocabulary.tokens, target.vocabulary.tokens
    if ours[: len(theirs)] != theirs[: len(ours)]:
        raise draft.file.error(f"cannot guess for {target.file.path.name}, because their vocabularies differ")


class DraftModel:
    def __init__(
        self, model: ModelFile, device: Device, scheduler: Scheduler, target: ModelFile, limits: Limits
    ) -> None:
        self.decoder, self.scheduler = load_decoder(model, device.backend), scheduler
        self.vocabulary = min(model.shape.vocabulary, target.shape.vocabulary)  # they may be padded differently
        self.prefiller, self.rows = Prefiller(self.decoder, device, limits.chunk), limits.stepping.guessing_rows

    def best_after(self, feeds: Mapping[_native.Sequence, list[int]]) -> dict[_native.Sequence, int]:
        running = _native.Pass(self.decoder, [_native.Feed(*feed, 1) for feed in feeds.items()], _native.Phase.DECODE)
        best = [min(token, self.vocabulary - 1) for token in running.finish_on_device().best()]
        return dict(zip(feeds, best, strict=True))


class DraftModelSpeculator:
    most = MOST_GUESSES

    def __init__(self, model: DraftModel, prompt: Tokens, beside_target: bool, cancellation: Cancellation) -> None:
        self._model, self._sequence, self._beside_target = model, model.decoder.new_sequence(), beside_target
        self._unread: list[int] = []
        known = np.minimum(prompt[prompt >= 0], model.vocabulary - 1)  # it sees no images
        # A reply is waiting, so this goes before any long prompt.
        with model.scheduler.job(Priority.of(len(known)), min(len(known), SHORT_TOKENS), cancellation) as job:
            model.prefiller.read(job, self._sequence, known)
        cancellation.check()

    def add(self, token: int) -> int:
        self._unread.append(min(token, self._model.vocabulary - 1))
        return NEUTRAL_EVIDENCE

    def guess_all(self, counts: Mapping["DraftModelSpeculator", int]) -> list[list[int]]:
        """The guesses go to forks, so each sequence holds only what the target has confirmed."""
        model, first = self._model, dict[_native.Sequence, int]()
        with nullcontext() if self._beside_target else model.scheduler.job(Priority.DECODE):
            model.decoder.unpark()
            while behind := [it for it in counts if it._unread]:
                first |= model.best_after({it._sequence: it._take_unread(model.rows // len(behind)) for it in behind})
            guesses = {it._sequence.fork(): [first[it._sequence]] for it in counts}
            wanted = dict(zip(guesses, counts.values(), strict=True))
            while short := {fork: tokens[-1:] for fork, tokens in guesses.items() if len(tokens) < wanted[fork]}:
                for fork, token in model.best_after(short).items():
                    guesses[fork].append(token)
            return list(guesses.values())

    def _take_unread(self, most: int) -> list[int]:
        taken, self._unread = self._unread[:most], self._unread[most:]
        return taken
