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
from pathlib import Path

import openai


def run_module(module, *arguments, environment=None, **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | (environment or {}), **options
    )


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=self.url + "/v1", api_key="unused", max_retries=0)

    def ask(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(
            model="any", messages=messages, **{"temperature": 0, "max_tokens": 12} | fields
        )

    def send(self, path, body=None):
        """The status and JSON of a plain request."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(self.url + path, data) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def await_log(self, pattern):
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)
        return match


@contextmanager
def running_server(*arguments, environment=None):
    command = [sys.executable, "-m", "luce_server", *map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | (environment or {}))
        try:
            server = Server("", process, Path(log.name))
            server.url = server.await_log(r"listening on (\S+)\n")[1]
            yield server
        finally:
            process.kill()
            process.wait()
