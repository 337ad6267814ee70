"""Where a broker is, and how to prove who we are. Files are read at each connection, so they can rotate."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from stream_svc.formats.text import decode_text
from stream_svc.model.errors import InputError
from stream_svc.transport.topics import DEFAULT_PREFIX, Topics

PORTS = {"mqtt": 1883, "mqtts": 8883}
# MQTT's own limit.
MAX_PASSWORD_BYTES = 65_535


@dataclass(frozen=True, kw_only=True)
class Credentials:
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: Path | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


class Broker:
    """From `mqtt[s]://[USER@]HOST[:PORT][/PREFIX]`. Its `str` leaves out the user and the password."""

    def __init__(self, url: str, credentials: Credentials) -> None:
        try:
            parts = urlsplit(url)
            self.port = parts.port or PORTS[parts.scheme]
            self.host = (parts.hostname or "").encode("idna").decode()
        except (ValueError, KeyError):
            self.host = ""
        # A password with an unescaped `/`, `?` or `#` spills into the later parts.
        if not self.host or parts.scheme not in PORTS or "@" in parts.path + parts.query or "#" in url:
            raise InputError("a broker's URL is mqtt://HOST[:PORT][/PREFIX], or mqtts://... for TLS")
        prefix = unquote(parts.path).strip("/") or DEFAULT_PREFIX
        if not prefix.isprintable() or set(prefix) & set("+#$"):
            raise InputError("the topic prefix in a broker's URL cannot hold +, # or $")
        self.topics = Topics(prefix)
        self.node = parse_qs(parts.query).get("node", [None])[0]  # of a source: whose records to take
        self.username = unquote(parts.username) if parts.username else credentials.username
        self._password = unquote(parts.password) if parts.password else credentials.password
        self._credentials = credentials
        self._is_tls = parts.scheme == "mqtts"
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._check()

    def __str__(self) -> str:
        return self._shown

    def password(self) -> str | None:
        path = self._credentials.password_file
        if path is None:
            return self._password
        try:
            with path.open("rb") as file:
                return decode_text(file.read(MAX_PASSWORD_BYTES)).rstrip("\r\n")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error

    def tls_context(self) -> ssl.SSLContext | None:
        """It verifies the broker's certificate and name, always."""
        if not self._is_tls:
            return None
        files = self._credentials
        try:
            context = ssl.create_default_context(cafile=files.ca_file)
        except OSError as error:
            raise InputError(f"{files.ca_file}: not a readable PEM certificate: {error}") from error
        try:
            if files.cert_file is not None:
                # Without a password, OpenSSL would wait on the terminal for that of an encrypted key.
                context.load_cert_chain(files.cert_file, files.key_file, password="")
        except OSError as error:
            names = " and ".join(str(path) for path in (files.cert_file, files.key_file) if path)
            raise InputError(f"{names}: not a PEM certificate with its unencrypted key: {error}") from error
        return context

    def _check(self) -> None:
        files = self._credentials
        if not self._is_tls and (files.ca_file or files.cert_file):
            raise InputError(f"{self} is not encrypted, yet certificates are given; use mqtts://")
        if files.key_file and not files.cert_file:
            raise InputError("--key-file needs --cert-file")
        self.password()
        self.tls_context()


def is_broker_url(text: str) -> bool:
    return text.lower().startswith(tuple(f"{scheme}://" for scheme in PORTS))
