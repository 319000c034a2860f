"""Has the encoder read a prompt's pieces beside the drafter's job, so that the device works while the host ranks."""

from collections.abc import Callable, Sequence

import numpy as np

from pflash.compression.assets.asset_file import Floats
from pflash.compression.scoring.embedder import Embedder
from pflash.compression.scoring.inquiry import Task
from pflash.compression.scoring.pieces import CutBack, Pieces, Spans, as_read, pieces_of
from pflash.engine.scheduler import Job
from pflash.engine.side_job import SideJob
from pflash.prompt.pins import Mask, spans_of
from pflash.prompt.prompt import Span


class PieceReader:
    """For one task. Without an embedder it reads nothing. Closing it stops it."""

    def __init__(self, task: Task, job: Job, embedder: Embedder | None) -> None:
        self._task, self._text, self._job, self._embedder = task, task.prompt.rendering.text, job, embedder
        self._reading = SideJob(job, self._read)
        self._spans: Spans | None = None

    def start(self) -> None:
        if self._embedder:
            self._reading.start()

    def within(self, material: Mask, questions: Sequence[str]) -> Callable[[], tuple[Pieces, Floats]]:
        """Reads the questions at once. The result waits for the pieces, and gives them with the questions' vectors."""
        assert self._embedder
        with self._job.aside():
            cut = CutBack(self._text, self._pieces(), self._byte_runs(material))
            order = self._embedder.order([*questions, *cut.new_texts])
        asked, new = np.split(self._embedder.fill(order, self._job), [len(questions)])
        return lambda: (cut.pieces(self._reading.result(), new), asked)

    def close(self) -> None:
        self._reading.close()

    def _read(self, job: Job) -> Floats:
        """It steps aside once, for all the host's work: it gets the device back only after the drafter's passes."""
        assert self._embedder
        with job.aside():
            order = self._embedder.order(as_read(self._text, self._pieces()))
        return self._embedder.fill(order, job)

    def _pieces(self) -> Spans:
        if self._spans is None:  # if both threads get here, they find the same
            self._spans = pieces_of(self._text, self._byte_runs(~self._task.pinned))
        return self._spans

    def _byte_runs(self, tokens: Mask) -> list[Span]:
        return [self._task.prompt.byte_span(rows) for rows in spans_of(tokens)]
