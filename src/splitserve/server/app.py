"""The routes."""

import hmac
import reprlib
import time

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from splitserve.frontend.engine import Engine
from splitserve.frontend.prompts import read_messages, read_prompt, read_prompts
from splitserve.server.body import read_json_object
from splitserve.server.calls import MAX_PROMPTS, read_call
from splitserve.server.cluster import cluster_routes
from splitserve.server.errors import RefusalError, error_response
from splitserve.server.generate import GenerateReply
from splitserve.server.reply import Reply, with_direct_send
from splitserve.server.settings import HttpSettings
from splitserve.spec.errors import InvalidRequestError, SplitserveError, WorkerError


def build_app(engine: Engine, settings: HttpSettings) -> ASGIApp:
    model_name, api_key = settings.model_name, settings.api_key
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="splitserve", docs_url=None, redoc_url=None, openapi_url=None)

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (SplitserveError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    guards = [Depends(_KeyCheck(api_key))] if api_key else []
    app.include_router(_generation_routes(engine, model_name), dependencies=guards)
    app.include_router(_description_routes(engine, model_name), dependencies=guards)
    app.include_router(_probe_routes(engine))
    app.include_router(cluster_routes(engine))
    return with_direct_send(app)


def _generation_routes(engine: Engine, model_name: str) -> APIRouter:
    router = APIRouter()
    # More than may wait at once could never be accepted.
    max_prompts = min(MAX_PROMPTS, engine.config.max_waiting_requests)

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_json_object(request)
        call = read_call(body, model_name, chat=False)
        prompt = body.get("prompt")
        is_batch = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        if is_batch and not 0 < len(body["prompt"]) <= max_prompts:
            raise InvalidRequestError(f"a request takes 1 to {max_prompts} prompts", "prompt")
        return Reply(engine, call, await engine.encode(read_prompts(prompt)))

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_json_object(request)
        call = read_call(body, model_name, chat=True)
        return Reply(engine, call, [await engine.encode_chat(read_messages(body.get("messages")))])

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        body = await read_json_object(request)
        call = read_call(body, model_name, chat=False)
        [prompt] = await engine.encode([read_prompt(body.get("prompt"))])
        return GenerateReply(engine, call, prompt)

    return router


def _description_routes(engine: Engine, model_name: str) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card() -> object:
        return {
            "id": model_name,
            "object": "model",
            "created": created,
            "owned_by": "splitserve",
            "max_model_len": engine.max_model_len,
        }

    @router.get("/v1/models")
    async def models() -> Response:
        engine.check_started()
        return _json({"object": "list", "data": [card()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        engine.check_started()
        if name != model_name:
            message = f"the model {reprlib.repr(name)} is not served here; use {model_name!r}"
            raise RefusalError(404, message, code="model_not_found", param="model")
        return _json(card())

    @router.get("/status")
    async def status() -> Response:
        return _json(engine.status())

    return router


def _probe_routes(engine: Engine) -> APIRouter:
    router = APIRouter()

    @router.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if (reason := engine.unhealthy()) is not None:
            raise WorkerError(reason)
        return _json({"status": "ok"})

    @router.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return _json({"status": "ok"})

    return router


class _KeyCheck:
    def __init__(self, api_key: str) -> None:
        self._key = api_key.encode(errors="surrogateescape")

    async def __call__(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1").strip(), self._key)
        if not matches or scheme.lower() != "bearer":
            raise RefusalError(
                401,
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
