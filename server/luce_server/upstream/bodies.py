"""A Request as the body that an upstream takes, in OpenAI's forms."""

import re
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from luce_server.exchange import Request, Thinking
from luce_server.failures import Failure
from luce_server.protocols.other_fields import FORMS, asked_for
from luce_server.upstream import attachments, ollama
from luce_server.upstream.catalog import Model
from luce_server.upstream.connection import Json
from pflash.config.settings import Settings
from pflash.prompt.chat import Chat, Message, as_json
from pflash.prompt.dialect import EFFORTS, Dialect
from pflash.prompt.settling import settle

# An upstream may refuse these of one request and not of the next.
PASSING = ATTACHMENTS, OLD_ATTACHMENTS, LIMIT = "attachments", "the attachments of earlier turns", "max_tokens"

_LLAMA_NAMES = {"repetition_penalty": "repeat_penalty", "rep_window": "repeat_last_n"}  # Ollama's too
_BUDGET_FIELDS = {"llama-server": "thinking_budget_tokens", "vllm": "thinking_token_budget"}
_CARRIED = {"suffix", "response_format", "tools"}  # of FORMS, those whose replies our events can carry
_EFFORT_WORDS = re.compile(r"effort|reasoning value|think value|support thinking", re.I)
_ATTACHMENT_WORDS = re.compile(r"image|audio|video|multi-?modal|\bvision|content\[\]\.type|part type", re.I)
_COUNT_WORDS = re.compile(r"at most [1-9]|too many|more than|exceed", re.I)


def is_relayed(request: Request) -> bool:
    return bool(set(asked_for(FORMS, request.unknown_fields)) - _CARRIED) or "prompt" in request.unknown_fields


@dataclass(frozen=True)
class Forwarding:
    """One request on its way. What we add for some engines is left out again if this one says that it refuses it."""

    request: Request
    served: Chat
    tokens: int  # of the served chat, by our count
    context: int
    model: Model
    efforts: tuple[str, ...]  # those that its template takes, if we know
    settings: Settings

    def body(self, refused: Set[str]) -> Json:
        request = self.request
        streams = request.streams or not is_relayed(request)
        body = {**request.unknown_fields, **self._sampling()}
        body |= {"model": self.model.name, "max_tokens": self._limit(refused), "stop": list(request.stops) or None}
        body |= {"ignore_eos": request.ignore_eos or None, "stream": streams}
        body |= {"stream_options": {"include_usage": True} if streams else None}
        if request.verbatim:
            body = {"prompt": self.served.messages[0].text} | body | {"logprobs": request.logprobs}
        else:
            body |= self._conversation(refused) | self._shape() | self._thinking(refused)
            body |= {} if request.logprobs is None else {"logprobs": True, "top_logprobs": request.logprobs}
        return {key: value for key, value in body.items() if value is not None}

    def blame(self, failure: Failure, body: Json, refused: Set[str]) -> str | None:
        """What else to leave out, if the failure is about something that the request can do without."""
        if failure.status not in (400, 422, 500):  # llama-server gives a template's refusal as a 500
            return None
        served = self.served.messages
        old = [OLD_ATTACHMENTS] * (ATTACHMENTS not in refused and attachments.count_old(served) > 0)
        if failure.overflow:
            suspects = [LIMIT] * (self._may_lift_limit and LIMIT in body) + old
            return next((name for name in suspects if name not in refused), None)
        own = ["chat_template_kwargs"] * (not self.request.chat.template_options)
        suspects = [name for name in (*_BUDGET_FIELDS.values(), "reasoning_content", *own) if name in failure.message]
        suspects += [body.get("reasoning_effort", "")] * bool(_EFFORT_WORDS.search(failure.message))
        if any(message.attachments for message in served) and _ATTACHMENT_WORDS.search(failure.message):
            suspects += [*old, ATTACHMENTS] if _COUNT_WORDS.search(failure.message) else [ATTACHMENTS]
        return next((name for name in suspects if name and name not in refused), None)

    @property
    def _may_lift_limit(self) -> bool:
        return self.request.may_end_at_context or not self.request.max_tokens

    @property
    def _surplus(self) -> int:
        return attachments.count_surplus(self.served.messages, self.tokens, self.context)

    def _limit(self, refused: Set[str]) -> int | None:
        limit = self.request.max_tokens or self.settings.default_max_tokens
        room = self.context - self.tokens
        if not self._may_lift_limit or (limit <= room and LIMIT not in refused):
            return limit
        # Only the upstream can count what is left exactly, but at /completions no limit means 16 tokens.
        return max(1, min(limit, room) // (2 if LIMIT in refused else 1)) if self.request.verbatim else None

    def _sampling(self) -> Json:
        """SGLang refuses a top_k of 0, and it and vLLM a top_p of 0 and a seed that is no int64."""
        fields = dict(self.request.sampling)
        if fields.get("top_k") == 0:
            fields["top_k"] = -1
        if fields.get("top_p") == 0:
            fields |= {"top_p": 1, "top_k": 1}
        if "seed" in fields:
            fields["seed"] = (fields["seed"] + 2**63) % 2**64 - 2**63
        return fields | {other: fields[name] for name, other in _LLAMA_NAMES.items() if name in fields}

    def _conversation(self, refused: Set[str]) -> Json:
        """Its template may refuse a late system message."""
        request, served = self.request, self.served.messages
        messages = [self._message(message, refused) for message in served]
        if ATTACHMENTS in refused:  # the text says so in their places
            messages = settle(messages, None, Dialect(late_system=False))
        else:
            left_out = attachments.count_old(served) if OLD_ATTACHMENTS in refused else self._surplus
            messages = attachments.settled_with(messages, served, left_out)
        if not request.continued:
            return {"messages": messages, "add_generation_prompt": None if request.opens_reply else False}
        messages.append(self._message(request.continued, refused))
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    def _message(self, message: Message, refused: Set[str]) -> Json:
        fields = message.for_template()
        for call in fields.get("tool_calls", ()):
            arguments = as_json(call["function"]["arguments"])
            call |= {"type": "function", "function": call["function"] | {"arguments": arguments}}
        for other_name in ("reasoning", "reasoning_details"):  # these were not shortened
            fields.pop(other_name, None)
        if reasoning := fields.pop("reasoning_content", None):
            names = {"ollama": ["reasoning"], "": ["reasoning_content", "reasoning"]}
            fields |= dict.fromkeys(set(names.get(self.model.engine, ["reasoning_content"])) - refused, reasoning)
        return fields

    def _shape(self) -> Json:
        shape, fields = self.request.shape, dict[str, Any]()
        # Not every server takes a tool's name as the choice, but all take a shorter list.
        offered = self.served.tools or ()
        if tools := [tool for tool in offered if shape.only is None or tool["function"]["name"] in shape.only]:
            fields |= {"tools": tools, "tool_choice": shape.calls, "parallel_tool_calls": shape.parallel}
        if shape.schema is not None:
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "schema": shape.schema},
            }
        return fields

    def _thinking(self, refused: Set[str]) -> Json:
        """Some engines read the effort only among the template's variables, and Ollama only outside them."""
        thinking, engine = self.request.thinking, self.model.engine
        if self.request.reply_start:  # llama-server continues a reply only with thinking off
            thinking = Thinking(False)
        options = thinking.template_options | dict(self.request.chat.template_options)
        effort = self._effort(options, refused)
        options = ({"reasoning_effort": effort} if effort in EFFORTS else {}) | options
        fields: Json = {"chat_template_kwargs": options or None, "reasoning_effort": effort}
        if (budget := thinking.most_tokens(self.settings)) is not None:
            if engine == "sglang":
                given = self.request.unknown_fields.get("custom_params")
                fields["custom_params"] = {"thinking_budget": budget} | (given if isinstance(given, dict) else {})
            else:
                fields |= {name: budget for reader, name in _BUDGET_FIELDS.items() if engine in (reader, "")}
        return {name: value for name, value in fields.items() if name not in refused}

    def _effort(self, options: Json, refused: Set[str]) -> str | None:
        if options.get("enable_thinking") is False:
            return None if "none" in refused else "none"
        wanted = options.get("reasoning_effort", self.request.thinking.effort)
        taken = ollama.EFFORTS if self.model.engine == "ollama" else self.efforts or EFFORTS
        left = tuple(name for name in taken if name not in refused)
        return Dialect(efforts=left).nearest_effort(wanted) if wanted in EFFORTS else None
