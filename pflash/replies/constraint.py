"""The tokens that a grammar allows, as a process of its own finds them. It works while the model does."""

import re
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pflash.errors import PflashError, RequestError
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.dialect import Dialect
from pflash.prompt.tags import STRING_MARK

MEGABYTES, COMPILING_SECONDS = 400, 1.5
# All replies wait for a mask, and an ambiguous grammar gets slower with each token. Unused time is saved up.
SECONDS_PER_TOKEN, MOST_SAVED_SECONDS = 0.05, 1.0
_MOST_CHARACTERS = 8 << 20


class Constraint:
    def __init__(self, connection: Connection, tokenizer: Tokenizer, size: int, what: str, is_for_calls: bool) -> None:
        """One that `is_for_calls` leaves the reply free, and holds each call from inside its opening tag on."""
        self._connection, self._tokenizer, self._size, self._what = connection, tokenizer, size, what
        self.is_for_calls, self._is_awaited = is_for_calls, True
        self._slowness = f"it takes more than {COMPILING_SECONDS} seconds to compile"
        self._await()
        self._slowness = f"it takes more than {SECONDS_PER_TOKEN} seconds for each token"

    @property
    def is_satisfied(self) -> bool:
        self._await()
        return self._is_satisfied

    def allowed(self) -> NDArray[np.bool_]:
        self._await()
        return np.unpackbits(np.frombuffer(self._mask, np.uint8), count=self._size, bitorder="little").astype(np.bool_)

    def accept(self, token: int) -> None:
        if token not in self._tokenizer.stop_tokens:  # a reply may be told to go on after one
            self._order("accept", [token])

    def fits(self, text: str, restart: bool = False) -> bool:
        """Whether the grammar can begin with this text. If so, and asked to `restart`, it goes on from there."""
        parts: list[str | int] = [text]
        if (mark := self._tokenizer.reserved.get(STRING_MARK)) is not None:
            parts = [mark if part == STRING_MARK else part for part in re.split(f"({re.escape(STRING_MARK)})", text)]
        self._order("restart" if restart else "try", self._tokenizer.encode_parts(parts, continues=True)[0].tolist())
        self._await()
        return self._fits

    def _order(self, order: str, tokens: list[int]) -> None:
        self._await()
        with suppress(OSError):  # if it has just ended, its answer says why
            self._connection.send((order, tokens))
        self._is_awaited = True

    def _await(self) -> None:
        if not self._is_awaited:
            return
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            answer = None
        if isinstance(answer, tuple):
            self._fits: bool = answer[0]
            self._is_satisfied: bool = answer[1]
            self._mask, self._is_awaited = answer[2], False
            return
        self._connection.close()
        causes = {
            signal.SIGPROF: self._slowness,
            signal.SIGABRT: f"it takes more than {MEGABYTES} MB",
            signal.SIGSEGV: "it nests too deeply, or its chains of references are too long",
        }
        if not isinstance(answer, str) and answer not in causes:
            raise PflashError(f"the process that enforces the {self._what} has ended")
        raise _refusal(self._what, _brief(answer) if isinstance(answer, str) else causes[answer])


class Matchers:
    """Starts matcher_program.py when it is first needed, and again if it has ended."""

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, size: int) -> None:
        self._tokenizer, self._tags, self._size, self._lock = tokenizer, dialect.tags, size, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def constraint(self, grammar: str, what: str, is_for_calls: bool = False) -> Constraint:
        if len(grammar) > _MOST_CHARACTERS:
            raise _refusal(what, f"it unfolds into more than {_MOST_CHARACTERS >> 20} MB")
        ours, theirs = Pipe()
        with theirs, self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start(what)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        with suppress(OSError):
            ours.send((grammar, MEGABYTES, COMPILING_SECONDS, MOST_SAVED_SECONDS, SECONDS_PER_TOKEN))
        return Constraint(ours, self._tokenizer, self._size, what, is_for_calls)

    def _start(self, what: str) -> None:
        tokenizer = self._tokenizer
        if not (stops := sorted(tokenizer.stop_tokens)):
            raise _refusal(what, "the model has no end-of-turn token")
        # A file that the model writes may mention tags, and it has only ever spelled those with their own tokens.
        own = {tokenizer.reserved[tag]: tag.encode() for tag in self._tags if tag in tokenizer.reserved}
        own |= {token: b"" for token, tag in own.items() if tag == STRING_MARK.encode()}  # it is never part of a string
        own |= dict.fromkeys(stops, b"")
        spelled = [own.get(token, tokenizer.token_bytes(token)) for token in range(self._size)]
        vocabulary = {
            "eos_token_id": stops[0],
            "bos_token_id": None,
            "tokens": [text or f"<[{token}]>".encode() for token, text in enumerate(spelled)],
            "special_token_ids": [token for token, text in enumerate(spelled) if not text],
        }
        self._control, theirs = socket.socketpair()
        # By its path, since importing our package would load all of it. With runpy, its folder hides no other module.
        program = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"
        arguments = [str(Path(__file__).with_name("matcher_program.py")), *filter(None, sys.path)]
        with theirs:
            command = [sys.executable, "-I", "-S", "-c", program, *arguments]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())
        weakref.finalize(self, _stop, self._control, self._process)
        with Connection(self._control.dup().detach()) as connection:
            connection.send((vocabulary, stops))


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.kill()
    process.wait()


def _refusal(what: str, cause: str) -> RequestError:
    return RequestError(f"the {what} cannot be enforced: {cause}")


def _brief(error: str) -> str:
    """Without the lines of the grammar that the library quotes, and the middle of a long expression."""
    if error.startswith("NoExtension"):
        return "no text fits it"
    text = " ".join(re.split(r"\n *\d+ \||<non-verbose/>", re.sub(r"^at \d+\(\d+\): ", "", error))[0].split())
    return text if len(text) <= 300 else f"{text[:150]} … {text[-150:]}"
