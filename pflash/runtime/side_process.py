"""A further Python process, for pure functions that would otherwise hold Python's lock for long.

Unlike those of `multiprocessing`, it does not import the program's main module again, and it ends with its parent
however that dies.
"""

import fcntl
import logging
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from pflash.runtime.cancellation import POLL_SECONDS, Cancellation
from pflash.runtime.memory import tune_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

_PIPE_BYTES = 1 << 20  # so that a long text goes over in one turn of each process
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class SideProcess:
    """Threads may share it, and their calls run in turn. Whatever fails there is done in this process instead."""

    def __init__(self) -> None:
        self._turns, self._process = ThreadPoolExecutor(1, "side process"), None
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        try:  # in a session of its own, so that Ctrl-C reaches only the parent
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            log.warning("no side process could be started, so long prompts are compressed more slowly: %s", error)
        else:
            with suppress(OSError, AttributeError):  # only Linux can, and only within the user's quota
                fcntl.fcntl(self._process.stdin or -1, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._turns.submit(self._call, function, arguments)

    def run(self, cancellation: Cancellation, function: Callable[..., T], *arguments: Any) -> T:
        future = self.start(function, *arguments)
        try:
            while not wait([future], POLL_SECONDS).done:
                cancellation.check()
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError), process:  # closes its pipes and waits for it
                pass

    def _call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        results: list[T] = []
        if (process := self._process) and process.stdin and process.stdout:
            message = pickle.dumps((function, arguments))
            try:
                process.stdin.write(message)
                process.stdin.flush()
                results = pickle.load(process.stdout)
            except (OSError, EOFError, ValueError, pickle.UnpicklingError):
                if self._process:
                    log.warning("a side process has ended, so long prompts are compressed more slowly from now on")
                self.close()
        return results[0] if results else function(*arguments)


def serve() -> None:
    """The side process itself. It answers each call with a list of its result, which is empty after an error."""
    calls, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    tune_memory()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(calls)
            try:
                answer = pickle.dumps([function(*arguments)])
            except Exception:  # the parent meets it again, with a traceback of its own
                answer = pickle.dumps([])
            answers.write(answer)
            answers.flush()
