"""The collector counts objects and not bytes, so it runs far too seldom to free a request's text."""

import gc
import json
import socket
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest

from pflash import _native
from pflash.compression.views.view import View
from pflash.prompt.chat import parse_chat
from support.scripted import scripted_server
from support.talks import document
from support.waiting import wait_until

LARGE = 100_000  # bytes
PADDING = {"user": "x" * 20 * LARGE}
TOO_LONG = [{"role": "user", "content": "Why? " * LARGE}]
LONG = [{"role": "user", "content": document(60) + "\nWhich?"}]
ENDLESS = {"messages": LONG, "max_tokens": 2000, "ignore_eos": True} | PADDING
# The body, the status, and whether the client leaves.
REQUESTS = {
    "whole": ({"messages": LONG, "max_tokens": 2} | PADDING, 200, False),
    "streamed": ({"messages": LONG, "max_tokens": 2, "stream": True} | PADDING, 200, False),
    "invalid": ({"messages": TOO_LONG, "temperature": "hot"}, 400, False),
    "no JSON": (json.dumps(TOO_LONG)[:-1], 400, False),
    "too long": ({"messages": TOO_LONG}, 400, False),
    "too long for a stream": ({"messages": TOO_LONG, "stream": True}, 400, False),
    "left streaming": (ENDLESS | {"stream": True}, 200, True),
    "left waiting": (ENDLESS, None, True),
    "left uploading": ({"messages": TOO_LONG}, None, True),
}


@pytest.fixture(scope="module")
def server(synthetic):
    flags = {"max_context": 4096, "max_raw_tokens": 8192, "threshold": 500, "catch_up": "on"}
    with scripted_server(synthetic("tiny-llama", "q8_0"), True, **flags) as server:
        yield server


@contextmanager
def left_in_cycles():
    """Afterwards, the list has any large text, or sequence, that only the collector would have freed."""
    found = []
    gc.freeze()
    gc.disable()
    try:
        yield found
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        held = list(gc.garbage)
        for it in held:
            held += [part for part in gc.get_referents(it) if not gc.is_tracked(part)]
        sized = {id(it): it for it in held if isinstance(it, str | bytes | bytearray | np.ndarray)}.values()
        found += [repr(max(sized, key=sys.getsizeof))[:40]] if sum(map(sys.getsizeof, sized)) > LARGE else []
        found += [it for it in held if isinstance(it, _native.Sequence)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
        gc.unfreeze()


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_leaves_nothing_large_to_the_collector(server, name):
    (body, status, leaves), url, monitor = REQUESTS[name], urlsplit(server.url), server.service.monitor
    data, prompts = (body if isinstance(body, str) else json.dumps(body)).encode(), len(server.prompts)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {len(data)}\r\n"
    with left_in_cycles() as found:
        with socket.create_connection((url.hostname, url.port), 60) as client, client.makefile("rb") as reply:
            client.sendall(f"{head}Connection: close\r\n\r\n".encode() + data[: -1 if "uploading" in name else None])
            if status:
                assert int(reply.readline().split()[1]) == status
            else:
                wait_until(lambda: monitor.live if "uploading" in name else len(server.prompts) > prompts)
            if not leaves:
                reply.read()
        wait_until(lambda: not monitor.live and not server.service.target.engine._promises._allowed_lengths)
    assert not found


@pytest.mark.setting("text_cache_mib")
def test_views_and_recent_texts_stay_within_their_memory(synthetic):
    with scripted_server(synthetic("tiny-llama", "q8_0"), True, text_cache_mib=1) as server:
        store, tokenizer = server.service._pipeline._store, server.service.renderer.tokenizer
        for number in range(500):
            tokenizer.encode(text := f"Question {number}?")
            store.add(chat := parse_chat([{"role": "user", "content": text}]), ["", text], View(), None)
        assert store.nearest([text], chat) and not store.nearest(["Question 0?"]) and store.size_bytes > 10**6
        assert text in tokenizer._recent and "Question 300?" not in tokenizer._recent
