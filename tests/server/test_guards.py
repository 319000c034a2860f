"""Keys, origins, limits, and what happens while the model is busy."""

import base64
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.prompts import conversation
from support.servers import run_module, running_server

CHAT = "/v1/chat/completions"
HELLO = {"messages": conversation("user", "Hello"), "max_tokens": 2}


def raw_request(server, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\n{head}\r\n\r\n".encode() + body)
    return connection


@pytest.mark.setting("api_key")
def test_a_key_guards_all_but_health(scripted):
    server, basic = scripted(api_key="sesame"), base64.b64encode(b"any:sesame").decode()
    for headers in ({"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}, {"Authorization": f"Basic {basic}"}):
        assert server.send(CHAT, HELLO, headers)[0] == 200
    assert server.send(CHAT, HELLO, {"Authorization": "Bearer sesam"})[1]["error"]["code"] == "invalid_api_key"
    assert server.send("/v1/messages", HELLO)[1]["error"]["type"] == "authentication_error"
    assert [server.send(path)[0] for path in ("/metrics", "/props", "/status", "/health")] == [401, 401, 401, 200]
    assert "sesame" not in json.dumps(server.send("/props", None, {"x-api-key": "sesame"}))


@pytest.mark.setting("allowed_origins")
def test_only_named_web_pages_may_call(scripted):
    closed, opened, page = scripted(), scripted(allowed_origins="https://app.example"), "https://app.example"
    assert (
        closed.send(CHAT, HELLO, {"Origin": page})[0] == opened.send(CHAT, HELLO, {"Origin": page + ".org"})[0] == 403
    )
    assert closed.send(CHAT, HELLO, {"Origin": closed.url})[0] == 200
    for method, body, status in (("OPTIONS", None, 204), ("POST", HELLO, 200)):
        with opened.open(CHAT, body, {"Origin": page}, method) as response:
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, page)

    renamed = {"Host": "app.example"}  # a foreign name that points at this machine
    assert closed.send(CHAT, HELLO, renamed | {"Origin": "http://app.example"})[0] == 403
    assert closed.send("/status/json", None, renamed)[0] == 403


def test_a_body_over_the_limit_is_refused_before_it_arrives(scripted):
    with raw_request(scripted(), f"Content-Length: {(64 << 20) + 1}") as connection:
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 413")


@pytest.mark.setting("max_queue")
def test_a_full_queue_says_when_to_retry_and_a_client_that_leaves_gives_up_its_place(scripted):
    server, body = scripted(max_queue=1, parallel=1), json.dumps(HELLO).encode()
    server.may_prefill.clear()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.send, CHAT, HELLO)
        server.await_status(lambda status: [entry["stage"] for entry in status["live"]] == ["prefill"])
        with raw_request(server, f"Content-Length: {len(body)}", body):
            server.await_status(lambda status: len(status["live"]) == 2)
            with server.open("/v1/messages", HELLO) as refused:
                seen = refused.status, refused.headers["Retry-After"], json.load(refused)["error"]["type"]
        health = server.send("/health")[0]
        server.await_status(lambda status: len(status["live"]) == 1)
        server.may_prefill.set()
    assert (seen, health, running.result()[0]) == ((503, "5", "overloaded_error"), 200, 200)
    assert len(server.prompts) == 1


@pytest.mark.setting("keep_alive_seconds")
@pytest.mark.parametrize(
    ("path", "sign"), [(CHAT, b": keep-alive"), ("/v1/messages", b"event: ping"), ("/v1/responses", b"in_progress")]
)
def test_keep_alives_flow_during_prefill(scripted, path, sign):
    server = scripted(keep_alive_seconds=0.02).says("1")
    server.may_prefill.clear()
    with server.open(path, HELLO | {"input": "Hello", "stream": True}) as events:
        signs = (line for line in events if sign in line)
        assert all(next(signs) for _ in range(6))
        server.may_prefill.set()
        assert b"usage" in events.read()


@pytest.mark.setting("drain_seconds")
@pytest.mark.parametrize(("seconds", "tokens"), [(600, 1500), (0, 30000)])
def test_sigterm_lets_replies_finish_for_a_while(synthetic, seconds, tokens):
    with running_server(synthetic("tiny-llama"), "--drain-timeout", seconds, "--threads", 1) as server:
        body = {"messages": conversation("user", "A private word"), "max_tokens": tokens, "ignore_eos": True}
        with server.open(CHAT, body | {"stream": True}) as events:
            server.process.send_signal(signal.SIGTERM)
            server.await_log("shutting down")
            if seconds:
                assert server.send(CHAT, HELLO)[0] == server.send("/health")[0] == 503
            assert any(b"[DONE]" in line for line in events) == bool(seconds)
        assert server.process.wait() == 0
        assert "private" not in server.log.read_text() and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("flag", ["--ddtree-budget=22", "--draft-swa", "--no-cors"])
def test_a_flag_that_we_lack_fails_with_one_line(flag):
    result = run_module("luce_server", "model.gguf", flag)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and f"{flag.partition('=')[0]} is not supported" in line
