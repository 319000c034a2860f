import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import openai

from pflash import _native
from support import forking


def _for_libraries(environment):
    """They may read these variables while they are imported. We read ours later."""
    others = ("PFLASH_", "LUCE_", "PYTEST_", "TORCHINDUCTOR_")
    return {name: text for name, text in environment.items() if not name.startswith(others)}


_USUAL_ENVIRONMENT = _for_libraries(os.environ)


@cache
def _parent_of_forks():
    folder = tempfile.TemporaryDirectory()
    command = [sys.executable, "-m", forking.__name__, f"{folder.name}/socket"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    parent = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=_USUAL_ENVIRONMENT, **pipes)
    assert parent.stdout.readline(), parent.stderr.read().decode()
    return command[-1], parent, folder


def _command(module, arguments, environment, fresh):
    """Forks share the seed of Python's hashes, and outlive a kill by a moment. Where that matters, ask for `fresh`.
    With a card it always does."""
    if fresh or _native.GPU_BACKEND or _for_libraries(environment) != _USUAL_ENVIRONMENT:
        return [sys.executable, "-m", module, *map(str, arguments)]
    return [sys.executable, "-I", "-S", forking.__file__, _parent_of_forks()[0], module, *map(str, arguments)]


def run_module(module, *arguments, environment=None, fresh=False, **options):
    environment = os.environ | (environment or {})
    command = _command(module, arguments, environment, fresh)
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, **options)


@dataclass
class Endpoint:
    url: str

    @cached_property
    def client(self):
        """Both SDKs check every reply and event against their own types."""
        return openai.OpenAI(
            base_url=self.url + "/v1", api_key="unused", max_retries=0, _strict_response_validation=True
        )

    @cached_property
    def anthropic(self):
        import anthropic  # the GPU tests need only the other SDK

        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, _strict_response_validation=True)

    def ask(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(
            model="any", messages=messages, **{"temperature": 0, "max_tokens": 12} | fields
        )

    def open(self, path, body=None, headers=None, method=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers or {}, method=method))
        except urllib.error.HTTPError as error:
            return error

    def send(self, path, body=None, headers=None):
        """The status and JSON of a plain request."""
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def await_status(self, condition):
        while not condition(status := self.send("/status/json")[1]):
            time.sleep(0.01)
        return status


@dataclass
class Server(Endpoint):
    process: subprocess.Popen
    log: Path

    def await_log(self, pattern):
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)
        return match


@contextmanager
def running_server(*arguments, environment=None, fresh=False):
    environment = os.environ | (environment or {})
    command = _command("luce_server", [*arguments, "--port", 0], environment, fresh)
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            server = Server("", process, Path(log.name))
            server.url = server.await_log(r"listening on (\S+)\n")[1]
            yield server
        finally:
            process.kill()
            process.wait()
