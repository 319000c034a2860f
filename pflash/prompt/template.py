"""Runs a model's chat template in a sandbox, with the helpers that published templates expect."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pflash.errors import ModelError, RequestError
from pflash.models.model_file import ModelFile
from pflash.models.vocabulary import Vocabulary
from pflash.prompt.dialect import Dialect
from pflash.prompt.settling import settle


class _Generation(Extension):
    """`{% generation %}` marks what the model wrote, for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
        }
        self.source = source
        self._template = environment.from_string(source)
        self._tokens = {"bos_token": vocabulary.text_of("bos"), "eos_token": vocabulary.text_of("eos")}
        self.opening = self._tokens["bos_token"] if vocabulary.adds_bos else ""
        self.dialect = Dialect.of(source, self._run)

    @classmethod
    def of(cls, model: ModelFile, override: Path | None = None) -> "ChatTemplate":
        try:
            source = (
                override.read_text(encoding="utf-8-sig")
                if override
                else model.file.get("tokenizer.chat_template", str, "")
            )
            if not source:
                raise model.file.error("there is no chat template; give one with --chat-template-file")
            return cls(source, model.vocabulary)
        except (jinja2.TemplateError, OSError, UnicodeError) as error:
            raise ModelError(f"{override or model.file.path}: the chat template cannot be read: {error}") from None

    def render(
        self, messages: list[Any], tools: list[Any] | None, options: dict[str, Any], opens_reply: bool = True
    ) -> str:
        return self._run(settle(messages, tools, self.dialect), tools, options, opens_reply)

    def generation_prompt(self, options: dict[str, Any]) -> str:
        """What the template adds in order to open the reply, if that can be told."""
        try:
            closed, opened = (
                self.render([{"role": "user", "content": "."}], None, options, on) for on in (False, True)
            )
        except RequestError:
            return ""
        return opened[len(closed) :] if opened.startswith(closed) else ""

    def _run(
        self, messages: list[Any], tools: list[Any] | None, options: dict[str, Any], opens_reply: bool = True
    ) -> str:
        fixed = {"messages": messages, "tools": tools}
        fixed["add_generation_prompt"] = opens_reply and options.get("add_generation_prompt", True)
        try:
            text = self._template.render(options | self._tokens | fixed)
        except Exception as error:  # a template is a program, and fails in any way on input that it did not expect
            raise RequestError(f"the model's chat template rejected the messages: {error}") from None
        return text if text.startswith(self.opening) else self.opening + text


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
