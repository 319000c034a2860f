"""What a client is told when it asks for a route that we lack."""

import difflib
import re

from aiohttp import web

from luce_server.failures import Failure

_LONGEST_PATH = 100
# Routes of other servers that no route of ours resembles.
_INSTEAD = {
    r"/slots.*": "GET /status/json lists the running requests, and --kv-cache-dir saves the caches",
    r"/api/(pull|push|create|copy|delete|blobs.*)|/models/(un)?load": (
        "the model is named when the server starts, and GET /api/tags lists it"
    ),
    r"(/v1)?/(files|uploads).*": "no file is stored, so send its data in the message",
    r"(/v1)?/responses/compact": "send the whole conversation, which --pflash on shortens if it does not fit",
    r"(/v1)?/responses/resp.+": "a reply is kept only so that previous_response_id can go on from it",
}


def unknown_route(http: web.Request) -> Failure:
    path = http.path[:_LONGEST_PATH]
    methods = {
        route.resource.canonical: route.method
        for route in http.app.router.routes()
        if route.resource and route.method != "HEAD"
    }
    nearest = difflib.get_close_matches(path, methods, n=1, cutoff=0)[0]
    hints = (instead for pattern, instead in _INSTEAD.items() if re.fullmatch(pattern, path))
    hint = next(hints, f"the nearest is {methods[nearest]} {nearest}")
    if isinstance(error := http.match_info.http_exception, web.HTTPMethodNotAllowed):
        message = f"{path} takes {' or '.join(sorted(error.allowed_methods))}, not {http.method}"
        return Failure(405, message, headers={"Allow": error.headers["Allow"]})
    return Failure(404, f"there is no route {http.method} {path}; {hint}", "unknown_route")
