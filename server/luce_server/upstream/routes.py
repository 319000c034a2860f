"""Routes that only an upstream can serve. There is nothing to compress in them, so they pass through."""

from aiohttp import web

from luce_server.exchange import UNCOMPRESSED_SUFFIX
from luce_server.failures import Failure
from luce_server.upstream.catalog import Catalog
from luce_server.upstream.connection import Connection
from pflash.errors import RequestError
from pflash.prompt.chat import as_json, as_object

# Only these, since our key may also open the upstream's files and its administration.
PATHS = (
    *("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/moderations"),
    *("/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/v1/images/generations", "/v1/images/edits"),
)


async def pass_through(
    connection: Connection, catalog: Catalog, own_name: str, http: web.Request, data: bytes
) -> web.StreamResponse:
    """These are the work of other models than the chat's, so a name is replaced only if it is ours."""
    kind = http.headers.get("Content-Type", "")
    if http.content_type != "multipart/form-data":
        if (body := as_object(data.decode("utf-8-sig", "replace"))) is None:
            raise RequestError("the request body should be a JSON object")
        if body.get("model") in (own_name, own_name + UNCOMPRESSED_SUFFIX):
            body["model"] = (await catalog.choose(own_name)).name
        data, kind = as_json(body).encode(), "application/json"
    url = connection.base + http.path.removeprefix("/v1")
    response = web.StreamResponse()
    try:
        async with connection.open("POST", url, data=data, headers={"Content-Type": kind}) as reply:
            response.headers["Content-Type"] = reply.headers.get("Content-Type", "application/octet-stream")
            await response.prepare(http)
            async for part in reply.content.iter_any():
                await response.write(part)
    except (Failure, ConnectionError):
        if not response.prepared:
            raise
        if http.transport:  # too late for a status, and half a reply must not look whole
            http.transport.close()
    return response
