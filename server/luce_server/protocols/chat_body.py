"""The body of OpenAI's Chat Completions."""

from typing import Any, ClassVar, Literal

from luce_server.protocols.fields import Fields, Format, Items, Name, SharedFields
from pflash.errors import RequestError
from pflash.replies.grammar import ReplyShape


class _Function(Fields):
    name: Name
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _ToolChoice(Fields):
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class ChatBody(SharedFields):
    relays_forms: ClassVar[bool] = True

    messages: list[Any]
    tools: Items[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None

    def shape(self) -> ReplyShape:
        choice, schema = self.tool_choice or "auto", self.response_format.as_schema() if self.response_format else None
        parallel = self.parallel_tool_calls is not False
        if isinstance(choice, str):
            return ReplyShape(choice, None, parallel, schema)
        if choice.function:
            return ReplyShape("required", (choice.function.name,), False, schema)
        if allowed := choice.allowed_tools:
            return ReplyShape(allowed.mode, tuple(tool.function.name for tool in allowed.tools), parallel, schema)
        raise RequestError("tool_choice must name a function")
