"""What Ollama's clients ask about the server and its models."""

import hashlib
import math
from collections import Counter
from contextlib import suppress
from datetime import datetime, timezone
from importlib import metadata

from aiohttp import web
from gguf import LlamaFileType

from luce_server.protocols.bodies import read_body
from luce_server.protocols.infill import infill_tokens
from luce_server.protocols.models import agent_context, model_entry, model_names
from luce_server.protocols.ollama import DEFAULT_TAG
from luce_server.protocols.protocol import Json
from luce_server.protocols.transport import admitted
from luce_server.service import Service
from pflash.errors import RequestError
from pflash.models.model_file import ModelFile

_API_VERSION = "0.12.6"  # of Ollama. Clients look at it before they send tools or ask for thinking
_NEVER = "2999-01-01T00:00:00Z"


async def version(_: Service, __: web.Request) -> web.Response:
    return web.json_response({"version": _API_VERSION, "pflash": metadata.version("pflash")})


async def tags(service: Service, _: web.Request) -> web.Response:
    return web.json_response({"models": [_listed(service, name) for name in model_names(service)]})


async def running(service: Service, _: web.Request) -> web.Response:
    """An upstream does not tell which of its models are loaded."""
    if not service.model:
        return web.json_response({"models": []})
    size = sum(backend.used_bytes for backend in service.backends)
    loaded = {"size": size, "size_vram": size * service.device.is_gpu, "context_length": service.context}
    return web.json_response(
        {"models": [_listed(service, service.settings.model_name) | loaded | {"expires_at": _NEVER}]}
    )


async def show(service: Service, http: web.Request) -> web.Response:
    """Requests may name any model, so any name is found."""
    with admitted(service, "req_", http) as activity:
        body = await read_body(http, dict)
        if not (isinstance(name := body.get("model") or body.get("name"), str) and name):
            raise RequestError("model is required")
        name, model, dialect = name.removesuffix(DEFAULT_TAG), service.model, service.renderer.template.dialect
        listed, keys = _listed(service, name), model.file.metadata if model else {}
        family = listed["details"]["family"]
        facts = {key: value for key, value in keys.items() if _is_plain(value) and "chat_template" not in key}
        facts |= {"general.architecture": family, f"{family}.context_length": agent_context(model_entry(service, name))}
        facts |= {"general.parameter_count": _parameters(model)} if model else {}
        can = {"completion": True, "tools": not model or dialect.call_format, "thinking": not model or dialect.thinks}
        can |= {"insert": bool(model and infill_tokens(model)), "vision": service.images is not None}
        activity.status = 200
        return web.json_response(
            {
                "modified_at": listed["modified_at"],
                "modelfile": "",
                "parameters": "",
                "template": service.renderer.template.source if model else "",
                "details": listed["details"],
                "model_info": facts,
                "capabilities": [ability for ability, has in can.items() if has],
            }
        )


def _listed(service: Service, name: str) -> Json:
    model, tagged = service.model, name if ":" in name else name + DEFAULT_TAG
    modified = model.file.modified_ns / 1e9 if model else model_entry(service, name)["created"]
    family = model.shape.architecture if model else "unknown"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": datetime.fromtimestamp(modified, timezone.utc).isoformat(),
        "size": sum(tensor.data.nbytes for tensor in model.file.tensors.values()) if model else 0,
        "digest": model.file.identity if model else hashlib.sha256(name.encode(errors="replace")).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if model else "",
            "family": family,
            "families": [family],
            "parameter_size": _rounded(_parameters(model)) if model else "",
            "quantization_level": _quantisation(model) if model else "",
        },
    }


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _parameters(model: ModelFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in model.file.tensors.values())


def _rounded(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"


def _quantisation(model: ModelFile) -> str:
    """As the file names it, or else the type of most of its bytes."""
    with suppress(ValueError):
        return LlamaFileType(model.file.metadata.get("general.file_type", -1)).name.partition("_")[2]
    sizes = Counter[str]()
    for tensor in model.file.tensors.values():
        sizes[tensor.type.name] += tensor.data.nbytes
    return sizes.most_common(1)[0][0]
