"""The service's page and routes, showing the results that a test gives them."""

import asyncio
import contextlib
import dataclasses
import threading
import time
import urllib.parse

from aiohttp import web
from msgspec.structs import replace

from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.http import make_app
from stream_svc.outputs.publication import publish
from stream_svc.service.address import Address
from stream_svc.service.listener import listening
from stream_svc.state.history.incidents import IncidentHistory


class Site:
    """The service's routes below a prefix, as a proxy would put them."""

    def __init__(self, on_disk):
        self.publication, self.down = None, False
        self.history = IncidentHistory(AnalysisOptions(), on_disk=on_disk)

    def show(self, *results):
        self.history.record(results, time.time())
        self.publication = publish(results)

    def at(self, **choices):
        return f"{self.url}#{urllib.parse.urlencode(choices)}"

    async def serve(self, started):
        @web.middleware
        async def gateway(request, handler):
            return web.Response(status=502) if self.down else await handler(request)

        proxy = web.Application(middlewares=[gateway])
        proxy.add_subapp("/behind/proxy/", make_app(lambda: self.publication, bytes, self.history))
        self.loop, self.stop = asyncio.get_running_loop(), asyncio.Event()
        async with listening(proxy, Address("127.0.0.1", 0)) as address:
            self.url = f"http://{address}/behind/proxy/"
            started.set()
            await self.stop.wait()


@contextlib.contextmanager
def served(*, on_disk=False):
    site, started = Site(on_disk), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[site.serve(started)])
    thread.start()
    assert started.wait(60)
    try:
        yield site
    finally:
        site.loop.call_soon_threadsafe(site.stop.set)
        thread.join()


def changed(result, **fields):
    return dataclasses.replace(result, report=replace(result.report, **fields))
