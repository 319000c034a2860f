"""The list of models, in the forms that OpenAI's SDK, Anthropic's SDK and Codex read."""

import time

from aiohttp import web

from luce_server.exchange import UNCOMPRESSED_SUFFIX
from luce_server.protocols.protocol import Json
from luce_server.service import Service

_STARTED = int(time.time())
_AGENT_CONTEXTS = 4  # an agent should compact before less than a quarter of its history can be served
# Codex takes its system prompt from the listing.
_CODEX_INSTRUCTIONS = (
    "You are a coding agent in the user's workspace. Use the tools to read code, change it and run it. "
    "Read a file before you edit it, keep changes to what was asked, check them, and end with a short report."
)


async def listing(service: Service, http: web.Request) -> web.Response:
    entries = [model_entry(service, name) for name in model_names(service)]
    if "client_version" in http.query:
        return web.json_response({"models": [_for_codex(entry, rank) for rank, entry in enumerate(entries)]})
    paging = {"has_more": False, "first_id": entries[0]["id"], "last_id": entries[-1]["id"]}
    return web.json_response({"object": "list", "data": entries} | paging)


async def entry(service: Service, http: web.Request) -> web.Response:
    """Requests may name any model, so any name is found."""
    return web.json_response(model_entry(service, http.match_info["name"]))


def model_names(service: Service) -> list[str]:
    suffixes = ("", UNCOMPRESSED_SUFFIX) if service.settings.enabled else ("",)
    return [name + suffix for name in service.target.choices() or [service.settings.model_name] for suffix in suffixes]


def model_entry(service: Service, name: str) -> Json:
    settings = service.settings
    context = service.target.choices().get(name.removesuffix(UNCOMPRESSED_SUFFIX), service.context)
    compresses = settings.enabled and not name.endswith(UNCOMPRESSED_SUFFIX)
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "name": name,
        "display_name": name,
        "owned_by": "pflash",
        "lifecycle": "active",
        "created": _STARTED,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
        "context_length": context,
        "max_context_length": context,
        "meta": {"n_ctx": context},
        "input_modalities": ["text", "image"] if service.images else ["text"],
        "max_raw_tokens": max(context, settings.max_raw_tokens) if compresses else context,
    }


def agent_context(entry: Json) -> int:
    """The length at which a client should begin to shorten a conversation itself."""
    return int(min(entry["max_raw_tokens"], _AGENT_CONTEXTS * entry["context_length"]))


def _for_codex(entry: Json, rank: int) -> Json:
    return {
        "slug": entry["id"],
        "display_name": entry["id"],
        "description": "Served by pflash",
        "context_window": agent_context(entry),
        "default_reasoning_level": "medium",
        "supported_reasoning_levels": [
            {"effort": effort, "description": f"Reasoning: {effort}"}
            for effort in ("none", "low", "medium", "high", "xhigh")
        ],
        "shell_type": "shell_command",
        "visibility": "list",
        "supported_in_api": True,
        "priority": rank,
        "base_instructions": _CODEX_INSTRUCTIONS,
        "supports_reasoning_summaries": True,
        "supports_parallel_tool_calls": True,
        "support_verbosity": False,
        "apply_patch_tool_type": "freeform",
        "truncation_policy": {"mode": "tokens", "limit": entry["context_length"] // 4},
        "experimental_supported_tools": [],
        "input_modalities": entry["input_modalities"],
    }
