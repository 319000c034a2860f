"""Compiles a grammar in a process of its own first. Nothing can stop llguidance once it runs, and a client's few lines
can make it overflow its stack, or take any time and memory."""

import hashlib
import re
import signal
import subprocess
import sys
import threading

import llguidance
from cachetools import LRUCache, cached

SECONDS, MEGABYTES = 1.5, 400
_LIMITS = {
    "max_items_in_row": 50_000,  # there is one for each optional property
    "step_max_items": 500_000,
    "initial_lexer_fuel": 20_000_000,
    "step_lexer_fuel": 2_000_000,
    "verbose_errors": False,
}
# It loads the extension alone, to start sooner. Its stack is half of the least that a thread of the server has.
_PROGRAM = f"""
import _signal, _thread, posix, resource, sys
sys.path[:] = sys.argv[1:]
import _lib

def validate(grammar):
    try:
        fault = _lib.LLMatcher.validate_grammar(grammar, limits=_lib.LLParserLimits(**{_LIMITS}))
    except BaseException as error:
        fault = repr(error)
    posix.write(1, fault.encode()[:1 << 20] + b"\\0")
    posix._exit(0)

stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
_thread.stack_size(min(stack // 2, 4 << 20) if stack > 0 else 1 << 20)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_AS, ({MEGABYTES} << 20,) * 2)
_signal.setitimer(_signal.ITIMER_PROF, {SECONDS})
_thread.start_new_thread(validate, (sys.stdin.buffer.read().decode(),))
_signal.pause()
"""

LIMITS = llguidance.LLParserLimits(**_LIMITS)


@cached(LRUCache(1024), key=lambda grammar: hashlib.sha256(grammar.encode()).digest(), lock=threading.Lock())
def fault_in(grammar: str) -> str | None:
    """Why it cannot be compiled within the limits."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *llguidance.__path__, *filter(None, sys.path)]
    ended = subprocess.run(command, input=grammar.encode(), capture_output=True)
    if ended.stdout.endswith(b"\0"):
        return brief(ended.stdout[:-1].decode(errors="ignore")) or None
    if ended.returncode == -signal.SIGPROF:
        return f"it takes more than {SECONDS} seconds to compile"
    if b"memory allocation" in ended.stderr:
        return f"it takes more than {MEGABYTES} MB to compile"
    if ended.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it nests too deeply, or its chains of references are too long"
    raise OSError(f"the process that tries grammars failed: {ended.stderr.decode(errors='replace')[-300:]}")


def brief(fault: str) -> str:
    """Without the lines of the grammar that the library quotes, and the middle of a long expression."""
    text = " ".join(re.split(r"\n *\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", fault))[0].split())
    return text if len(text) <= 300 else f"{text[:150]} … {text[-150:]}"
