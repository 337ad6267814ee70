import re
from dataclasses import dataclass

from stream_svc.model.errors import InputError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """`HOST:PORT`. As in Prometheus, `:PORT` is every interface. A bare port is on loopback."""
    host, colon, port = text.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise InputError(f"`{text}` is not HOST:PORT, such as 127.0.0.1:9847")
    return Address(host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"), int(port))
