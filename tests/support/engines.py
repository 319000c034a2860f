"""Other engines, really running."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from support.servers import Server


@contextmanager
def _running(command, log, **environment):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]} on PATH")
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=os.environ | environment)
    try:
        yield Server("", process, log)
    finally:
        process.terminate()  # Ollama then stops its own children
        process.wait()


@contextmanager
def llama_server(model, template, folder, *flags):
    command = ["llama-server", "-m", model, "--port", 0, "--jinja", "--chat-template-file", template, *flags]
    with _running(command, folder / "log") as server:
        server.url = server.await_log(r"listening on (http://\S+)\n")[1]
        while server.send("/health")[0] != 200:
            time.sleep(0.05)
        yield server


@contextmanager
def ollama(modelfiles, folder, context):
    """With a model of each name, made from that Modelfile's text."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_HOST": address}
    settings |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(context)}
    with _running(["ollama", "serve"], folder / "log", **settings) as server:
        server.url = f"http://{address}"
        server.await_log("Listening on")
        for name, text in modelfiles.items():
            (folder / "Modelfile").write_text(text)
            command = ["ollama", "create", name, "-f", folder / "Modelfile"]
            subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
        yield server
