"""Conversations through the pipeline, with scores that a test can foresee."""

import json
import random
import re
from dataclasses import replace

import numpy as np

from pflash.compression.assets.head import HeadSpec
from pflash.compression.pipeline import Pipeline
from pflash.compression.selection.scores import Scores
from pflash.compression.views.room import Room
from pflash.errors import CompressionError
from pflash.models.tokenizer import shared_length
from pflash.prompt.chat import parse_chat
from pflash.prompt.prompt import Span
from pflash.runtime.cancellation import Cancellation
from pflash_tools.synth import CHAT_TEMPLATE
from support.judging import scripted_judgement
from support.prompts import as_released, by_default, renderer

NOTE = re.compile(r"\[Shortened by the server[^\]]*\]\n")
MARKER = re.compile(r"\[([^\[\]]*) omitted\]\n")
EDITING_TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read_file", "edit_file")]


def document(lines=300, word="item"):
    """Line n, counted from 1, holds the only `<word>n;`."""
    return "\n".join(f"this line tells of {word}{number}; and of no other" for number in range(1, lines + 1))


def wish(*words):
    return " ".join(f"find({word};)" for word in words) + "?"


class WishScorer:
    """Mass is even, but for the words that the chat's last wish names. Without a wish in the last turns, it is even."""

    spec = HeadSpec({}, True, preferred={"fallback_spread": None, "recall_floor": 1.25})

    def __init__(self):
        self.tokenizer, self.calls, self.fails = renderer().tokenizer, 0, False
        self.extras = lambda task: {}

    def score(self, task, cancellation):
        prompt, self.calls = task.prompt, self.calls + 1
        if self.fails:
            raise CompressionError("compress_failed", "as the test asked")
        text, starts = prompt.rendering.text, prompt.rendering.starts
        latest = text[starts[-3 if prompt.rendering.spans[-1].role == "tool" and len(starts) > 2 else -2] :]
        mass = np.linspace(1.001, 1, len(prompt))  # of equals, the earlier wins
        evidence = []
        for word in re.findall(rb"find\((.*?)\)", latest):
            for match in re.finditer(re.escape(word), text):
                mass[token := int(np.searchsorted(prompt.offsets, match.end() - 1, "right")) - 1] = len(prompt)
                evidence += [Span(token, token + 1)] * (text[match.start() - 5 : match.start()] != b"find(")
        return Scores(
            mass / mass.sum(), **{"evidence": tuple(evidence), "is_confident": bool(evidence)} | self.extras(task)
        )

    def forget(self):
        pass


class Talk:
    def __init__(
        self,
        context=10**6,
        flags=None,
        tools=None,
        profile=by_default,
        store=None,
        template=CHAT_TEMPLATE,
        **environment,
    ):
        flags = {"threshold": "1000", "keep_ratio": "0.2"} | (flags or {})
        flags = {name: value for name, value in flags.items() if value is not None}
        self.settings = profile(flags, **{"PFLASH_SELECT_CHUNK_SIZE": "64"} | environment)
        self.room, self.tools, self.scorer = Room(context, None), tools, WishScorer()
        self.pipeline = Pipeline(renderer(template), self.scorer, store, self._restorable, judge=self._judge)
        self.hints, self.judge = (None, None), scripted_judgement
        self.messages, self.prefilled, self.latest, self.images = [], [], None, {}

    def add(self, role, content, **fields):
        self.messages.append({"role": role, "content": content, **fields})
        return self

    def add_call(self, name, arguments, result, thought=""):
        call_id = f"call{len(self.messages)}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        self.add("assistant", thought, tool_calls=[{"id": call_id, "type": "function", "function": function}])
        return self.add("tool", result, tool_call_id=call_id)

    def ask(self, question):
        if self.latest:
            self.add("assistant", "Here is my answer.")
        return self.add("user", question).send()

    def call(self, *arguments, **options):
        return self.add_call(*arguments, **options).send()

    def send(self):
        """Returns the served text of the last message."""
        chat = replace(parse_chat(list(self.messages), self.tools), images=dict(self.images)).with_hints(*self.hints)
        self.latest = self.pipeline.prepare(chat, self.settings, self.room, Cancellation())
        self.prefilled.append(self.latest.served.prompt)
        return self.served(-1)

    def served(self, message):
        """None for a message that was removed."""
        places = self.latest.served.view.served_messages(self.latest.chat)
        texts = dict(zip(places, (served.text for served in self.latest.served.chat.messages), strict=True))
        return texts.get(message % len(self.latest.chat.messages))

    @property
    def report(self):
        return self.latest.report.get("unified") or self.latest.report["view"]

    @property
    def verdicts(self):
        return [entry["decision"] for entry in self.report["admission"]]

    @property
    def only_appended(self):
        before, now = self.prefilled[-2:]
        return shared_length(before.tokens, now.tokens) >= before.boundaries()[-1]

    def _judge(self, chat, embed):
        return self.judge(chat)

    def _restorable(self, tokens):
        ends = [(prompt.boundaries()[-1], shared_length(prompt.tokens, tokens)) for prompt in self.prefilled]
        return max((end for end, shared in ends if shared >= end), default=0)


def safeguarded_talk(context=10**6, flags=None, **options):
    """With the settings that users have, and the scripted judge."""
    return Talk(context, {"keep_ratio": None} | (flags or {}), profile=as_released, **options)


def tokens_in(text):
    return len(renderer().tokenizer.encode(text)[0])


def numbered(text, layout="{:6}\t{}"):
    return "\n".join(layout.format(number, line) for number, line in enumerate(text.split("\n"), 1))


def scripted_agent(send, turns=60, lines=120):
    """Reads, edits and asks at random. Every line of a file names the file's version. Yields the versions."""
    choose, versions = random.Random(0), dict.fromkeys("abc", 0)
    for turn in range(turns):
        file = choose.choice("abc")
        path, step = {"path": f"{file}.py"}, "read" if turn < 3 else choose.choice(["read", "edit", "ask", "ask"])
        if step == "read":
            send(("read_file", path, numbered(document(lines, f"{file}_v{versions[file]}_"))))
        elif step == "edit":
            versions[file] += 1
            send(("edit_file", path, "ok"))
        else:
            send(f"find(_{choose.randrange(3, lines)};)?")
        yield versions


def recalled_versions(text):
    return [(file, int(number)) for file, number in re.findall(r"of ([abc])_v(\d+)_", text.partition("[Recalled")[2])]
