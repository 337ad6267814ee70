"""A service's HTTP listener. Its connections are bounded, since each takes a descriptor that inputs need."""

import asyncio
import contextlib
import logging
import os
import resource
from collections.abc import AsyncIterator

from aiohttp import web

from stream_svc.model.errors import InputError
from stream_svc.service.address import Address

log = logging.getLogger(__name__)

# One more closes the connection that has been silent for longest, so that a health check always gets in.
MAX_CONNECTIONS = 256
# Longer than the usual scrape intervals, so that Prometheus keeps its connection.
IDLE_S = 75.0
SHUTDOWN_S = 0.3


class _HttpConnection(asyncio.Protocol):
    """Stands in front of aiohttp's protocol, which limits neither its connections nor a first request."""

    def __init__(self, handler: asyncio.Protocol, others: dict["_HttpConnection", None], limit: int) -> None:
        self._handler, self._open, self._limit = handler, others, limit  # the longest silent comes first
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        if len(self._open) >= self._limit:
            next(iter(self._open)).abort()
        self._renew()
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._renew()
        self._handler.data_received(data)

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._renew()
        self._handler.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._handler.connection_lost(exc)

    def abort(self) -> None:
        self._forget()
        self._transport.abort()

    def _renew(self) -> None:
        self._forget()
        self._open[self] = None
        self._timer = asyncio.get_running_loop().call_later(IDLE_S, self.abort)

    def _forget(self) -> None:
        self._open.pop(self, None)
        if self._timer:
            self._timer.cancel()


@contextlib.asynccontextmanager
async def listening(app: web.Application, address: Address) -> AsyncIterator[Address]:
    """Serve `app`. Gives the address in use, which differs where port 0 was asked for."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_S)
    await runner.setup()
    try:
        with contextlib.closing(await _listen(runner, address)) as server:
            bound = Address(address.host, server.sockets[0].getsockname()[1])
            log.info("listening on http://%s/", bound)
            yield bound
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, address: Address) -> asyncio.Server:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = min(MAX_CONNECTIONS, descriptors // 4) if descriptors > 0 else MAX_CONNECTIONS
    connections: dict[_HttpConnection, None] = {}

    def connection() -> _HttpConnection:
        assert runner.server
        return _HttpConnection(runner.server(), connections, limit)

    try:
        # Several backlogs are accepted before the first of them is counted.
        return await asyncio.get_running_loop().create_server(
            connection, address.host, address.port, backlog=limit // 2
        )
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else str(error)
        raise InputError(f"cannot listen on {address}: {cause}; choose another with --listen") from error
