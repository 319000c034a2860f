"""The routes that show the server's state."""

import asyncio
import base64
import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata, resources
from typing import Any

import prometheus_client
from aiohttp import web

from luce_server.failures import Failure
from luce_server.protocols.llama_server import generation_settings
from luce_server.service import Service
from pflash.compression.inspection import PAGE_START, inspection_section
from pflash.compression.views.room import threshold
from pflash.config.settings import TABLE
from pflash.runtime.memory import peaks_by_use

_REFRESH_SECONDS = 0.5
_PAGE = resources.files("luce_server").joinpath("status.html").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(re.findall(r"(?s)<script>(.*)</script>", _PAGE)[0].encode()).digest())
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; "
    f"script-src 'sha256-{_SCRIPT_HASH.decode()}'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


async def health(service: Service, _: web.Request) -> web.Response:
    if service.monitor.is_draining:
        return web.json_response({"status": "shutting down"}, status=503)
    return web.json_response({"status": "ok"})


async def metrics(service: Service, _: web.Request) -> web.Response:
    text = prometheus_client.generate_latest(service.monitor.registry)
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def properties(service: Service, _: web.Request) -> web.Response:
    settings, totals, of_target = service.settings, service.monitor.totals, service.target.facts()
    cache = {
        "hits": totals["cache_hits"],
        "misses": totals["replies"] - totals["cache_hits"],
        "tokens": totals["cached"],
    } | of_target.get("prefix_cache", {})
    facts = (
        of_target
        | _for_llama_servers_clients(service)
        | {
            "version": metadata.version("pflash"),
            "model": settings.model_name,
            "target": service.target.description,
            "context": service.context,
            "device_bytes": sum(backend.used_bytes for backend in service.backends),
            "plan": asdict(service.plan),
            "peak_bytes": {
                role: peaks_by_use(device.backend) | {"all": device.backend.peak_bytes}
                for role, device in service.devices.items()
            },
            "pflash": {
                "enabled": settings.enabled,
                "drafter": service.drafter_name,
                "threshold": threshold(settings, service.context),
            }
            | service.monitor.decisions,
            "prefix_cache": cache,
            "settings": {entry.names[0]: getattr(settings, field) for field, entry in TABLE.items()},
        }
    )
    return web.Response(text=json.dumps(facts, default=str), content_type="application/json")  # str() hides a key


def _for_llama_servers_clients(service: Service) -> dict[str, Any]:
    facts = {
        "default_generation_settings": {"n_ctx": service.context, "params": generation_settings(service)},
        "total_slots": service.plan.choices.parallel,
        "model_alias": service.settings.model_name,
        "build_info": f"pflash {metadata.version('pflash')}",
        "is_sleeping": False,
    }
    if not (model := service.model):  # the rest is the upstream's to know
        return facts
    template = service.renderer.template
    has_calls = template.dialect.call_format is not None
    return facts | {
        "model_path": model.file.path,
        "modalities": {"vision": service.images is not None, "audio": False},
        "chat_template": template.source,
        "chat_template_caps": {
            "supports_tools": has_calls,
            "supports_tool_calls": has_calls,
            "supports_parallel_tool_calls": has_calls and template.dialect.parallel_calls,
            "supports_system_role": True,
        },
        "bos_token": model.vocabulary.text_of("bos"),
        "eos_token": model.vocabulary.text_of("eos"),
    }


async def status_page(_: Service, __: web.Request) -> web.Response:
    return web.Response(text=_PAGE, content_type="text/html", headers=_PAGE_HEADERS)


async def status_json(service: Service, _: web.Request) -> web.Response:
    return web.Response(text=_status(service), content_type="application/json")


async def status_events(service: Service, http: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):
        await response.prepare(http)
        while not service.monitor.is_draining:
            await response.write(f"data: {_status(service)}\n\n".encode())
            await asyncio.sleep(_REFRESH_SECONDS)
    return response


async def inspection(service: Service, http: web.Request) -> web.Response:
    if not service.settings.inspect:
        raise Failure(404, "the text of requests is kept only with --inspect")
    for activity in (*service.monitor.live, *service.monitor.recent):
        if activity.id == http.match_info["id"] and activity.text:
            page = PAGE_START + await asyncio.to_thread(inspection_section, activity.id, activity.text)
            return web.Response(text=page, content_type="text/html", headers=_PAGE_HEADERS)
    raise Failure(404, "that is not one of the latest requests")


def _status(service: Service) -> str:
    return json.dumps({"target": service.target.description, "context": service.context} | service.monitor.summary())
