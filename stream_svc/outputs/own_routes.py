"""The routes that every service has. They stand apart so that a sidecar need not load the analysis."""

from collections.abc import Callable

from aiohttp import web

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def make_probe_app(ready: Callable[[], bool], metrics: Callable[[], bytes]) -> web.Application:
    async def serve_metrics(_request: web.Request) -> web.Response:
        return web.Response(body=metrics(), headers={"Content-Type": _METRICS_TYPE})

    async def serve_health(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def serve_readiness(_request: web.Request) -> web.Response:
        return web.Response(text="ready\n") if ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.router.add_get("/metrics", serve_metrics)
    app.router.add_get("/healthz", serve_health)
    app.router.add_get("/readyz", serve_readiness)
    return app
