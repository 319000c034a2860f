"""A system prompt's clock, which would empty the upstream's cache too."""

import pytest

from support.prompts import conversation
from support.talks import document

ROUTES = {
    "chat/completions": lambda system, rest: {"messages": conversation("system", system) + rest},
    "messages": lambda system, rest: {"system": system, "messages": rest},
    "responses": lambda system, rest: {"instructions": system, "input": rest},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("lines", [1, 300], ids=["raw", "compressed"])
def test_the_upstream_reads_it_last_and_its_prefix_stays(pair, route, lines):
    (proxy, upstream), history = pair(), conversation("user", f"{document(lines, route)}\nWhich?")
    for minute, more in enumerate([[], conversation("assistant", "That.", "user", "Why?")]):
        line, history = f"Current time: 18:0{minute}", history + more
        assert proxy.send(f"/v1/{route}", ROUTES[route](f"Be brief.\n{line}", history) | {"max_tokens": 9})[0] == 200
        sent = upstream.body["messages"]
        assert str(sent).count("18:0") == 1 and line in str(sent[-1]["content"])[-60:]
        assert "system" not in [message["role"] for message in sent[1:]]  # Qwen's templates raise on a late one
    first, second = (body["messages"] for body in upstream.bodies)
    assert first[0] == second[0] and first[1]["content"].startswith(second[1]["content"])
    assert ("omitted" in second[1]["content"]) == (lines > 1)
