"""HCCL's rank table, versions 1.0 and 1.2."""

import json
from dataclasses import dataclass
from typing import Any

from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped
from stream_svc.topology.hccl.communicator import Place
from stream_svc.topology.hccl.names import Device

MAX_SERVER_ID_CHARS = 64  # HCCL's limit
_MAX_DIGITS = 10  # HCCL reads 32-bit numbers

_Object = dict[str, Any]


@dataclass(frozen=True)
class HcclRankTable:
    ready: bool  # false while the scheduler is still writing it
    places: tuple[Place, ...] = ()  # by rank
    warnings: tuple[str, ...] = ()  # readable here, but HCCL would refuse it


def parse_rank_table(text: str, device: Device | None = None) -> HcclRankTable:
    """The rules that depend on the chip are checked only when it is given."""
    try:
        document = json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"rank table: not JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError("rank table: expected a JSON object")
    if _text(document, "status", "") != "completed":
        return HcclRankTable(ready=False)
    return _Reader(document, device).read()


class _Reader:
    def __init__(self, document: _Object, device: Device | None) -> None:
        self._document = document
        self._chip = device
        self._places: dict[int, Place] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._address_counts: set[int] = set()
        self._warnings: dict[str, str] = {}  # the first of each kind

    def read(self) -> HcclRankTable:
        version = self._document.get("version")
        if isinstance(version, float):
            self._warn_of_number("version")
        if str(version) not in ("1.0", "1.2"):
            found = "is missing" if version is None else f"is {_quoted(version)}"
            raise _fault("version", f"{found}; only versions 1.0 and 1.2 are read")
        servers = _objects(self._document, "server_list", "")
        if "server_count" in self._document and self._number(self._document, "server_count", "") != len(
            servers
        ):
            raise _fault("server_count", f"does not equal the {len(servers)} entries of server_list")
        names = [self._server_id(server, where) for where, server in servers]
        pods = self._pods(set(names)) if str(version) == "1.2" else {}
        for name, (where, server) in zip(names, servers, strict=True):
            if pods and name not in pods:
                raise _fault(where + "server_id", f"{_quoted(name)} is in no super pod")
            local_only = len(servers) == 1 or (
                self._chip in (Device.A3, None) and len(set(pods.values())) == 1
            )
            self._read_server(server, where, name, pods.get(name), local_only)
        self._check_whole({len(server["device"]) for _, server in servers})
        places = tuple(self._places[rank] for rank in range(len(self._places)))
        return HcclRankTable(True, places, tuple(self._warnings.values()))

    def _server_id(self, server: _Object, where: str) -> str:
        name = self._name(server, "server_id", where)
        if not 1 <= len(name) <= MAX_SERVER_ID_CHARS:
            raise _fault(where + "server_id", f"must have 1 to {MAX_SERVER_ID_CHARS} characters")
        self._require_unique(where, "server_id", name)
        return name

    def _pods(self, servers: set[str]) -> dict[str, str]:
        if not self._document.get("super_pod_list"):
            return {}
        pods: dict[str, str] = {}
        for pod_where, pod in _objects(self._document, "super_pod_list", ""):
            pod_id = self._name(pod, "super_pod_id", pod_where)
            self._require_unique(pod_where, "super_pod_id", pod_id)
            for where, server in _objects(pod, "server_list", pod_where):
                name = self._name(server, "server_id", where)
                if name not in servers:
                    raise _fault(where + "server_id", f"{_quoted(name)} is not in server_list")
                self._require_unique(where, "server_id", name, scope="super pods")
                pods[name] = pod_id
        return pods

    def _read_server(self, server: _Object, at: str, name: str, pod: str | None, local_only: bool) -> None:
        has_host = bool(server.get("host_ip"))
        for where, card in _objects(server, "device", at):
            device, rank = self._number(card, "device_id", where), self._number(card, "rank_id", where)
            if self._chip is Device.A1 and device > 7:
                raise _fault(where + "device_id", f"is {device}, but a 910 server has cards 0 to 7")
            self._require_unique(where, "device_id", device, scope=name)
            self._require_unique(where, "rank_id", rank)
            if pod is not None:
                self._require_unique(
                    where, "super_device_id", self._number(card, "super_device_id", where), pod
                )
            has_address = self._read_addresses(card, where)
            if not (local_only or has_address or (has_host and self._chip is not Device.A2)):
                cause = f"{where}device_ip is missing, and HCCL needs it to reach other servers"
                self._warnings.setdefault("address", f"rank table: {cause}")
            self._places[rank] = Place(name, device, pod, has_address or has_host)

    def _read_addresses(self, card: _Object, where: str) -> bool:
        if not card.get("device_ip"):
            return False
        addresses = _text(card, "device_ip", where).split(",")
        for address in addresses:
            self._require_unique(where, "device_ip", address.strip())
        self._address_counts.add(len(addresses))
        if len(self._address_counts) > 1:
            raise _fault(where + "device_ip", "does not list as many addresses as the ranks before it")
        return True

    def _check_whole(self, server_sizes: set[int]) -> None:
        count = len(self._places)
        absent = next((rank for rank in range(count) if rank not in self._places), None)
        if absent is not None:
            raise _fault("rank_id", f"{absent} is missing; {count} ranks must be numbered 0 to {count - 1}")
        if len(server_sizes) > 1 and self._chip not in (Device.A2, Device.A3, None):
            raise _fault("server_list", f"has servers of different sizes, which {self._chip} does not allow")

    def _name(self, parent: _Object, key: str, where: str) -> str:
        if type(parent.get(key)) is int:
            self._warn_of_number(where + key)
            return str(parent[key]).encode("utf-8", "replace").decode()  # JSON allows half a surrogate pair
        return _text(parent, key, where)

    def _number(self, parent: _Object, key: str, where: str) -> int:
        digits = self._name(parent, key, where)
        if not (digits.isascii() and digits.isdigit() and len(digits) <= _MAX_DIGITS):
            raise _fault(where + key, f"is {_quoted(digits)}, not a decimal number of 32 bits")
        return int(digits)

    def _warn_of_number(self, piece: str) -> None:
        self._warnings.setdefault(
            "number", f"rank table: {piece} is a JSON number; HCCL accepts only strings"
        )

    def _require_unique(self, where: str, key: str, value: object, scope: str = "") -> None:
        if (key, scope, value) in self._seen:
            raise _fault(where + key, f"{_quoted(value)} is used twice")
        self._seen.add((key, scope, value))


def _text(parent: _Object, key: str, where: str) -> str:
    value = parent.get(key)
    if not isinstance(value, str):
        raise _fault(where + key, "is missing" if value is None else "must be a string")
    return value


def _objects(parent: _Object, key: str, where: str) -> list[tuple[str, _Object]]:
    """Each entry with the path that names it in an error."""
    entries = parent.get(key)
    if not isinstance(entries, list) or not entries or not all(isinstance(each, dict) for each in entries):
        raise _fault(where + key, "must be a list of one or more objects")
    return [(f"{where}{key}[{position}].", entry) for position, entry in enumerate(entries)]


def _quoted(value: object) -> str:
    return f"`{clipped(str(value), MAX_SERVER_ID_CHARS)}`"


def _fault(piece: str, cause: str) -> InputError:
    return InputError(f"rank table: {piece} {cause}")
