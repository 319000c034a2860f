"""The body of Anthropic's Messages, in the chat form."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from luce_server.exchange import Request
from luce_server.protocols.attachments import TEXT_AS_PARTS, text_part, without_attachments
from luce_server.protocols.fields import Effort, Fields, Format, Name, SharedFields, function_call, function_tool
from luce_server.protocols.protocol import Json
from pflash.errors import RequestError
from pflash.replies.grammar import ReplyShape

# Claude Code changes this line with every request, which would defeat the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.M)


class _Part(Fields):
    type: str
    text: str = ""
    source: Any = None

    def as_part(self) -> Json:
        source = self.source if self.type == "document" and isinstance(self.source, dict) else {}
        if source.get("type") == "text" and isinstance(source.get("data"), str):
            return text_part(source["data"])
        return text_part(self.text) if self.type == "text" else {"type": self.type}


class _Block(_Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    is_error: bool | None = None
    content: Annotated[list[_Part], TEXT_AS_PARTS] | dict[str, Any] | None = None


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], TEXT_AS_PARTS]

    def in_chat_form(self) -> Iterator[Json]:
        """Tool results come ahead of the turn's text."""
        message: Json = {"role": self.role, "content": []}
        for block in self.content:
            if block.type == "tool_result":
                parts = [part.as_part() for part in block.content] if isinstance(block.content, list) else []
                failed = [text_part("[The call failed.]")] if block.is_error else []
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": failed + parts}
            elif block.type == "tool_use":
                message.setdefault("tool_calls", []).append(function_call(block.id, block.name, block.input or {}))
            elif block.type == "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
            elif block.type != "redacted_thinking":
                message["content"].append(block.as_part())
        if message["content"] or not any(block.type == "tool_result" for block in self.content):
            yield message


class _Tool(Fields):
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # hosted tools have none


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(SharedFields):
    messages: list[_Message]
    system: Annotated[list[_Part], TEXT_AS_PARTS] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None

    def request(self, request_id: str) -> Request:
        if not self.messages:
            raise RequestError("messages must be a list with at least one message")
        messages, last, shape, reply_start = self.messages, self.messages[-1], self._shape(), ""
        if len(messages) > 1 and last.role == "assistant" and all(block.type == "text" for block in last.content):
            messages, reply_start = messages[:-1], "".join(block.text for block in last.content)
        if reply_start and (shape.schema is not None or shape.calls == "required"):
            raise RequestError(
                "a final assistant message cannot be continued under an output format or a forced tool call"
            )

        system = [text_part(text) for part in self.system or () if (text := _BILLING_LINE.sub("", part.text))]
        turns = [{"role": "system", "content": system}] if system else []
        turns += without_attachments([turn for message in messages for turn in message.in_chat_form()])
        own = (tool for tool in self.tools or () if tool.input_schema is not None)
        tools = [function_tool(tool.name, tool.description, tool.input_schema) for tool in own if tool.name]
        effort = self.output_config.effort if self.output_config else None
        return self.to_request(
            request_id, turns, tools, effort, shape=shape, reply_start=reply_start, may_end_at_context=True
        )

    def _shape(self) -> ReplyShape:
        given = (self.output_config and self.output_config.format) or self.output_format
        choice, schema = self.tool_choice or _ToolChoice(type="auto"), given.as_schema() if given else None
        if choice.type == "tool":
            return ReplyShape("required", (choice.name,), False, schema)
        return ReplyShape(
            "required" if choice.type == "any" else choice.type, None, not choice.disable_parallel_tool_use, schema
        )
