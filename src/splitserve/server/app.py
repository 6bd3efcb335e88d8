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
from splitserve.errors import SplitserveError, WorkerError
from splitserve.frontend.engine import Engine
from splitserve.protocol.status import Status
from splitserve.server.distserve_generate import DistServeResponse
from splitserve.server.http.access import AccessPolicy
from splitserve.server.http.admission import Admission
from splitserve.server.http.api_keys import KeyCheck, tenant_of
from splitserve.server.http.errors import error_response
from splitserve.server.http.middleware import ID_HEADER, with_envelope
from splitserve.server.join_route import cluster_routes
from splitserve.server.monitoring.bottleneck import Bottleneck
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.monitoring.routes import monitor_routes, page_route
from splitserve.server.openai import request_types, response_types, tokenize_routes
from splitserve.server.openai.openapi import build_spec, described
from splitserve.server.openai.preprocessing import prepare_chat, prepare_completion
from splitserve.server.openai.request_parser import FieldReader
from splitserve.server.openai.response import OpenAIResponse
from splitserve.server.settings import HttpSettings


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
    watched = monitor.middleware(admitting, _paths(generating))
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
        "/v1/completions",
        **about("Continue prompts", response_types.Completion, request_types.CompletionRequest),
    )
    async def completions(request: Request) -> Response:
        fields = await reader.read(request, request_types.CompletionRequest)
        generations = await prepare_completion(engine, fields, tenant_of(request))
        return OpenAIResponse(engine, fields, reader.model_names[0], generations)

    @router.post(
        "/v1/chat/completions",
        **about("Answer a chat", response_types.ChatCompletion, request_types.ChatRequest),
    )
    async def chat_completions(request: Request) -> Response:
        fields = await reader.read(request, request_types.ChatRequest)
        generations, markup = await prepare_chat(engine, fields, tenant_of(request))
        return OpenAIResponse(engine, fields, reader.model_names[0], generations, markup)

    @router.post(
        "/generate",
        **about(
            "DistServe's route",
            response_types.Generated,
            request_types.GenerateRequest,
            streams="text/plain",
        ),
    )
    async def generate(request: Request) -> Response:
        fields = await reader.read(request, request_types.GenerateRequest)
        generations = await prepare_completion(engine, fields, tenant_of(request))
        return DistServeResponse(engine, generations, stream=bool(fields.stream))

    return router


def _token_routes(engine: Engine, reader: FieldReader) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/tokenize",
        **described("Text to token ids", response_types.Tokenized, request_types.TokenizeRequest),
    )
    async def tokenize(request: Request) -> Response:
        fields = await reader.read(request, request_types.TokenizeRequest)
        return _json(await tokenize_routes.tokenize(engine, fields))

    @router.post(
        "/detokenize",
        **described(
            "Token ids to text", response_types.Detokenized, request_types.DetokenizeRequest
        ),
    )
    async def detokenize(request: Request) -> Response:
        fields = await reader.read(request, request_types.DetokenizeRequest)
        return _json(await tokenize_routes.detokenize(engine, fields))

    return router


def _description_routes(engine: Engine, reader: FieldReader, monitor: Monitor) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card(name: str) -> response_types.Model:
        engine.check_started()
        return response_types.Model(name, "model", created, "splitserve", engine.max_model_len)

    @router.get(
        "/v1/models",
        **described("List the model's names", response_types.ModelList, refusals=(503,)),
    )
    async def models() -> Response:
        return _json(response_types.ModelList("list", [card(name) for name in reader.model_names]))

    @router.get(
        "/v1/models/{name:path}",
        **described("One model", response_types.Model, refusals=(404, 503)),
    )
    async def model(name: str) -> Response:
        reader.check_model(name)
        return _json(card(name))

    @router.get("/status", **described("Instances and hand-offs", ServerStatus, refusals=(503,)))
    async def status() -> Response:
        now = engine.status()
        fields = msgspec.structs.asdict(now)
        return _json(ServerStatus(**fields, bottleneck=monitor.bottleneck(now)))

    @router.get("/version", **described("The version of splitserve", response_types.Version))
    async def version() -> Response:
        return _json(response_types.Version(splitserve.__version__))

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

    @probe("/health", **described("Whether it can serve", response_types.Health, refusals=(503,)))
    async def health() -> Response:
        admission.check_open()
        if (reason := engine.unhealthy()) is not None:
            raise WorkerError(reason)
        return _json(response_types.Health("ok"))

    @probe("/live", **described("Whether the process is up", response_types.Health))
    async def live() -> Response:
        return _json(response_types.Health("ok"))

    return router


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
