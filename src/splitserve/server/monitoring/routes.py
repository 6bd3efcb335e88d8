"""`/metrics`, and the dashboard with its data."""

import base64
import hashlib
from importlib import resources

import msgspec
from fastapi import APIRouter, Request, Response

from splitserve.server.http.api_keys import tenant_of
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.openai.openapi import described

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_SCRIPTS = ("elements", "instances", "latency", "requests", "prompt", "main")


def monitor_routes(monitor: Monitor) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", **described("Metrics, as Prometheus text", str))
    async def metrics() -> Response:
        return Response(await monitor.metrics(), media_type=_PROMETHEUS_TEXT)

    @router.get("/dashboard.json")
    async def overview(request: Request) -> Response:
        body = msgspec.json.encode(monitor.overview().as_seen_by(tenant_of(request)))
        return Response(body, headers={"Cache-Control": "no-store"}, media_type="application/json")

    return router


def page_route() -> APIRouter:
    """The same bytes for every server, so it needs no key. It is one file, so any prefix works."""
    folder = resources.files("splitserve.server") / "dashboard"
    style = (folder / "style.css").read_text("utf-8")
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    page = (folder / "index.html").read_text("utf-8")
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("></script>", f">{script}</script>")
    headers = {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": "no-cache",
    }
    router = APIRouter()

    @router.api_route("/", methods=["GET", "HEAD"])
    async def dashboard() -> Response:
        return Response(page, headers=headers, media_type="text/html")

    return router


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
