"""The text of a PDF, with page numbers, within limits of bytes, pages and time."""

import hashlib
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

from cachetools import LRUCache

from pflash.errors import RequestError
from pflash.runtime.cancellation import POLL_SECONDS, Cancellation

MOST_BYTES, MOST_PAGES, MOST_CHARACTERS, MOST_SECONDS = 32 << 20, 2000, 8_000_000, 30
PAGE_LABEL = "[Page {}]"  # no heading, since sections run on from one page to the next

_NO_TEXT = "[This page has no text layer.]"
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-")
_PROGRAM = Path(__file__).with_name("pdf_process.py")
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # PDFium joins the two lines, and leaves one of these
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f]")
_Pages = list[list[str]]  # each a text layer, and what people added to it
_readers = threading.Semaphore(2)
# Every turn of a conversation brings its files again. An entry is the pages, or what is wrong.
_recent = LRUCache[bytes, _Pages | str](4 * MOST_CHARACTERS, lambda pages: 1000 + sum(map(len, chain(*pages))))
_recent_lock = threading.Lock()


def is_pdf(data: bytes) -> bool:
    return _OPENING.match(data) is not None


def pdf_text(name: str, data: bytes, cancellation: Cancellation) -> str:
    if len(data) > MOST_BYTES:
        raise RequestError(f"{name} is over the limit of {MOST_BYTES >> 20} MiB for a PDF")
    with _recent_lock:
        pages = _recent.get(key := hashlib.sha256(data).digest())
    if pages is None:
        with _readers:
            pages = _read_in_a_process(data, cancellation)
        with _recent_lock:
            _recent[key] = pages
    if isinstance(pages, str):
        raise RequestError(f"{name} {pages}")
    pages = [[_CONTROLS.sub("", _LINE_END_HYPHEN.sub("-\n", text)).strip() for text in page] for page in pages]
    if not any(layer for layer, *_ in pages):
        raise RequestError(
            f"{name} has no text layer, so it may be a scan; run it through text recognition (OCR) first"
        )
    shown = ([PAGE_LABEL.format(at), layer or _NO_TEXT, *added, ""] for at, (layer, *added) in enumerate(pages, 1))
    return "\n".join(map("\n".join, shown))


def _read_in_a_process(data: bytes, cancellation: Cancellation) -> _Pages | str:
    command = [sys.executable, str(_PROGRAM), *map(str, (MOST_PAGES, MOST_CHARACTERS, MOST_SECONDS))]
    deadline = time.monotonic() + MOST_SECONDS
    with tempfile.TemporaryFile() as file:  # `communicate` stops feeding a pipe once it has timed out
        file.write(data)
        file.seek(0)
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE) as process:
            try:
                while time.monotonic() < deadline:
                    cancellation.check()
                    with suppress(subprocess.TimeoutExpired):
                        output, _ = process.communicate(timeout=POLL_SECONDS)
                        return "is damaged, or too large to read" if process.returncode else json.loads(output)
            finally:
                process.kill()
    return f"could not be read within the limit of {MOST_SECONDS} seconds; split it"
