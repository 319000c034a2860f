"""Runs a model's chat template in a sandbox, with the helpers that published templates expect."""

import json
import re
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pflash.errors import ModelError, RequestError
from pflash.models.gguf_file import GgufFile
from pflash.models.vocabulary import Vocabulary
from pflash.prompt import gemma_turns
from pflash.prompt.chat import as_object, text_part
from pflash.prompt.dialect import EFFORTS, Dialect
from pflash.prompt.early_exits import with_early_exits
from pflash.prompt.settling import settle

_QUESTION = {"role": "user", "content": "sample_question"}


class Templated(Protocol):
    """A model, as far as its template needs it."""

    @property
    def file(self) -> GgufFile: ...
    @property
    def vocabulary(self) -> Vocabulary: ...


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
        self._template = environment.from_string(with_early_exits(environment.parse(source)))
        self._tokens = {"bos_token": vocabulary.text_of("bos"), "eos_token": vocabulary.text_of("eos")}
        self._tokens |= {f"{name}_token": vocabulary.tokens[token] for name, token in vocabulary.named.items()}
        self.opening = self._tokens["bos_token"] if vocabulary.adds_bos else ""
        self._latest_opening = "", ""
        self._wants_parts = False  # those of some vision models pass over content that is a string
        self._wants_parts = not self._shows([_QUESTION]) and self._shows([_in_parts(_QUESTION)])
        self.dialect = Dialect.of(source, self._run)

    @classmethod
    def of(cls, model: Templated, override: Path | None = None) -> "ChatTemplate":
        name = f"{override or model.file.path}: the chat template"
        try:
            source = _read(override) if override else model.file.get("tokenizer.chat_template", str, "")
            if not (source or override):
                raise model.file.error("there is no chat template; give one with --chat-template-file")
            template = cls(source, model.vocabulary)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"{name} cannot be read as Jinja, at line {error.lineno}: {error}") from None
        except (OSError, UnicodeError, SyntaxError, RecursionError) as error:
            raise ModelError(f"{name} cannot be read: {error}") from None
        if fault := template._fault():
            raise ModelError(f"{name} never shows the messages: {fault}")
        return template

    def render(
        self, messages: list[Any], tools: list[Any] | None, options: dict[str, Any], opens_reply: bool = True
    ) -> str:
        if (effort := options.get("reasoning_effort")) in EFFORTS:
            options = options | {"reasoning_effort": self.dialect.nearest_effort(effort) or effort}
        settled = [self._with_thinking(message) for message in settle(messages, tools, self.dialect)]
        if self.dialect.call_format == "gemma4":
            settled = gemma_turns.settled(settled, self.dialect.takes_results_as_field)
            return gemma_turns.mended(self._run(settled, gemma_turns.with_names_disguised(tools), options, opens_reply))
        text = self._run(settled, tools, options, opens_reply)
        is_forced = options.get("enable_thinking") is False and text[-64:].rstrip().endswith("<think>")
        return text + "</think>" if is_forced else text  # the template has no switch, and opens the reasoning anyway

    def render_parts(self, parts: list[dict[str, Any]]) -> str:
        """Of one user's message."""
        return self._run([{"role": "user", "content": parts}], None, {})

    def generation_prompt(self, options: dict[str, Any]) -> str:
        """What the template adds in order to open the reply, if that can be told. Most requests have the options of
        the one before."""
        if (latest := self._latest_opening)[0] != (key := repr(options)):
            latest = self._latest_opening = key, self._generation_prompt(options)
        return latest[1]

    def _generation_prompt(self, options: dict[str, Any]) -> str:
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
        given = {"documents": None, "add_generation_prompt": True} | self._tokens | options
        given |= {"messages": list(map(_in_parts, messages)) if self._wants_parts else messages, "tools": tools}
        try:
            text = self._template.render(given if opens_reply else given | {"add_generation_prompt": False})
        except Exception as error:  # a template is a program, and fails in any way on input that it did not expect
            raise RequestError(f"the model's chat template rejected the messages: {error}") from None
        return text if text.startswith(self.opening) else self.opening + text

    def _with_thinking(self, message: dict[str, Any]) -> dict[str, Any]:
        """Templates read reasoning under either name, so `transformers` gives them both."""
        is_refused = message["content"] and "tool_calls" in message and not self.dialect.thinks_beside_calls
        if "reasoning_content" not in message or is_refused:
            return message
        return message | {"thinking": message["reasoning_content"]}

    def _shows(self, messages: list[Any], /, **options: Any) -> bool:
        with suppress(RequestError):
            return _QUESTION["content"] in self._run(messages, None, options).lower()
        return False

    def _fault(self) -> str | None:
        """It may demand a system message, or variables that clients set."""
        if self._shows([_QUESTION]):
            return None
        unset = meta.find_undeclared_variables(self._template.environment.parse(self.source)) - self._tokens.keys()
        chats = ([_QUESTION], [{"role": "system", "content": "."}, _QUESTION])
        if any(self._shows(chat, **options) for chat, options in product(chats, ({}, dict.fromkeys(unset, 1)))):
            return None
        try:
            return f"a question becomes {self._run([_QUESTION], None, {})[:80]!r}. It must loop over `messages`"
        except RequestError as error:
            return str(error)


def _read(path: Path) -> str:
    """A file of Jinja, or the JSON in which `transformers` keeps it."""
    text = path.read_text(encoding="utf-8-sig")
    if (config := as_object(text)) is None:
        # Jinja drops two line ends after the last tag. Any further blank would become part of the reply's opening.
        return text.rstrip() if text.rstrip().endswith("%}") and not re.search(r"%}\n{0,2}\Z", text) else text
    return source if isinstance(source := config.get("chat_template"), str) else ""


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [text_part(text)]} if isinstance(text := message["content"], str) else message


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
