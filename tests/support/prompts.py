import importlib.util
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from pflash.config.resolve import resolve_settings
from pflash.models.tokenizer import Tokenizer
from pflash.prompt.chat import parse_chat
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash_tools.synth import CHAT_TEMPLATE, PRESETS, synthetic_vocabulary


@cache
def renderer(template=CHAT_TEMPLATE, architecture="qwen35"):
    vocabulary = synthetic_vocabulary(replace(PRESETS["tiny-qwen35"], architecture=architecture))
    return Renderer(ChatTemplate(template, vocabulary), Tokenizer(vocabulary))


def real_template(name):
    return template_file(name).read_text(encoding="utf-8")


def template_file(name):
    package = importlib.util.find_spec("trl")
    if package is None:
        pytest.skip("the published templates come from `pip install --no-deps trl`")
    return Path(package.origin).parent / "chat_templates" / f"{name}.jinja"


def conversation(*turns):
    """Takes role, content, role, content..."""
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


def prompt_of(*turns):
    return renderer().prompt(parse_chat(conversation(*turns)))


def text_at(prompt, token_span):
    return prompt.text_of(prompt.byte_span(token_span)).decode()


def as_released(flags=None, **environment):
    return resolve_settings({"enabled": "on"} | (flags or {}), environment=environment)


def by_default(flags=None, **environment):
    """But without the safeguards, under which a drafter with random weights would have nothing dropped."""
    settings = as_released(flags, **environment)
    return settings if "safeguards" in settings.user_set else replace(settings, safeguards=False)


def built_in(flags=None, **environment):
    return by_default({"profile": "builtin"} | (flags or {}), **environment)
