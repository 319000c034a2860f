"""What a 1920x1080 screenshot adds to the first token, beyond the prefill of its tokens: a client's time with it, less
that with as many tokens of text. It starts luce_server with the arguments that it is given."""

import argparse
import asyncio
import base64
import io
import json
import random
import string
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from load import CHAT, serving
from PIL import Image, ImageDraw

_ROUNDS = 7  # the first is not counted


def screenshot(seed: int, kind: str) -> str:
    """An editor with two panes of code, and a picture. As a data URL."""
    picture, lines = Image.new("RGB", (1920, 1080), (30, 30, 30)), Path(__file__).read_text().splitlines()
    pen, seeded = ImageDraw.Draw(picture), random.Random(seed)
    for row in range(140):
        pen.text((10 + 960 * (row // 70), 15 * (row % 70)), seeded.choice(lines), (220, 200, 150), font_size=14)
    picture.paste(Image.effect_mandelbrot((600, 400), (-2, -1, 1, 1), 100), (1300, 600))
    picture.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


async def first_token(session: aiohttp.ClientSession, url: str, content: Any) -> tuple[float, dict[str, Any]]:
    """In milliseconds, with the reply's usage."""
    data = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
    await asyncio.sleep(0.05)  # the server tidies up after a reply
    began = time.perf_counter()
    async with session.post(url + CHAT, data=data) as response:
        reply = await response.json()
    if "usage" not in reply:
        sys.exit(str(reply))
    return 1000 * (time.perf_counter() - began), reply["usage"]


async def measure(arguments: list[str]) -> None:
    flags = ("--catch-up", "off", "--prefix-cache-slots", "0")
    async with serving(*arguments, *flags) as server, aiohttp.ClientSession() as session:
        print("| File | Tokens | With the image | With text | Added | Of that, on the host |\n" + "|---" * 6 + "|")
        frame = (await first_token(session, server.url, "7"))[1]["prompt_tokens"] - 1
        for kind in ("png", "jpeg"):
            times = []
            for seed in range(_ROUNDS):
                parts = [{"type": "image_url", "image_url": {"url": screenshot(seed, kind)}}]
                with_image, usage = await first_token(session, server.url, parts)
                # Varied, as a card at its power limit multiplies rows that are all alike faster than an image's.
                digits = random.Random(seed).choices(string.digits, k=usage["prompt_tokens"] - frame)
                with_text, plain = await first_token(session, server.url, "".join(digits))
                if plain["prompt_tokens"] != usage["prompt_tokens"]:
                    sys.exit("this tokenizer does not give each digit a token")
                early = [it["timings"]["ttft_ms"] - it["timings"]["prefill_ms"] for it in (usage, plain)]
                times.append((with_image, with_text, with_image - with_text, early[0] - early[1]))
            medians = " | ".join(f"{median(column):.0f} ms" for column in zip(*times[1:], strict=True))
            print(f"| {kind.upper()} | {usage['prompt_tokens']:,} | {medians} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s MODEL [--mmproj FILE] [other flags]")
    asyncio.run(measure(parser.parse_known_args()[1]))
