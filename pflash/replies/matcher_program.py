"""The program that runs llguidance, apart from the server. It imports nothing of ours, so that it stays small.

Nothing can stop the library once it runs, and a client's few lines can make it overflow its stack, or take any time
and memory, while it compiles or at any later token. So this process only loads the vocabulary, and forks per reply.
"""

import os
import resource
import signal
import socket
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import llguidance

# The library's own limits refuse a few thousand optional properties. Ours on time and memory take their place.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=100_000,
    step_max_items=2_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
# Otherwise it spells out all text that is forced, however long, and needs the tokenizer for it.
_OPTIONS = '\n%llguidance {"no_forcing": true}'


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: str) -> list[int]:
        return []


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # it ends when the server's socket closes
        signal.signal(number, signal.SIG_IGN)
    fields, stops = Connection(os.dup(0)).recv()
    vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(**fields)), eos_token=stops)
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _watch(connection, vocabulary)
                except MemoryError:
                    os.abort()  # as the library does
                finally:
                    os._exit(0)


def _watch(connection: Connection, vocabulary: llguidance.LLTokenizer) -> None:
    """Says which signal ended the matcher."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if os.fork() == 0:
        _match(connection, vocabulary)
    else:
        connection.send(os.WTERMSIG(os.wait()[1]))


def _match(connection: Connection, vocabulary: llguidance.LLTokenizer) -> None:
    """Answers each order with its state. The timer counts only the time that it computes for."""
    grammar, megabytes, first_seconds, most_seconds, seconds_per_token = connection.recv()
    present = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (present + (megabytes << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the client is told why it failed, and the log need not be
    signal.setitimer(signal.ITIMER_PROF, first_seconds)
    fresh = llguidance.LLMatcher(vocabulary, grammar + _OPTIONS, log_level=0, limits=_LIMITS)
    matcher, fits = fresh.deep_copy(), True
    connection.send(_state(matcher, fits))
    signal.setitimer(signal.ITIMER_PROF, most_seconds)
    while True:
        order, tokens = connection.recv()
        signal.setitimer(
            signal.ITIMER_PROF, min(most_seconds, signal.getitimer(signal.ITIMER_PROF)[0] + seconds_per_token)
        )
        if order == "accept":
            matcher.consume_tokens(tokens)
        else:
            fits = (other := fresh.deep_copy()).consume_tokens(tokens)
            matcher = other if fits and order == "restart" else matcher
        connection.send(_state(matcher, fits))


def _state(matcher: llguidance.LLMatcher, fits: bool) -> str | tuple[bool, bool, bytes]:
    """An error, or whether the last tokens fit, whether the text may end here, and the mask for the next token."""
    mask = matcher.compute_bitmask()
    return matcher.get_error() or (fits, matcher.is_accepting(), mask)


if __name__ == "__main__":
    main()
