"""The route by which instances join a router. The cluster token guards it, not the API key."""

from fastapi import APIRouter, Request, Response

from splitserve.errors import PeerError
from splitserve.frontend.engine import Engine
from splitserve.protocol.membership import JOIN_PATH, MAX_NOTICE_BYTES, WrongTokenError
from splitserve.runtime.router.standalone import StandaloneRouter
from splitserve.server.http.body import read_body
from splitserve.server.http.errors import RefusalError


def cluster_routes(engine: Engine) -> APIRouter:
    routes = APIRouter()

    @routes.post(JOIN_PATH, include_in_schema=False)
    async def join(request: Request) -> Response:
        router = engine.router
        if not isinstance(router, StandaloneRouter):
            message = "only `splitserve router` takes instances that join"
            raise RefusalError(404, message, code="takes_no_joiners")
        notice = await read_body(request, MAX_NOTICE_BYTES)
        try:
            return Response(router.announce(notice), media_type="text/plain")
        except WrongTokenError as error:
            raise RefusalError(403, str(error), code="wrong_cluster_token") from None
        except PeerError as error:
            raise RefusalError(400, str(error)) from None

    return routes
