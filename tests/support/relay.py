"""A TCP relay on loopback whose connections can be left half-open, as by a firewall that forgets them."""

import asyncio
import contextlib


class Relay:
    def __init__(self, target_port):
        self._target_port, self._writers, self._muted = target_port, [], set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.url = f"mqtt://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()

    def mute(self):
        """Those that are open carry nothing more, and stay open. New ones work."""
        self._muted = set(self._writers)

    async def _join(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers += writer, far_writer
        await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in self._muted:
                    writer.write(data)
