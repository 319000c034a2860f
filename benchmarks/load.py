"""Checks that no request can hurt the server: how large ones scale, how soon those past a limit are refused, and how
long a short one takes beside them. It starts its own servers on loopback, and reads their use from Linux's /proc."""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from gguf import GGMLQuantizationType
from load_requests import (
    CHAT,
    COUNT,
    MB,
    asking,
    encoded,
    greeting,
    image_file,
    message_of,
    noise,
    one_piece,
    prose,
    reads,
    showing,
    tools,
    turns,
)
from PIL import Image

from pflash.engine.scheduler import SLICE_SECONDS
from pflash_tools.synth import PRESETS, preset, synthesize
from pflash_tools.synth_projectors import PROJECTOR_PRESETS, synthesize_projector

ROUTES = (CHAT, "/v1/completions", "/v1/responses", "/v1/messages", COUNT)
KINDS = ("digits", "base64", "Chinese")
Make = Callable[[int], dict[str, Any]]
_COMPRESSING = ("--pflash", "on", "--max-ctx", "8192")
_MOST_GROWTH, _REFUSAL_SECONDS, _REFUSAL_BYTES, _MOST_SLOWDOWN = 12, 2, 500 * MB, 3
_LEAST_SECONDS, _LEAST_BYTES = 0.03, 8 * MB  # what is smaller cannot be measured, and counts as this much
_PROBED_SECONDS = 4
_RETURNS_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "1000000", "MALLOC_MMAP_THRESHOLD_": "1000000"}  # or peaks are hidden


@dataclass(frozen=True)
class Use:
    status: int
    seconds: float
    cpu_seconds: float
    peak: int  # bytes, above what the server held before

    @staticmethod
    def median(runs: list["Use"]) -> "Use":
        """With the worst status and the highest peak, since later runs reuse memory."""
        times = (median(run.seconds for run in runs), median(run.cpu_seconds for run in runs))
        return Use(max(run.status for run in runs), *times, max(run.peak for run in runs))

    def __str__(self) -> str:
        return f"status {self.status}, {self.seconds:.2f} s, {self.cpu_seconds:.2f} CPU s, {self.peak // MB} MB"


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str, pid: int) -> None:
        self.url, self._session, self._folder = url, session, Path(f"/proc/{pid}")

    async def post(self, route: str, data: bytes) -> int:
        async def in_parts() -> AsyncIterator[bytes]:  # so that this program's other requests go on
            for start in range(0, len(data), 1 << 18):
                yield data[start : start + (1 << 18)]
                await asyncio.sleep(0)

        async with self._session.post(self.url + route, data=in_parts()) as response:
            await response.read()
            return response.status

    async def use_of(self, route: str, data: bytes) -> Use:
        (self._folder / "clear_refs").write_text("5")  # resets the peak
        held, cpu_seconds, began = self._memory("VmRSS"), self._cpu_seconds(), time.perf_counter()
        status = await self.post(route, data)
        return Use(status, time.perf_counter() - began, self._cpu_seconds() - cpu_seconds, self._memory("VmHWM") - held)

    async def greeting_seconds(self) -> float:
        began = time.perf_counter()
        if (status := await self.post(CHAT, encoded(greeting()))) != 200:
            sys.exit(f"a short request got status {status}")
        return time.perf_counter() - began

    async def slowest_greeting(self, route: str, bodies: list[bytes]) -> float:
        """Of those sent one after another while the bodies are served, or for a few seconds."""
        others = [asyncio.create_task(self.post(route, data)) for data in bodies]
        end, times = time.perf_counter() + _PROBED_SECONDS, []
        while not times or (time.perf_counter() < end and not all(other.done() for other in others)):
            await asyncio.sleep(0.05)
            times.append(await self.greeting_seconds())
        for other in others:
            other.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        while True:  # until what was abandoned has stopped
            before = self._cpu_seconds()
            await asyncio.sleep(0.2)
            if self._cpu_seconds() - before < 0.02:
                return max(times)

    def _memory(self, field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", (self._folder / "status").read_text())[0])

    def _cpu_seconds(self) -> float:
        user, system = (self._folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@asynccontextmanager
async def serving(*arguments: str, **environment: str) -> AsyncIterator[Server]:
    with tempfile.NamedTemporaryFile("w+") as log:
        command = [sys.executable, "-m", "luce_server", *arguments, "--host", "127.0.0.1", "--port", "0"]
        process = await asyncio.create_subprocess_exec(*command, stderr=log, env=os.environ | environment)
        try:
            while not (found := re.search(r"listening on (\S+)\n", Path(log.name).read_text())):
                if process.returncode is not None:
                    sys.exit(Path(log.name).read_text())
                await asyncio.sleep(0.1)
            async with aiohttp.ClientSession() as session:
                yield Server(session, found[1], process.pid)
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()


class Table:
    def __init__(self) -> None:
        self.text = "| Check | Input | Measured | |\n|---|---|---|---|"

    def add(self, check: str, name: str, measured: str, passes: bool) -> None:
        self.text += f"\n| {check} | {name} | {measured} | {'pass' if passes else 'FAIL'} |"

    async def growth(self, server: Server, name: str, route: str, make: Make, size: int) -> None:
        await server.post(route, encoded(make(size)))  # the first of a kind loads code and sizes buffers
        runs = [await server.use_of(route, encoded(make(size * scale))) for scale in (1, 10) * 3]
        small, large = (Use.median(runs[first::2]) for first in (0, 1))
        in_time = large.seconds / max(small.seconds, _LEAST_SECONDS)
        in_memory = large.peak / max(small.peak, _LEAST_BYTES)
        in_cpu = large.cpu_seconds / max(small.cpu_seconds, _LEAST_SECONDS)
        passes = small.status == large.status == 200 and max(in_time, in_memory) <= _MOST_GROWTH
        measured = f"{in_time:.1f}x time, {in_cpu:.1f}x CPU, {in_memory:.1f}x memory ({small}; {large})"
        self.add("1x and 10x", f"{size:,} {name}", measured, passes)

    async def refusal(self, server: Server, name: str, route: str, data: bytes) -> None:
        use = await server.use_of(route, data)
        passes = use.status in (400, 413) and use.seconds <= _REFUSAL_SECONDS and use.peak <= _REFUSAL_BYTES
        self.add("Refused", f"{name}, {route}", str(use), passes)

    async def beside(self, server: Server, name: str, route: str, bodies: list[bytes]) -> None:
        alone = median([await server.greeting_seconds() for _ in range(3)])
        slowest = await server.slowest_greeting(route, bodies)
        passes = slowest <= _MOST_SLOWDOWN * alone + SLICE_SECONDS
        self.add("First token beside", name, f"at most {slowest:.2f} s, and {alone:.2f} s alone", passes)


async def check_serving(table: Table, _: str) -> None:
    """Whole requests, with a model so small that the server's own work shows. Even the smaller of each pair
    is over the context, so that both are compressed."""
    cases: dict[str, tuple[Make, int]] = {"messages": (turns, 200), "file reads": (reads, 50)}
    cases |= {f"bytes of {kind}": (partial(message_of, kind), 10_000) for kind in KINDS}
    with tempfile.TemporaryDirectory() as folder:
        shape, tiny = preset("llama", (1, 1, 64, 64), blocks=2, width=64, ffn_width=64), f"{folder}/tiny.gguf"
        synthesize(shape, Path(tiny), GGMLQuantizationType.F16)
        async with serving(
            tiny, "--pflash", "on", "--prefill-drafter", tiny, "--max-ctx", "4096", **_RETURNS_MEMORY
        ) as server:
            for name, (make, size) in cases.items():
                await table.growth(server, f"{name}, served", CHAT, make, size)


async def check_counting(table: Table, model: str) -> None:
    cases: dict[str, tuple[Make, int]] = {"messages": (turns, 900), "tools": (tools, 100)}
    cases |= {f"bytes of {kind}": (partial(message_of, kind), 90_000) for kind in KINDS}
    async with serving(model, *_COMPRESSING, **_RETURNS_MEMORY) as server:
        for name, (make, size) in cases.items():
            await table.growth(server, f"{name}, counted", COUNT, make, size)
            await table.beside(server, f"{10 * size:,} {name}, counted", COUNT, [encoded(make(10 * size))])


async def check_refusing(table: Table, model: str) -> None:
    tool = {"type": "function", "function": {"name": "a"}}
    wide = {"name": "a", "arguments": json.dumps({"a": [[]] * 500_000})}
    too_much = {f"60 MB of {kind}": message_of(kind, 60 * MB) for kind in KINDS} | {
        "1.1 MB of digits": message_of("digits", 1_100_000),
        "70 MB": asking(CHAT, "a " * 35 * MB),
        "a million messages": {"messages": [{"role": "user", "content": "Hello."}] * 10**6},
        "100,000 messages": {"messages": [{"role": "user", "content": "1" * 20}] * 10**5},
        "500,000 tools": asking(CHAT, "Hello.") | {"tools": [tool] * 500_000},
        "240,000 images": {"messages": [{"role": "user", "content": [{"type": "image_url"}] * 240_000}]},
        "2 MB of arguments": {"messages": [{"role": "assistant", "tool_calls": [{"function": wide}]}]},
    }
    digits = one_piece("digits", 60 * MB)
    async with serving(model, *_COMPRESSING) as server:
        for name, body in too_much.items():
            await table.refusal(server, name, CHAT, data := encoded(body))
            await table.beside(server, f"{name}, refused", CHAT, [data])
        for route in ROUTES[1:]:
            await table.refusal(server, "60 MB of digits", route, encoded(asking(route, digits)))
        async with serving(
            model, "--prefill-upstream-base", server.url + "/v1", "--prefill-upstream-model", "any"
        ) as proxy:
            for route in ROUTES:
                await table.refusal(proxy, "60 MB of digits, proxy", route, encoded(asking(route, digits)))


async def check_images(table: Table, _: str) -> None:
    photo, largest = image_file(noise(2000)), image_file(Image.new("1", (8192, 8192)))
    bad = {
        "a PNG of 12 MB, cut short": showing(photo[:-100_000]),
        "a PNG of 67 million pixels, cut short": showing(image_file(Image.new("RGBA", (8192, 8192)))[:-1000]),
        "a JPEG labelled as a PNG": showing(image_file(noise(2000), "JPEG")),
        "12 MB of text labelled as a PNG": showing(one_piece("digits", 12 * MB).encode()),
        "a PNG of 900 million pixels": showing(image_file(Image.new("1", (30_000, 30_000)))),
        "an image of 40 MB": showing(photo + bytes(28 * MB)),
        "400 PNGs of 67 million pixels": showing(*[largest] * 400),
        "5,000 images": showing(*[image_file(noise(8))] * 5000),
    }
    growing: dict[str, tuple[Make, int]] = {
        "pixels": (lambda pixels: showing(image_file(noise(round(pixels**0.5)))), 1_000_000),
        "images": (lambda number: showing(*(image_file(noise(64)) for _ in range(number))), 40),
    }
    with tempfile.TemporaryDirectory() as folder:
        model, projector = Path(folder, "model.gguf"), Path(folder, "projector.gguf")
        synthesize(PRESETS["tiny-qwen35"], model, GGMLQuantizationType.Q8_0, image_tokens=True)
        synthesize_projector(PROJECTOR_PRESETS["tiny-qwen35-vision"], projector, GGMLQuantizationType.F16)
        async with serving(str(model), "--mmproj", str(projector)) as server:
            for name, body in bad.items():
                await table.refusal(server, name, "/v1/messages", data := encoded(body))
                await table.beside(server, f"{name}, refused", "/v1/messages", [data])
        async with serving(str(model), "--mmproj", str(projector), **_RETURNS_MEMORY) as server:
            for name, (make, size) in growing.items():
                await table.growth(server, f"{name}, counted", COUNT, make, size)


async def check_sharing(table: Table, model: str) -> None:
    async with serving(model, *_COMPRESSING) as server:
        for stage, lines, fields in (("scored", 1500, {}), ("prefilled", 350, {"model": "any:full"})):
            for number in (1, 4):
                bodies = [encoded(asking(CHAT, prose(lines) + "\nWhen?") | fields) for _ in range(number)]
                await table.beside(server, f"{number} x {lines:,} lines, {stage}", CHAT, bodies)


def main() -> int:
    parts = {"serving": check_serving, "counting": check_counting, "refusing": check_refusing, "sharing": check_sharing}
    parts["images"] = check_images
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct:q8_0")
    parser.add_argument("--only", choices=parts, action="append", help="run this part of the table")
    arguments, table = parser.parse_args(), Table()
    for name in arguments.only or parts:
        asyncio.run(parts[name](table, arguments.model))
    print(table.text)
    return int("FAIL" in table.text)


if __name__ == "__main__":
    sys.exit(main())
