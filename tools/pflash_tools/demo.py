"""`make demo`: one question about a long document, answered with and without PFlash."""

import asyncio
import sys
from pydoc_data.topics import topics

from luce_server.app import listening
from luce_server.assembly import open_service
from pflash.config.command_line import run_command
from pflash.config.resolve import resolve_settings
from pflash_tools.client import TimedReply, ask

TARGET = "hf:HuggingFaceTB/SmolLM2-360M-Instruct"
# Chapters of the Python Language Reference, which every Python carries for help().
CHAPTERS = ("truth", "assignment", "lambda", "exceptions", "integers", "del", "naming", "pass", "while", "break")
QUESTION = "Which exception is raised when a name is not found at all?"


async def answer(pflash: str, message: str) -> TimedReply:
    service = open_service(TARGET, resolve_settings({"enabled": pflash, "skip_park": "1", "port": "0"}))
    async with listening(service) as url:
        await ask(url, "Hello", max_tokens=1)  # maps the weights in
        return await ask(url, message, max_tokens=48)


def demonstrate() -> None:
    document = "\n".join(topics[chapter] for chapter in CHAPTERS)
    full, compressed = (asyncio.run(answer(pflash, f"{document}\n{QUESTION}")) for pflash in ("off", "on"))
    print(f"\nDocument: {len(CHAPTERS)} chapters of the Python Language Reference\nQuestion: {QUESTION}")
    for name, reply in (("Without PFlash", full), ("With PFlash", compressed)):
        kept, total = reply.usage["timings"]["effective_prompt_tokens"], reply.usage["prompt_tokens"]
        print(f"\n{name}: {kept:,} of {total:,} tokens kept, first token after {reply.first_token_seconds:.2f} s")
        print(f"  {' '.join(reply.text.split())}")
    print(
        f"\nWith PFlash, the first token came {full.first_token_seconds / compressed.first_token_seconds:.1f}x as fast."
    )


if __name__ == "__main__":
    sys.exit(run_command("demo", demonstrate))
