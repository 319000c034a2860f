"""The body of Anthropic's Messages, in the chat form."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from luce_server.exchange import Request
from luce_server.protocols.attachments import TEXT_AS_PARTS, attachment
from luce_server.protocols.fields import Effort, Fields, Format, Items, Name, SharedFields, function_call, function_tool
from luce_server.protocols.protocol import Json
from pflash.errors import RequestError
from pflash.prompt.chat import text_part
from pflash.replies.grammar import ReplyShape


class _Source(Fields):
    type: str = ""
    media_type: str = ""
    data: str = ""
    url: str | None = None
    content: "_Parts | None" = None


class _Part(Fields):
    type: str
    text: str = ""
    title: str | None = None
    context: str | None = None
    source: _Source | str | None = None
    content: "_Parts | Json | None" = None

    def as_parts(self) -> list[Json]:
        if self.type == "text":
            return [text_part(self.text)]
        if self.type not in ("image", "document", "search_result", "compaction"):
            return [{"type": self.type}]
        labels = [text_part(label) for label in (self.title, self.source, self.context) if isinstance(label, str)]
        source = self.source if isinstance(self.source, _Source) else _Source()
        if source.type == "text":
            return [*labels, text_part(source.data)]
        if isinstance(inner := self.content or source.content, list):
            return labels + _flat(inner)
        url = source.url or f"data:{source.media_type};base64,{source.data}"
        if self.type == "image":
            return [attachment("image_url", url=url)]
        context = [text_part(self.context)] if self.context else []
        return [*context, attachment("file", filename=self.title, file_data=url)]


_Parts = Annotated[Items[_Part], TEXT_AS_PARTS]


def _flat(parts: list[_Part]) -> list[Json]:
    return [inner for part in parts for inner in part.as_parts()]


class _Tool(Fields):
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # hosted tools have none
    strict: bool | None = None


class _ToolChange(Fields):
    name: str = ""
    definition: _Tool | None = None


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class _Block(_Part):
    tool: _ToolChange | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    is_error: bool | None = None


class _InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], TEXT_AS_PARTS]
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _OutputConfig | None = None

    def in_chat_form(self) -> Iterator[Json]:
        """Tool results come ahead of the turn's text."""
        message: Json = {"role": self.role, "content": []}
        for block in self.content:
            if block.type == "tool_result":
                parts = _flat(block.content) if isinstance(block.content, list) else []
                failed = [text_part("[The call failed.]")] if block.is_error else []
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": failed + parts}
            elif block.type == "tool_use":
                message.setdefault("tool_calls", []).append(function_call(block.id, block.name, block.input or {}))
            elif block.type == "thinking":
                message.setdefault("thinking_blocks", []).append(block.thinking)
            elif block.type not in ("redacted_thinking", "tool_addition", "tool_removal"):
                message["content"] += block.as_parts()
        if message["content"] or not (self.role == "system" or any(it.type == "tool_result" for it in self.content)):
            yield message


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Edit(Fields):
    type: str


class _ContextManagement(Fields):
    edits: Items[_Edit] | None = None


class MessagesBody(SharedFields):
    messages: Items[_InputMessage]
    system: _Parts | None = None
    tools: Items[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None
    context_management: _ContextManagement | None = None

    def request(self, request_id: str) -> Request:
        if not self.messages:
            raise RequestError("messages must be a list with at least one message")
        # Clearing old results and reasoning is what compression does. A summary is a reply of another kind.
        for edit in (self.context_management and self.context_management.edits) or ():
            if not edit.type.startswith("clear_"):
                raise RequestError(f"context_management's {edit.type[:40]} is not supported by this version")
        newest = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        system = [text_part(part.text) for part in self.system or () if part.text]
        turns: list[Json] = [{"role": "system", "content": system}] if system else []
        for index, message in enumerate(self.messages):
            if message.clear_at != "next_user_message" or index >= newest:
                turns += message.in_chat_form()
        tools = [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self._offered_tools()
            if tool.name and tool.input_schema is not None
        ]
        configs = (*(message.output_config for message in reversed(self.messages)), self.output_config)
        effort = next((config.effort for config in configs if config and config.effort), None)
        return self.to_request(
            request_id,
            turns,
            tools,
            effort,
            continues=True,
            shape=self._shape(),
            may_end_at_context=True,
            checks_image_types=True,
        )

    def _offered_tools(self) -> list[_Tool]:
        """A system message may add a tool, or withdraw one."""
        tools, is_offered = {tool.name: tool for tool in self.tools or ()}, dict[str | None, bool]()
        for block in (block for message in self.messages for block in message.content):
            if change := block.tool:
                tools |= {change.definition.name: change.definition} if change.definition else {}
                is_offered[change.definition.name if change.definition else change.name] = block.type != "tool_removal"
        return [tool for name, tool in tools.items() if is_offered.get(name, True)]

    def _shape(self) -> ReplyShape:
        given = (self.output_config and self.output_config.format) or self.output_format
        choice, schema = self.tool_choice or _ToolChoice(type="auto"), given.as_schema() if given else None
        if choice.type == "tool":
            return ReplyShape("required", (choice.name,), False, schema)
        return ReplyShape(
            "required" if choice.type == "any" else choice.type, None, not choice.disable_parallel_tool_use, schema
        )
