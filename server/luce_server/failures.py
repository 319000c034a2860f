"""How an exception is told to the client."""

import logging
from typing import Any

from aiohttp import web

from pflash._native import NativeError
from pflash.errors import CompressionError, ContextOverflowError, PflashError, RequestError

log = logging.getLogger(__name__)


def describe_failure(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and the body in OpenAI's form."""
    code = None
    if isinstance(error, web.HTTPException):
        status, message = error.status, error.text or error.reason
    elif isinstance(error, RequestError):
        status, message = 400, str(error)
        code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
    else:
        expected = isinstance(error, PflashError | NativeError)
        log.error("a request failed: %s", error, exc_info=None if expected else error)
        status, message = 500, str(error) if expected else f"internal error: {type(error).__name__}"
        code = error.reason if isinstance(error, CompressionError) else None
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}
