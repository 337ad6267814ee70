"""The status page: served beside the API, or saved with one report as a single file.

Its modules import each other by bare name. An import map points the names at the files when served, and
at `data:` URLs when saved, so both forms run the same code with no build step.
"""

import base64
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from functools import cache
from importlib import resources
from itertools import islice
from string import Template

import msgspec
from aiohttp import web

from stream_svc.analysis.aggregator import JobResult
from stream_svc.model.report import Report

# Ranks whose steps a saved page carries, at up to 10 kB each.
MAX_SAVED_RANKS = 128

_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = "default-src 'none'; base-uri 'none'; form-action 'none'"


def add_page(app: web.Application) -> None:
    """Every URL in the page is relative, so a proxy may serve it under any path that ends in a slash."""
    import_map = _import_map(lambda name: f"./assets/{name}")
    policy = (
        f"{_POLICY}; script-src 'self' {_digest(import_map)}; "
        "style-src 'self'; img-src 'self'; connect-src 'self'"
    )
    index = _document(
        policy, import_map, style="assets/style.css", icon="assets/icon.svg", main="assets/main.js"
    )
    app.router.add_get("/", _constant(index, "text/html", {"Content-Security-Policy": policy}))
    for name, content in _assets().items():
        app.router.add_get(f"/assets/{name}", _constant(content, _type_of(name), {}))


def saved_page(result: JobResult) -> bytes:
    steps = (result.history.of(rank) for rank in islice(_suspects_first(result.report), MAX_SAVED_RANKS))
    histories = [each for each in steps if each]
    timeline = result.step_timeline.as_json()
    data = msgspec.json.encode({"report": result.report, "timeline": timeline, "histories": histories})
    import_map = _import_map(_data_url)
    return _document(
        f"{_POLICY}; script-src data: {_digest(import_map)}; style-src data:; img-src data:",
        import_map,
        style=_data_url("style.css"),
        icon=_data_url("icon.svg"),
        main=_data_url("main.js"),
        # With no `<` in it, no text of the input can close the element.
        saved=data.decode().replace("<", "\\u003c"),
    )


def _suspects_first(report: Report) -> Iterator[int]:
    findings = (*report.findings, *report.cleared_findings)
    table = report.ranks
    slowest = sorted(zip(table.rank, table.slowdown, strict=True), key=lambda row: -(row[1] or 0))
    stages = dict(zip(table.rank, table.stage, strict=True))
    in_slow_stages = (
        [rank for rank, stage in stages.items() if stage == finding.stage]
        for finding in report.findings
        if finding.kind == "slow_stage"
    )
    yield from dict.fromkeys(
        [
            *(culprit.rank for finding in findings for culprit in finding.culprits),
            *(ranks[0] for ranks in in_slow_stages if ranks),
            *(each.rank for each in report.waited_for[:8]),
            *(rank for rank, _ in slowest),
        ]
    )


def _document(policy: str, import_map: str, *, style: str, icon: str, main: str, saved: str = "") -> bytes:
    template = Template(resources.files(__name__).joinpath("index.html").read_text(encoding="utf-8"))
    return template.substitute(
        policy=policy, import_map=import_map, style=style, icon=icon, main=main, saved=saved
    ).encode()


@cache
def _assets() -> dict[str, bytes]:
    files = resources.files(__name__).joinpath("assets").iterdir()
    return dict(
        sorted((file.name, file.read_bytes()) for file in files if file.name.rpartition(".")[2] in _TYPES)
    )


def _type_of(name: str) -> str:
    return _TYPES[name.rpartition(".")[2]]


def _import_map(url_of: Callable[[str], str]) -> str:
    modules = (name for name in _assets() if name.endswith(".js") and name != "main.js")
    return json.dumps({"imports": {name.removesuffix(".js"): url_of(name) for name in modules}})


def _data_url(name: str) -> str:
    return f"data:{_type_of(name)};charset=utf-8;base64,{base64.b64encode(_assets()[name]).decode()}"


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _constant(
    body: bytes, content_type: str, headers: dict[str, str]
) -> Callable[[web.Request], Awaitable[web.Response]]:
    headers = headers | {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}

    async def serve(_request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)

    return serve
