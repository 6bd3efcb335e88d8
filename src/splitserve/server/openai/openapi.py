"""`/openapi.json`, made from the routes that exist and the types that they read and write."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import APIRouter
from fastapi.routing import APIRoute

import splitserve
from splitserve.server.openai.response_types import Error

_KEY = "x-splitserve"
_REFUSALS = {
    400: "a bad body or field",
    401: "a missing or wrong API key",
    403: "a foreign Origin or Host",
    404: "another model's name",
    408: "the body came too slowly",
    413: "the body is too large",
    429: "too many requests are waiting",
    503: "the server is starting or stopping, or a worker failed",
}
_STREAMS = {
    "text/event-stream": "With `stream`: an event for each token, and then `data: [DONE]`.",
    "text/plain": "With `stream`: JSON objects with no separator, each with the `text` so far.",
}


@dataclass(frozen=True)
class _Operation:
    summary: str
    reply: type  # `str` for plain text
    body: type | None
    refusals: tuple[int, ...]
    streams: str | None  # the media type


def described(
    summary: str,
    reply: type,
    body: type | None = None,
    *,
    refusals: tuple[int, ...] = (),
    streams: str | None = None,
) -> dict[str, Any]:
    """Keywords for a route. FastAPI can't see the types of routes that read their own bodies."""
    refusals += (400, 404, 408, 413, 503) if body else ()
    return {"openapi_extra": {_KEY: _Operation(summary, reply, body, refusals, streams)}}


def build_spec(guarded: Iterable[APIRouter], free: Iterable[APIRouter], *, has_key: bool) -> bytes:
    found = [
        (route, route.openapi_extra[_KEY], needs_key)
        for routers, needs_key in ((guarded, has_key), (free, False))
        for router in routers
        for route in router.routes
        if isinstance(route, APIRoute) and route.openapi_extra
    ]
    kinds = [Error, *(kind for _, each, _ in found for kind in (each.reply, each.body) if kind)]
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    content = {
        kind: {"text/plain" if kind is str else "application/json": {"schema": reference}}
        for kind, reference in zip(kinds, references, strict=True)
    }
    paths = {
        route.path_format: {
            "post" if each.body else "get": _operation(route, each, content, needs_key)
        }
        for route, each, needs_key in found
    }
    keys = {"apiKey": {"type": "http", "scheme": "bearer"}} if has_key else {}
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "splitserve", "version": splitserve.__version__},
            "paths": paths,
            "components": {"schemas": schemas, "securitySchemes": keys},
        }
    )


def _operation(
    route: APIRoute, operation: _Operation, content: dict[type, dict[str, Any]], needs_key: bool
) -> dict[str, Any]:
    success = dict(content[operation.reply])
    if operation.streams:
        success[operation.streams] = {"schema": {"description": _STREAMS[operation.streams]}}
    responses = {"200": {"description": "success", "content": success}}
    for status in sorted((*operation.refusals, 403, *((401,) if needs_key else ()))):
        responses[str(status)] = {"description": _REFUSALS[status], "content": content[Error]}
    entry: dict[str, Any] = {
        "operationId": route.name,
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": responses,
        "security": [{"apiKey": []}] if needs_key else [],
    }
    if operation.body:
        entry["requestBody"] = {"required": True, "content": content[operation.body]}
    return entry
