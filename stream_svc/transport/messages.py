"""The messages on the wire, as proto/README.md defines them. Add optional fields; rename nothing."""

import functools
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from stream_svc.model.errors import InputError
from stream_svc.model.findings import Finding
from stream_svc.model.job import MAX_RANKS, RankInfo
from stream_svc.model.logs import LoggedRank
from stream_svc.model.read_stats import InputNote, Notice
from stream_svc.model.summary import MAX_UNREADABLE, LastState, RankProgress, Totals

VERSION = 1
MAX_MESSAGE_BYTES = 16 << 20

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Rank = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Decoded = TypeVar("Decoded")


class Versioned(msgspec.Struct, kw_only=True):
    v: int


class Packed(Versioned, kw_only=True):
    """A summary or a snapshot."""

    epoch: Count
    sequence: Count
    details: bytes  # `Details`, deflated
    tables: bytes  # a map of `PackedTable`, deflated


class Heartbeat(Versioned, kw_only=True):
    epoch: Count
    sequence: Count


class Hello(Versioned, kw_only=True):
    buckets: Annotated[list[Count], Meta(max_length=256)]
    within_s: Annotated[float, Meta(ge=0, le=3600)]


class Request(Versioned, kw_only=True):
    action: str  # `snapshot`, `settle` or `expire`; others are ignored
    job: str
    epoch: Count
    sequence: Count


class Chunk(Versioned, kw_only=True):
    offset: Count
    data: bytes


class PackedGroup(msgspec.Struct, kw_only=True, omit_defaults=True):
    key: Annotated[int, Meta(ge=0)]
    name: str | None = None
    role: str | None = None
    size: Annotated[int, Meta(ge=0, le=MAX_RANKS)] | None = None
    runs: tuple[tuple[Rank, Count, int], ...] = ()  # first, count, stride


class Details(msgspec.Struct, kw_only=True, omit_defaults=True):
    totals: Totals
    last_data_s: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    ranks: Annotated[list[RankInfo], Meta(max_length=MAX_RANKS)] = []
    groups: Annotated[list[PackedGroup], Meta(max_length=MAX_RANKS)] = []
    progress: Annotated[list[RankProgress], Meta(max_length=MAX_RANKS)] = []
    strings: Annotated[list[str], Meta(max_length=1 << 15)] = []
    findings: Annotated[list[Finding], Meta(max_length=1024)] = []
    notices: Annotated[list[Notice], Meta(max_length=1024)] = []
    inputs: Annotated[list[InputNote], Meta(max_length=1024)] = []
    unreadable: Annotated[list[Notice], Meta(max_length=MAX_UNREADABLE)] = []
    endings: Annotated[list[LastState], Meta(max_length=MAX_RANKS)] = []
    logs: Annotated[list[LoggedRank], Meta(max_length=MAX_RANKS)] = []
    offers_settling: bool = False


class PackedTable(msgspec.Struct):
    rows: Count
    columns: Annotated[dict[str, bytes], Meta(max_length=256)] = {}


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(payload: bytes, shape: type[Decoded]) -> Decoded:
    """A whole message. Its version is read first, since a later one may have any shape."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InputError(f"{len(payload)} bytes, over the limit of {MAX_MESSAGE_BYTES}", "oversized")
    version = decode_part(payload, Versioned).v
    if version != VERSION:
        raise InputError(f"version {version}; this release reads version {VERSION}", "unknown_version")
    return decode_part(payload, shape)


def decode_part(data: bytes, shape: type[Decoded]) -> Decoded:
    try:
        decoded: Decoded = _decoder(shape).decode(data)  # type: ignore[arg-type]
    except (ValueError, msgspec.DecodeError, RecursionError, OverflowError, TypeError) as error:
        raise InputError(str(error)[:200], "malformed") from error
    return decoded


@functools.cache
def _decoder(shape: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(shape)
