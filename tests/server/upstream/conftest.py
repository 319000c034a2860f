from contextlib import ExitStack
from functools import cache

import pytest

from support.upstreams import YES, proxy_for, stand_in


@pytest.fixture(scope="session")
def drafter(synthetic):
    return synthetic("tiny-llama")


@pytest.fixture(scope="module")
def shared_pairs(drafter):
    with ExitStack() as stack:

        @cache
        def start(engine, context=4000, **flags):
            upstream = stack.enter_context(stand_in({"id": "big", "owned_by": engine, "max_model_len": context}))
            return stack.enter_context(proxy_for(upstream.url, drafter, **flags)), upstream

        yield start


@pytest.fixture
def pair(shared_pairs):
    """pair(engine, **settings) is a proxy and its upstream, which has one model; equal calls share them."""

    def fresh(engine="other", **flags):
        proxy, upstream = shared_pairs(engine, **flags)
        upstream.reply, upstream.bodies = YES, []
        return proxy, upstream

    return fresh
