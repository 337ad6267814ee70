"""Checks of a service's port and state folder. They leave both as they were."""

import errno
import fcntl
import http.client
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from stream_svc.service.address import Address
from stream_svc.state.store import DATABASE

# Twice the default outbox, and the rest of a sidecar's state.
STATE_ROOM_MIB = 148
HTTP_TIMEOUT_S = 3.0
# A service's own metrics come first in a scrape, and fit in this many bytes.
SCRAPE_HEAD_BYTES = 16_384

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Check(msgspec.Struct, frozen=True):
    """The field names are those of `doctor --json`."""

    result: Literal["ok", "warning", "failed"]
    area: Literal["source", "broker", "state", "port"]
    message: str
    remedy: str = ""


def check_port(address: Address) -> Check:
    try:
        family, *_, place = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except (OSError, UnicodeError) as error:
        return _port_problem(address, error)
    return Check("ok", "port", f"{address} is free")


def _port_problem(address: Address, error: Exception) -> Check:
    number = getattr(error, "errno", None)
    if number == errno.EACCES:
        return Check("failed", "port", f"{address} needs privileges", "Give --listen a port above 1023.")
    if number != errno.EADDRINUSE:
        remedy = "Give --listen an address of this machine, or :PORT for all of them."
        return Check("failed", "port", f"cannot listen on {address}: no such address here", remedy)
    if b"stream_svc_" not in _get(address, "/metrics"):
        remedy = f"Choose another with --listen, or stop the program that `ss -ltnp` shows on {address.port}."
        return Check("failed", "port", f"{address} is taken by another program", remedy)
    if not _get(address, "/readyz"):
        message = f"a stream-svc is running on {address}, and is not ready"
        return Check("warning", "port", message, "Its log says why; most often it cannot reach the broker.")
    message = f"a stream-svc is already running on {address}, and is ready"
    return Check("warning", "port", message, "To start a second one, give it another --listen.")


def _get(address: Address, path: str) -> bytes:
    """The start of the body; empty for any failure."""
    host = _WILDCARDS.get(address.host, address.host)
    connection = http.client.HTTPConnection(host, address.port, timeout=HTTP_TIMEOUT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read(SCRAPE_HEAD_BYTES) if response.status == 200 else b""
    except (OSError, http.client.HTTPException):
        return b""
    finally:
        connection.close()


def check_state(folder: Path) -> Iterator[Check]:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest) as file:
            file.write(b"\0")
        free_mib = shutil.disk_usage(nearest).free >> 20
        if os.path.lexists(folder / DATABASE) and not os.access(folder / DATABASE, os.R_OK | os.W_OK):
            raise PermissionError(errno.EACCES, f"{DATABASE} belongs to another user")
        in_use = _is_locked(folder / "lock")
    except OSError as error:
        remedy = "Give --state-dir a folder with room, which the service's user owns with all its files."
        yield Check("failed", "state", f"{folder} cannot be written: {error.strerror}", remedy)
        return
    condition = "is writable" if nearest == folder else "can be created"
    yield Check("ok", "state", f"{folder} {condition}, with {free_mib:,} MiB free")
    if free_mib < STATE_ROOM_MIB:
        message = f"{folder} would fill up during a long outage of the broker"
        yield Check("warning", "state", message, f"Free {STATE_ROOM_MIB} MiB, or lower --outbox-limit.")
    if in_use:
        message = f"{folder} is in use by a running stream-svc"
        yield Check("warning", "state", message, "To start a second one, give it another --state-dir.")


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
