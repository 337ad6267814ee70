"""What a parser accepts must get through to the report: nothing later may refuse it, or fail on it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fuzz.case import Case, folder_of, without_folders
from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.reading import Reading
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.model.summary import Summary
from stream_svc.outputs.publication import publish
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher
from stream_svc.state.history.incidents import IncidentHistory
from stream_svc.transport.codec import decode_summary, encode_summary
from stream_svc.transport.topics import MessageKind, NodeTopic
from tests.support.state import load_state

NOW_S = 1_800_000_000.0
JOB, NODE = "job", "node"

_analysed: set[int] = set()


def parser_case(name: str, seed: bytes, parse: Callable[[bytes], Iterable[Reading]]) -> Case:
    """For a parser that needs no files, and so is quick enough for long runs."""
    return Case(name, seed, lambda data: check(parse(data)), lambda data: _check_notes(parse(data)))


def file_case(
    name: str, files: Mapping[str, bytes], path: str, pack: Callable[[bytes], bytes] = bytes
) -> Case:
    """The file at `path` varies, among others that are whole. `pack` makes the file of the input."""
    return Case(name, files[path], lambda data: check(read({**files, path: pack(data)})))


def resumed_case(name: str, files: Mapping[str, bytes], path: str) -> Case:
    """The same for a file that is half written when its reader restarts."""

    def readings(data: bytes) -> Iterator[Reading]:
        with folder_of({**files, path: data[: len(data) // 2]}) as folder:
            watcher = Watcher([folder], KINDS, ReadOptions(), live=True)
            while watcher.busy:
                yield from (update.result for update in watcher.round())
            (folder / path).write_bytes(data)
            yield from _to_the_end(folder, watcher.take_changes())

    return Case(name, files[path], lambda data: check(readings(data)))


def read(files: Mapping[str, bytes]) -> Iterator[Reading]:
    with folder_of(files) as folder:
        yield from _to_the_end(folder, {})


def _to_the_end(folder: Path, saved: Mapping[str, bytes | None]) -> Iterator[Reading]:
    watcher = Watcher([folder], KINDS, ReadOptions(task_details=False), live=False)
    watcher.load({key: state for key, state in saved.items() if state})
    return (update.result for update in watcher.follow())


def check(readings: Iterable[Reading]) -> None:
    """Many inputs are read alike, and analysing costs more than reading, so each result is analysed once."""
    readings = list(readings)
    _check_notes(readings)
    if (digest := _digest(readings)) not in _analysed:
        analyse(readings)
        _analysed.add(digest)


def _check_notes(readings: Iterable[Reading]) -> None:
    stats = ReadStats()
    for reading in readings:
        stats.add(reading.stats)
    explained = {notice.reason for notice in stats.notices if notice.message}
    assert (+stats.rejected).keys() <= explained, f"{stats.rejected} is counted and not explained"
    pack_state({"notes": [*stats.notices, *stats.inputs]})  # they quote the input, and must fit the wire


def _digest(readings: list[Reading]) -> int:
    parts: list[Any] = []
    for reading in readings:
        parts += (reading.groups, reading.findings, reading.logs)
        parts.append([notice.reason for notice in reading.stats.notices])
        for activity in reading.activities:
            parts += vars(replace(activity, origin="", strings=(), kernel_names=None)).values()
            names = [*activity.tasks["name"], *activity.collectives["algorithm"]]
            parts.append([activity.strings[name] for name in names if name >= 0])
    text = repr([part.tobytes() if isinstance(part, np.ndarray) else part for part in parts])
    return hash(without_folders(text))


def analyse(readings: Iterable[Reading]) -> dict[str, Any]:
    """Through a node that restarts once, the wire and an aggregator. Gives the report."""
    summariser, aggregator = Summariser(JOB, NODE, 1), Aggregator(AnalysisOptions(), live=False)
    for reading in readings:
        summariser.add(reading, NOW_S)
        aggregator.ingest(_sent(summariser.summary()), NOW_S)
    restarted = Summariser(JOB, NODE, 1)
    load_state(restarted, unpack_state(pack_state(summariser.save())))
    aggregator.ingest(_sent(restarted.summary(final=True)), NOW_S)
    aggregator.ingest(_sent(restarted.snapshot()), NOW_S)
    report: dict[str, Any] = conclude(aggregator, NOW_S, final=True).get(JOB, {})
    return report


def conclude(aggregator: Aggregator, now_s: float, *, final: bool) -> dict[str, Any]:
    """The reports, by job."""
    results, history = (
        aggregator.evaluate(now_s, final=final),
        IncidentHistory(AnalysisOptions(), on_disk=True),
    )
    history.record(results, now_s)
    publication = publish(results, history.cards.recent_device_faults)
    pack_state(aggregator.save())
    return {job: json.loads(report) for job, report in publication.reports.items()}


def _sent(summary: Summary) -> Summary:
    kind = MessageKind.SNAPSHOT if summary.is_snapshot else MessageKind.SUMMARY
    return decode_summary(NodeTopic(kind, NODE, JOB), encode_summary(summary))
