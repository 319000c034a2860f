"""Times all of compression on real prose and real code, from cold caches, and says where the time goes.

The request is taken for a lookup, as in `pflash bench`, and its last line for the one question, so the models may have
random weights. A stage's time is that of the request's own thread: work that overlaps on another is not in it, and
waiting for the device is.
"""

import argparse
import pydoc_data.topics
import signal
import statistics
import sys
import sysconfig
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np

import pflash
from luce_server.assembly import open_service
from luce_server.service import SWITCH_SECONDS
from pflash.compression.scoring.inquiry import Inquiry
from pflash.compression.views.room import Room
from pflash.config.command_line import add_server_flags, given_flags
from pflash.config.resolve import resolve_settings
from pflash.prompt.chat import parse_chat
from pflash.prompt.prompt import Span
from pflash.runtime.cancellation import Cancellation
from pflash.runtime.memory import tune_memory
from pflash_tools.bench_lookups import lookup_pipeline
from pflash_tools.evaluation.suite.cases import materials

PACKAGE = f"{Path(pflash.__file__).parent}/"
COPIES = count(1)
PROSE = ("faq-whole.en.txt", "history-whole.en.txt", "articles.txt", "story.txt", "meeting-1.txt", "meeting-2.txt")
# A sample goes to the first stage that has a file on its stack.
STAGES = {
    "judge": ("judging/",),
    "waiting for the encoder": ("side_job.py",),
    "waiting for the survey": ("kinds.py:survey",),
    "closure, and waiting for its reading": ("asked_for.py:",),
    "encoder, for the questions": ("embedder.py",),
    "tokenising for the drafter": ("meter.py:for_drafter",),
    "rendering and tokenising the view": ("scene.py:serve",),
    "rendering and tokenising the request": ("renderer.py:", "prompt.py:encode", "quoting.py"),
    "drafter, passes": ("windows.py", "whole_prompt.py", "head_scorer.py:_read"),
    "drafter, attention mass": ("window_mass", "head_scorer.py:_attention"),
    "fusion": ("scorer.py",),
    "material": ("material/",),
    "paging and the rest": ("",),
}


def texts():
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    prose = [*(materials()[name].text for name in PROSE), *dict.fromkeys(pydoc_data.topics.topics.values())]
    yield "prose", "\n\n".join(prose), "Who led the project after Ian Murdock?"
    code = (f"{path.name}\n```python\n{path.read_text('utf-8')}```" for path in library[:80])
    yield "code", "\n\n".join(code), "Which function checks whether an option's prefix is ambiguous?"


class Sampler:
    """A signal that comes during a native call is handled right after it, so each sample weighs the time since the
    last."""

    def __init__(self):
        self.seconds, self._last = Counter(), 0.0

    def __enter__(self):
        self._last = time.perf_counter()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)

    def __exit__(self, *_):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _sample(self, _, frame):
        now, stack = time.perf_counter(), []
        seconds, self._last = now - self._last, now
        while frame:
            stack.append((frame.f_code.co_filename, frame.f_code.co_name))
            frame = frame.f_back
        self.seconds[tuple(stack)] += seconds

    def by_stage(self):
        stages = {stage: Counter() for stage in STAGES}
        for stack, seconds in self.seconds.items():
            own = [f"{file}:{name}" for file, name in stack if PACKAGE in file] or ["/the benchmark"]
            stage = next(stage for stage, marks in STAGES.items() if any(it in "\n".join(own) for it in marks))
            stages[stage][own[0].rpartition("/")[2]] += seconds
        return stages


def with_a_sure_probe(inquiry, task, session, boundaries, logits, construct=Inquiry.__init__):
    """On random weights the request probe takes many pasted sentences for questions, and each would be ranked for."""
    prompt, logits = task.prompt, np.full_like(logits, -8)
    content = prompt.rendering.spans[-1].content
    logits[slice(*prompt.token_span(Span(prompt.rendering.text.rfind(b"\n", *content) + 1, content.end)))] = 8
    construct(inquiry, task, session, boundaries, logits)


def measure(service, pipeline, text):
    """No text is sent twice, so nothing that was worked out for one can serve again."""
    service.forget()
    chat = parse_chat([{"role": "user", "content": f"Copy {next(COPIES)}\n\n{text}"}])
    return pipeline.prepare(chat, service.settings, Room(service.context, 64), Cancellation())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--tokens", type=int, default=120_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--switch-seconds", type=float, default=SWITCH_SECONDS, help="between Python's threads")
    add_server_flags(parser, "TARGET", ["compression", "memory and speed"])
    arguments, made = parser.parse_args(), []
    settings = resolve_settings({"enabled": "on", "catch_up": "off"} | given_flags(arguments))
    service = open_service(arguments.target, settings, lambda *parts: made.append(lookup_pipeline(*parts)) or made[0])
    sys.setswitchinterval(arguments.switch_seconds)  # as a server does, like the next line
    tune_memory()
    Inquiry.__init__ = with_a_sure_probe
    print(service.devices["drafter"].backend.description)
    for name, text, question in texts():
        offsets = service.renderer.tokenizer.encode(text)[1]
        material = text.encode()[: offsets[min(arguments.tokens, len(offsets) - 1)]].decode(errors="ignore")
        closing = "\n```" * (material.count("\n```") % 2) * (name == "code")
        content = f"{material}{closing}\n\n{question}"
        prepared = measure(service, made[0], content)  # loads the kernels
        if prepared.report.get("lowered_to_fit"):
            parser.error(f"a context of {service.context} tokens cannot hold the view, so it would be made twice")
        times, wholes = [], []
        for _ in range(arguments.runs):
            started = time.perf_counter()
            times.append(measure(service, made[0], content).report["compress_ms"])
            wholes.append(1000 * (time.perf_counter() - started))
        print(
            f"\n{name}: {len(material)} characters, {prepared.raw_tokens} tokens, {len(prepared.served.prompt)} served"
        )
        print(f"compression: median {statistics.median(times):.0f} ms, from {min(times):.0f} to {max(times):.0f}")
        print(f"with rendering and tokenising the request: median {statistics.median(wholes):.0f} ms")
        sampler = Sampler()
        for _ in range(arguments.runs):
            with sampler:
                measure(service, made[0], content)
        for stage, parts in sampler.by_stage().items():
            milliseconds = {part: 1000 * seconds / arguments.runs for part, seconds in parts.most_common()}
            most = ", ".join(f"{part} {each:.0f}" for part, each in list(milliseconds.items())[:5] if each >= 1)
            print(f"{sum(milliseconds.values()):7.1f} ms  {stage}{': ' * bool(most)}{most}")


if __name__ == "__main__":
    main()
