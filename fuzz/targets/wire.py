"""Messages from any producer, through the decoder and the aggregator."""

import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from fuzz.case import Case, Unsuitable, refusing, without_folders, written_by
from fuzz.pipeline import JOB, NODE, NOW_S, conclude, read
from fuzz.seeds import EVENTS, FAULTY_JOBS, RERUNS, as_json, as_lines, described, event_lines
from fuzz.targets.logs import CRASH, HANG, PLOGS
from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.settling import MIN_WORLD_SIZE
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import Notice
from stream_svc.model.summary import TABLES, Summary
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.transport import messages
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.support.export_samples import write_export

_SMALL = (
    messages.Heartbeat(v=1, epoch=1, sequence=2),
    messages.Hello(v=1, buckets=[1, 2], within_s=1.5),
    messages.Request(v=1, action="snapshot", job=JOB, epoch=1, sequence=2),
    messages.Chunk(v=1, offset=0, data=b"x"),
)


def cases() -> Iterator[Case]:
    mixed = written_by(lambda folder: (write_canary(folder, FAULTS), write_export(folder)))
    for name, files in (
        *((name, {"a.jsonl": event_lines(job)}) for name, job in FAULTY_JOBS.items()),
        ("settled", {"a.jsonl": _in_a_large_job(event_lines(FAULTY_JOBS["rank"]))}),
        ("every_kind", {"a.jsonl": as_lines(EVENTS)}),
        ("reruns", {"a.jsonl": as_lines(EVENTS + RERUNS)}),
        ("logs", {"a.log": HANG + CRASH}),
        ("plogs", PLOGS),
        ("mixed", mixed),
    ):
        take = Summariser.settled_summary if name == "settled" else lambda node: node.summary(final=True)
        details, tables = _values(_summary_of(files, take))
        payload = _message(details, tables)
        yield _case(
            f"{name}_details",
            as_json(details),
            described(functools.partial(_message, tables=tables)),
            payload,
        )
        yield _case(
            f"{name}_tables", as_json(tables), described(functools.partial(_message, details)), payload
        )
    packed = messages.decode(payload, messages.Packed)
    yield _case("bytes", payload, bytes, payload)
    for part in ("details", "tables"):
        pack = functools.partial(_with_part, packed, part)
        yield _case(f"{part}_bytes", zlib.decompress(getattr(packed, part)), pack, payload)
    for message in _SMALL:
        decode = functools.partial(messages.decode, shape=type(message))
        yield Case(type(message).__name__.lower(), messages.encode(message), refusing(decode))


def _case(name: str, seed: bytes, pack: Callable[[bytes], bytes], valid: bytes) -> Case:
    def feed(data: bytes) -> None:
        payload, aggregator = pack(data), Aggregator(AnalysisOptions(), live=True)
        try:
            summary = decode_summary(NodeTopic(MessageKind.SUMMARY, NODE, JOB), payload)
            aggregator.ingest(summary, NOW_S)
        except InputError as error:
            raise Unsuitable from error
        conclude(aggregator, NOW_S, final=False)
        # What it left behind must not harm a sound message.
        aggregator.ingest(decode_summary(NodeTopic(MessageKind.SUMMARY, "other", JOB), valid), NOW_S + 90)
        conclude(aggregator, NOW_S + 90, final=True)

    return Case(name, seed, feed)


def _in_a_large_job(lines: bytes) -> bytes:
    """Only there does a node settle calls."""
    return re.sub(rb'"world_size": ?\d+', b'"world_size": %d' % MIN_WORLD_SIZE, lines)


def _summary_of(files: dict[str, bytes], take: Callable[[Summariser], Summary]) -> bytes:
    summariser = Summariser(JOB, NODE, 1)
    for reading in read(files):
        summariser.add(reading, NOW_S)
    if "a.log" in files:  # in only one seed, since it keeps a job from being judged in full
        summariser.note_unreadable([Notice("b.log", "unreadable", "permission denied")])
    return encode_summary(take(summariser))


def _values(payload: bytes) -> tuple[Any, Any]:
    summary = decode_summary(NodeTopic(MessageKind.SUMMARY, NODE, JOB), payload)
    details = msgspec.msgpack.decode(zlib.decompress(messages.decode(payload, messages.Packed).details))
    tables = {name: getattr(summary, name) for name in TABLES}
    return json.loads(without_folders(json.dumps(details))), {
        name: [{column: row[column].tolist() for column in rows.dtype.names} for row in rows]
        for name, rows in tables.items()
    }


def _message(details: Any, tables: Any) -> bytes:
    packed = {}
    for name, rows in tables.items():
        table = TABLES[name]
        columns = {column: [row[column] for row in rows] for column in table.names}
        filled = table.rows(len(rows), **columns) if rows else table.rows()
        # Each column's bytes of equal weight go side by side.
        planes = {
            c: filled[c].copy().view("u1").reshape(-1, table.dtype[c].itemsize).T.tobytes()
            for c in table.names
        }
        packed[name] = messages.PackedTable(len(rows), planes)
    details, tables = (zlib.compress(messages.encode(part)) for part in (details, packed))
    return messages.encode(messages.Packed(v=1, epoch=1, sequence=1, details=details, tables=tables))


def _with_part(packed: messages.Packed, part: str, data: bytes) -> bytes:
    return messages.encode(msgspec.structs.replace(packed, **{part: zlib.compress(data)}))
