"""The routes."""

import functools
import time

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import splitserve
from splitserve.frontend.engine import Engine
from splitserve.server import formats, schema, tokens
from splitserve.server.access import AccessPolicy
from splitserve.server.admission import Admission
from splitserve.server.calls import chat_call, completion_call
from splitserve.server.cluster import cluster_routes
from splitserve.server.envelope import ID_HEADER, with_envelope
from splitserve.server.errors import error_response
from splitserve.server.fields import FieldReader
from splitserve.server.generate import GenerateReply
from splitserve.server.keys import KeyCheck, tenant_of
from splitserve.server.monitoring.bottleneck import Bottleneck
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.monitoring.routes import monitor_routes, page_route
from splitserve.server.openapi import build_spec, described
from splitserve.server.reply import Reply
from splitserve.server.settings import HttpSettings
from splitserve.spec.errors import SplitserveError, WorkerError
from splitserve.spec.status import Status


class ServerStatus(Status, frozen=True, kw_only=True):
    bottleneck: Bottleneck


def build_app(
    engine: Engine,
    settings: HttpSettings,
    access: AccessPolicy,
    monitor: Monitor,
    admission: Admission,
) -> ASGIApp:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="splitserve", docs_url=None, redoc_url=None, openapi_url=None)

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (SplitserveError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    reader = FieldReader(settings.model_names)
    generating, tokenising = _generation_routes(engine, reader), _token_routes(engine, reader)
    guarded = [
        generating,
        tokenising,
        _description_routes(engine, reader, monitor),
        monitor_routes(monitor),
    ]
    free = [_probe_routes(engine, admission), cluster_routes(engine), page_route()]
    guarded.append(_spec_route(build_spec(guarded, free, has_key=bool(settings.api_keys))))
    guards = [Depends(KeyCheck(settings.api_keys))] if settings.api_keys else []
    for router in guarded:
        app.include_router(router, dependencies=guards)
    for router in free:
        app.include_router(router)
    admitting = admission.guarding(app, _paths(generating) | _paths(tokenising))
    watched = monitor.watching(admitting, _paths(generating))
    if settings.allowed.origins:
        # Outside the app, so that a page can read even its 500s.
        watched = CORSMiddleware(
            watched,
            allow_origins=settings.allowed.origins,
            allow_methods=settings.cors.methods,
            allow_headers=settings.cors.headers,
            allow_credentials=settings.cors.credentials,
            expose_headers=(ID_HEADER, "retry-after"),
        )
    return with_envelope(access.guarding(watched))


def _paths(router: APIRouter) -> frozenset[str]:
    return frozenset(route.path for route in router.routes if isinstance(route, APIRoute))


def _generation_routes(engine: Engine, reader: FieldReader) -> APIRouter:
    router = APIRouter()
    about = functools.partial(described, refusals=(429,), streams="text/event-stream")

    @router.post(
        "/v1/completions", **about("Continue prompts", formats.Completion, schema.CompletionRequest)
    )
    async def completions(request: Request) -> Response:
        fields = await reader.read(request, schema.CompletionRequest)
        call = await completion_call(engine, fields, tenant_of(request))
        return Reply(engine, call, reader.model_names[0])

    @router.post(
        "/v1/chat/completions", **about("Answer a chat", formats.ChatCompletion, schema.ChatRequest)
    )
    async def chat_completions(request: Request) -> Response:
        fields = await reader.read(request, schema.ChatRequest)
        call = await chat_call(engine, fields, tenant_of(request))
        return Reply(engine, call, reader.model_names[0])

    @router.post(
        "/generate",
        **about(
            "DistServe's route", formats.Generated, schema.GenerateRequest, streams="text/plain"
        ),
    )
    async def generate(request: Request) -> Response:
        fields = await reader.read(request, schema.GenerateRequest)
        return GenerateReply(engine, await completion_call(engine, fields, tenant_of(request)))

    return router


def _token_routes(engine: Engine, reader: FieldReader) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/tokenize", **described("Text to token ids", formats.Tokenized, schema.TokenizeRequest)
    )
    async def tokenize(request: Request) -> Response:
        fields = await reader.read(request, schema.TokenizeRequest)
        return _json(await tokens.tokenize(engine, fields))

    @router.post(
        "/detokenize",
        **described("Token ids to text", formats.Detokenized, schema.DetokenizeRequest),
    )
    async def detokenize(request: Request) -> Response:
        fields = await reader.read(request, schema.DetokenizeRequest)
        return _json(await tokens.detokenize(engine, fields))

    return router


def _description_routes(engine: Engine, reader: FieldReader, monitor: Monitor) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card(name: str) -> formats.Model:
        engine.check_started()
        return formats.Model(name, "model", created, "splitserve", engine.max_model_len)

    @router.get(
        "/v1/models", **described("List the model's names", formats.ModelList, refusals=(503,))
    )
    async def models() -> Response:
        return _json(formats.ModelList("list", [card(name) for name in reader.model_names]))

    @router.get(
        "/v1/models/{name:path}", **described("One model", formats.Model, refusals=(404, 503))
    )
    async def model(name: str) -> Response:
        reader.check_model(name)
        return _json(card(name))

    @router.get("/status", **described("Instances and hand-offs", ServerStatus, refusals=(503,)))
    async def status() -> Response:
        now = engine.status()
        fields = msgspec.structs.asdict(now)
        return _json(ServerStatus(**fields, bottleneck=monitor.bottleneck(now)))

    @router.get("/version", **described("The version of splitserve", formats.Version))
    async def version() -> Response:
        return _json(formats.Version(splitserve.__version__))

    return router


def _spec_route(spec: bytes) -> APIRouter:
    router = APIRouter()

    @router.get("/openapi.json")
    async def openapi() -> Response:
        return Response(spec, media_type="application/json")

    return router


def _probe_routes(engine: Engine, admission: Admission) -> APIRouter:
    router = APIRouter()
    probe = functools.partial(router.api_route, methods=["GET", "HEAD"])

    @probe("/health", **described("Whether it can serve", formats.Health, refusals=(503,)))
    async def health() -> Response:
        admission.check_open()
        if (reason := engine.unhealthy()) is not None:
            raise WorkerError(reason)
        return _json(formats.Health("ok"))

    @probe("/live", **described("Whether the process is up", formats.Health))
    async def live() -> Response:
        return _json(formats.Health("ok"))

    return router


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
