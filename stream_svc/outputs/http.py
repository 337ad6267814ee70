"""The read-only HTTP routes."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.own_routes import make_probe_app
from stream_svc.outputs.page import add_page
from stream_svc.outputs.publication import Publication
from stream_svc.state.history.incidents import IncidentHistory
from stream_svc.state.history.query import parse_query


def make_app(
    latest: Callable[[], Publication | None],
    own_metrics: Callable[[], bytes],
    incidents: IncidentHistory | None = None,
) -> web.Application:
    """While `latest` gives None, no job has series."""

    def metrics() -> bytes:
        publication = latest()
        return own_metrics() + (publication.metrics if publication else b"")

    async def serve_jobs(_request: web.Request) -> web.Response:
        publication = latest()
        return _json(publication.jobs if publication else b'{"jobs":[]}')

    async def serve_job(request: web.Request) -> web.Response:
        publication = latest()
        report = publication.reports.get(request.match_info["job"]) if publication else None
        return _json(report) if report else _not_found("no such job")

    async def serve_rank(request: web.Request) -> web.Response:
        publication = latest()
        history = publication.histories.get(request.match_info["job"]) if publication else None
        steps = history.of(int(request.match_info["rank"])) if history else None
        return _json(msgspec.json.encode(steps)) if steps else _not_found("no steps of such a job and rank")

    async def serve_steps(request: web.Request) -> web.Response:
        publication = latest()
        series = publication.step_timelines.get(request.match_info["job"]) if publication else None
        return _json(msgspec.json.encode(series.as_json())) if series else _not_found("no such job")

    app = make_probe_app(lambda: latest() is not None, metrics)
    app.router.add_get("/api/v1/jobs", serve_jobs)
    app.router.add_get("/api/v1/jobs/{job:[^/]+}/ranks/{rank:[0-9]{1,9}}", serve_rank)
    app.router.add_get("/api/v1/jobs/{job:[^/]+}/steps", serve_steps)
    app.router.add_get("/api/v1/jobs/{job:(?s:.+)}", serve_job)
    _add_history(app, incidents or IncidentHistory(AnalysisOptions(), on_disk=False))
    add_page(app)
    return app


def _add_history(app: web.Application, history: IncidentHistory) -> None:
    """It needs no window's results, so it is also served while the broker is away."""

    async def serve_incidents(request: web.Request) -> web.Response:
        try:
            query = parse_query(request.query, time.time())
        except InputError as error:
            return _json(msgspec.json.encode({"error": str(error)}), 400)
        return _json(await asyncio.to_thread(history.incidents_json, query))

    async def serve_cards(_request: web.Request) -> web.Response:
        return _json(history.cards_json())

    app.router.add_get("/api/v1/incidents", serve_incidents)
    app.router.add_get("/api/v1/cards", serve_cards)


def _json(body: bytes, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return web.Response(body=body, status=status, content_type="application/json", headers=headers)


def _not_found(error: str) -> web.Response:
    return _json(msgspec.json.encode({"error": error}), 404)
