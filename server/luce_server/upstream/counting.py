"""Counts what is forwarded. Our template may hide parts of a history that the upstream's shows."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jinja2

from luce_server.launch import Launch
from pflash.errors import RequestError
from pflash.models.vocabulary import Vocabulary
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate

log = logging.getLogger(__name__)

_PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "shown_0"}}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "shown_1", "parameters": {"properties": {}}}}]
_HISTORY = [
    {"role": "system", "content": "shown_2"},
    {"role": "user", "content": "shown_3"},
    {"role": "assistant", "content": "shown_4", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "shown_5"},
    {"role": "assistant", "content": "shown_6"},
    {"role": "user", "content": "shown_7"},
]
_SHOWN = [f"shown_{number}" for number in range(8)]


class CountingTemplate(ChatTemplate):
    """It shows everything, and leaves it to the upstream to refuse a history."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        super().__init__(source, vocabulary)
        self._plain = ChatTemplate(_PLAIN, vocabulary)
        if not self._shows_everything():
            self.dialect = replace(self.dialect, shows_tools=False)  # calls and results then become text
        self._is_used = self._shows_everything()

    def render(
        self, messages: list[Any], tools: list[Any] | None, options: dict[str, Any], opens_reply: bool = True
    ) -> str:
        shown = [_with_reasoning_as_text(message) for message in messages]
        if self._is_used:
            with suppress(RequestError):
                return super().render(shown, tools, options, opens_reply)
        return self._plain.render(shown, tools, options, opens_reply)

    def _shows_everything(self) -> bool:
        with suppress(RequestError):
            text = super().render(_HISTORY, _TOOLS, {})
            return all(word in text for word in _SHOWN)
        return False


def counting_renderer(launch: Launch) -> tuple[Renderer, tuple[str, ...]]:
    """With MODEL's tokenizer and template, or else the drafter's. Also gives the efforts of the upstream's template."""
    wording, override = launch.wording, launch.settings.chat_template_file
    tokenizer = (wording and wording.tokenizer) or launch.model.tokenizer
    source = ChatTemplate.of(launch.model, override).source if override else wording and wording.template
    if source:
        try:
            template = CountingTemplate(source, tokenizer.vocabulary)
            return Renderer(template, tokenizer), template.dialect.efforts
        except jinja2.TemplateError as error:
            log.warning("MODEL's chat template cannot be read, so token counts are estimates: %s", error)
    source = launch.model.file.get("tokenizer.chat_template", str, "") or _PLAIN
    return Renderer(CountingTemplate(source, tokenizer.vocabulary), tokenizer), ()


def _with_reasoning_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Templates drop old reasoning, whether it has a field of its own or stands before a closing tag."""
    if message["role"] != "assistant":
        return message
    reasoning = [text for name in ("reasoning_content", "thinking") if isinstance(text := message.get(name), str)]
    text = "\n".join(filter(None, [*reasoning, message["content"]])).replace("</think>", "</ think>")
    hidden = ("reasoning_content", "reasoning", "thinking")
    return {name: value for name, value in message.items() if name not in hidden} | {"content": text}
