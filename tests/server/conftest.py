from contextlib import ExitStack
from functools import cache

import pytest

from support.prompts import template_file
from support.scripted import scripted_server


@pytest.fixture(scope="module")
def scripted(synthetic):
    """scripted(template, **settings) is a server with that published template; equal calls share one."""
    with ExitStack() as stack:

        @cache
        def start(template="qwen3_coder", **flags):
            model = synthetic("tiny-qwen35", "q8_0")
            return stack.enter_context(scripted_server(model, chat_template_file=template_file(template), **flags))

        yield start
