"""CPU time and peak memory of views, for histories of N and of 10 N messages. No model runs: scores are random.

python benchmarks/long_histories.py [--count 50]
"""

import argparse
import json
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from pflash.compression.assets.head import HeadSpec
from pflash.compression.pipeline import Pipeline
from pflash.compression.scoring.inquiry import Task
from pflash.compression.selection.scores import Scores
from pflash.compression.views.room import Room
from pflash.config.resolve import resolve_settings
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.cancellation import Cancellation
from pflash_tools.synth import CHAT_TEMPLATE, PRESETS, synthetic_vocabulary

Messages = list[dict[str, Any]]
QUESTION = {"role": "user", "content": "Which one is it?"}


class RandomScores:
    spec = HeadSpec({}, True, preferred={"recall_floor": 1.25})

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def score(self, task: Task, cancellation: Cancellation) -> Scores:
        mass = np.repeat(np.random.default_rng(0).exponential(size=len(task.prompt) // 50 + 1), 50)[: len(task.prompt)]
        return Scores(mass / mass.sum())

    def forget(self) -> None:
        """There are no sessions."""


def step(number: int, tool: str, result: str) -> Messages:
    function = {"name": tool, "arguments": json.dumps({"path": f"file{number}.py"})}
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": str(number), "function": function}]}
    return [call, {"role": "tool", "tool_call_id": str(number), "content": result}]


def read(number: int) -> Messages:
    lines = (f"{line:4}\tvalue_{number:04}_{line} = compute({line})" for line in range(1, 46))
    return step(number, "read_file", "\n".join(lines))


def turn(number: int) -> Messages:
    return [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": f"Item {number:04} is red."}]


KINDS: dict[str, tuple[Callable[[int], Messages], int, int]] = {  # with a multiple of the count, and the context
    "45-line reads": (read, 1, 10**6),
    "45-line reads, full context": (read, 1, 16384),
    "one-line turns, full context": (turn, 5, 4096),
    "tiny edits, full context": (lambda number: step(number, "edit_file", "ok"), 5, 4096),
}


def measure(exchange: Callable[[int], Messages], count: int, context: int, traced: bool) -> list[float]:
    """Of a cold history and of the turn after it: seconds or, if `traced`, megabytes."""
    vocabulary = synthetic_vocabulary(PRESETS["tiny-qwen35"])
    renderer = Renderer(ChatTemplate(CHAT_TEMPLATE, vocabulary), Tokenizer(vocabulary))
    pipeline, settings = Pipeline(renderer, RandomScores(renderer.tokenizer)), resolve_settings({"enabled": "on"})
    cold = [QUESTION, *(message for number in range(count) for message in exchange(number))]
    figures = []
    for messages in (cold, cold + exchange(count)):
        if traced:
            tracemalloc.start()
        started = time.process_time()
        pipeline.prepare(parse_chat(messages), settings, Room(context, None), Cancellation())
        figures.append(tracemalloc.get_traced_memory()[1] / 1e6 if traced else time.process_time() - started)
        tracemalloc.stop()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument("--memory", action="store_true", help="report megabytes in place of seconds")
    arguments = parser.parse_args()
    for name, (exchange, multiple, context) in KINDS.items():
        count = multiple * arguments.count
        runs = [
            [measure(exchange, count * n, context, arguments.memory) for n in (1, 10)] for _ in range(arguments.runs)
        ]
        small, large = np.median(runs, axis=0)
        for when, few, many in zip(("cold", "next turn"), small, large, strict=True):
            print(f"{name}, {when}: {few:.3f} at {count}, {many:.3f} at {10 * count}, {many / few:.1f}x")


if __name__ == "__main__":
    main()
