import asyncio

import pytest

from stream_svc.outputs.own_routes import make_probe_app
from stream_svc.service import listener
from stream_svc.service.address import Address

pytestmark = pytest.mark.asyncio

REQUEST = b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n"


def serving():
    return listener.listening(make_probe_app(lambda: True, bytes), Address("127.0.0.1", 0))


async def connect(address, sent=b""):
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(sent)
    return reader, writer


@pytest.mark.parametrize("sent", [b"", REQUEST[:9], REQUEST], ids=["nothing", "half", "a request"])
async def test_a_connection_that_falls_silent_is_closed(monkeypatch, sent):
    monkeypatch.setattr(listener, "IDLE_S", 0.2)
    async with asyncio.timeout(30), serving() as address:
        reader, writer = await connect(address, sent)
        assert (await reader.read()).endswith(b"ok\n") == (sent == REQUEST)
        writer.close()


async def test_idle_connections_make_room_for_a_health_check(monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 16)
    async with asyncio.timeout(30), serving() as address:
        idle = [await connect(address) for _ in range(40)]
        reader, writer = await connect(address, REQUEST)
        assert b"200 OK" in await reader.readline()
        assert [await reader.read() for reader, _ in idle[:25]] == [b""] * 25
        assert not any(reader.at_eof() for reader, _ in idle[25:])
        for _, each in [*idle, (reader, writer)]:
            each.close()
