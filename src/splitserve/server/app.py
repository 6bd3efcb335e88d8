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
from splitserve.server.http.middleware import ID_HEADER, with_request_id
from splitserve.server.join_route import cluster_routes
from splitserve.server.monitoring.bottleneck import Bottleneck
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.monitoring.routes import monitor_routes, page_route
from splitserve.server.openai import request_types, response_types, tokenize_routes
from splitserve.server.openai.openapi import build_spec, described
from splitserve.server.openai.preprocessing import prepare_chat, prepare_completion
from splitserve.server.openai.request_parser import RequestParser
from splitserve.server.openai.response import OpenAIResponse
from splitserve.server.settings import HttpSettings


class ServerStatus(Status, frozen=True, kw_only=True):
    bottleneck: Bottleneck


def build_app(
    engine: Engine,
    http_config: HttpSettings,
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

    parser = RequestParser(http_config.model_names)
    generating, tokenising = _generation_routes(engine, parser), _token_routes(engine, parser)
    guarded = [
        generating,
        tokenising,
        _description_routes(engine, parser, monitor),
        monitor_routes(monitor),
    ]
    free = [_probe_routes(engine, admission), cluster_routes(engine), page_route()]
    guarded.append(_spec_route(build_spec(guarded, free, has_key=bool(http_config.api_keys))))
    guards = [Depends(KeyCheck(http_config.api_keys))] if http_config.api_keys else []
    for router in guarded:
        app.include_router(router, dependencies=guards)
    for router in free:
        app.include_router(router)
    admitting = admission.middleware(app, _paths(generating) | _paths(tokenising))
    watched = monitor.watching(admitting, _paths(generating))
    if http_config.allowed.origins:
        # Outside the app, so that a page can read even its 500s.
        watched = CORSMiddleware(
            watched,
            allow_origins=http_config.allowed.origins,
            allow_methods=http_config.cors.methods,
            allow_headers=http_config.cors.headers,
            allow_credentials=http_config.cors.credentials,
            expose_headers=(ID_HEADER, "retry-after"),
        )
    return with_request_id(access.middleware(watched))


def _paths(router: APIRouter) -> frozenset[str]:
    return frozenset(route.path for route in router.routes if isinstance(route, APIRoute))


def _generation_routes(engine: Engine, parser: RequestParser) -> APIRouter:
    router = APIRouter()
    about = functools.partial(described, refusals=(429,), streams="text/event-stream")

    @router.post(
        "/v1/completions",
        **about("Continue prompts", response_types.Completion, request_types.CompletionRequest),
    )
    async def completions(request: Request) -> Response:
        body = await parser.parse(request, request_types.CompletionRequest)
        generations = await prepare_completion(engine, body, tenant_of(request))
        return OpenAIResponse(engine, body, parser.model_names[0], generations)

    @router.post(
        "/v1/chat/completions",
        **about("Answer a chat", response_types.ChatCompletion, request_types.ChatRequest),
    )
    async def chat_completions(request: Request) -> Response:
        body = await parser.parse(request, request_types.ChatRequest)
        generations, markup = await prepare_chat(engine, body, tenant_of(request))
        return OpenAIResponse(engine, body, parser.model_names[0], generations, markup)

    @router.post(
        "/generate",
        **about(
            "DistServe's route",
            response_types.GenerateOutput,
            request_types.GenerateRequest,
            streams="text/plain",
        ),
    )
    async def generate(request: Request) -> Response:
        body = await parser.parse(request, request_types.GenerateRequest)
        generations = await prepare_completion(engine, body, tenant_of(request))
        return DistServeResponse(engine, generations, stream=bool(body.stream))

    return router


def _token_routes(engine: Engine, parser: RequestParser) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/tokenize",
        **described("Text to token ids", response_types.Tokenized, request_types.TokenizeRequest),
    )
    async def tokenize(request: Request) -> Response:
        body = await parser.parse(request, request_types.TokenizeRequest)
        return _json(await tokenize_routes.tokenize(engine, body))

    @router.post(
        "/detokenize",
        **described(
            "Token ids to text", response_types.Detokenized, request_types.DetokenizeRequest
        ),
    )
    async def detokenize(request: Request) -> Response:
        body = await parser.parse(request, request_types.DetokenizeRequest)
        return _json(await tokenize_routes.detokenize(engine, body))

    return router


def _description_routes(engine: Engine, parser: RequestParser, monitor: Monitor) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card(name: str) -> response_types.ModelCard:
        engine.check_started()
        return response_types.ModelCard(name, "model", created, "splitserve", engine.max_model_len)

    @router.get(
        "/v1/models",
        **described("List the model's names", response_types.ModelList, refusals=(503,)),
    )
    async def models() -> Response:
        return _json(response_types.ModelList("list", [card(name) for name in parser.model_names]))

    @router.get(
        "/v1/models/{name:path}",
        **described("One model", response_types.ModelCard, refusals=(404, 503)),
    )
    async def model(name: str) -> Response:
        parser.check_model(name)
        return _json(card(name))

    @router.get("/status", **described("Instances and hand-offs", ServerStatus, refusals=(503,)))
    async def status() -> Response:
        now = engine.status()
        fields = msgspec.structs.asdict(now)
        return _json(ServerStatus(**fields, bottleneck=monitor.bottleneck(now)))

    @router.get("/version", **described("The version of splitserve", response_types.VersionInfo))
    async def version() -> Response:
        return _json(response_types.VersionInfo(splitserve.__version__))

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
