"""What a client is told about an exception. Each protocol puts it in its own form."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from pflash._native import NativeError
from pflash.errors import CompressionError, ContextOverflowError, PflashError, RequestError

log = logging.getLogger(__name__)

OVERFLOW = "context_length_exceeded"


@dataclass
class Failure(Exception):
    status: int
    message: str
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    overflow: ContextOverflowError | None = None

    @classmethod
    def busy(cls, message: str) -> "Failure":
        return cls(503, message, "server_is_busy", {"Retry-After": "5"})

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, web.HTTPException):
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return cls(error.status, error.text or error.reason, headers=allowed)
        if isinstance(error, ContextOverflowError):
            return cls(400, str(error), OVERFLOW, overflow=error)
        if isinstance(error, RequestError):
            return cls(400, str(error))
        expected = isinstance(error, PflashError | NativeError)
        log.error("a request failed: %s", error, exc_info=None if expected else error)
        code = error.reason if isinstance(error, CompressionError) else None
        return cls(500, str(error) if expected else f"internal error: {type(error).__name__}", code)

    def in_openai_form(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}


def drop_tracebacks(error: BaseException | None) -> None:
    """Of an error that has been answered. They form cycles, through frames that hold the whole request. The collector
    counts objects and not bytes, so it would let hundreds of those pile up."""
    while error and error.__traceback__:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
