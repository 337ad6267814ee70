"""Jobs as event lines, played through a sidecar for each node and an aggregator, on a fake clock."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.formats.lines.events import EventParser
from stream_svc.model.options import AnalysisOptions
from stream_svc.model.read_stats import ReadStats
from stream_svc.service.analyze import analyze
from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.engine import play
from stream_svc.simulator.events import EventFormat, EventWriter

EPOCH_S = 1_780_000_000


class Line(NamedTuple):
    due_s: float  # when it is written, since the job's start
    node: str
    text: str


def event(due_s, kind, *, on="node0", **fields):
    """A field such as `start_s=1.5`, in seconds since the job's start, is written as `start_ns`."""
    times = {
        key[:-1] + "ns": EPOCH_S * 10**9 + round(s * 1e9) for key, s in fields.items() if key[-2:] == "_s"
    }
    others = {key: value for key, value in fields.items() if key[-2:] != "_s"}
    return Line(due_s, on, json.dumps({"kind": kind, **others, **times}) + "\n")


def data_parallel(
    ranks=4,
    steps=10,
    *,
    device=lambda rank, step: 0.4,
    host=lambda rank, step: 0.02,
    transfer=lambda step: 0.05,
    cards=8,
    start_s=0.0,
    kinds=("rank", "group", "task", "collective", "step"),
    **stated,
):
    """What a ten-line producer writes: a gap, a kernel and an all-reduce in each step, with no jitter."""
    lines = []

    def write(due_s, kind, rank, **fields):
        if kind in kinds:
            lines.append(event(due_s, kind, on=f"node{rank // cards}", rank=rank, **fields))

    for rank in range(ranks):
        write(
            start_s,
            "rank",
            rank,
            world_size=ranks,
            node=f"node{rank // cards}",
            device=rank % cards,
            **stated,
        )
        write(start_s, "group", rank, group="dp", ranks=list(range(ranks)))
    for step in range(steps):
        begun = [start_s + host(rank, step) for rank in range(ranks)]
        arrived = [begun[rank] + device(rank, step) for rank in range(ranks)]
        end_s = max(arrived) + transfer(step)
        call = {"group": "dp", "op": "all_reduce", "seq": step, "bytes": 1 << 26}
        for rank in range(ranks):
            write(arrived[rank], "task", rank, name="matmul", start_s=begun[rank], end_s=arrived[rank])
            write(end_s, "collective", rank, **call, start_s=arrived[rank], end_s=end_s)
            write(end_s, "step", rank, step=step, start_s=start_s, end_s=end_s)
        start_s = end_s
    return lines


def end_of(lines):
    return max(line.due_s for line in lines)


class _Collector(EventWriter):
    def lines(self):
        node = self._cluster.node_name(self._rank)
        return [Line(due_ns / 1e9, node, text) for due_ns, text in self._pending]


def simulated(job, **form):
    """The simulator's lines, without exits. `form` is as for `EventFormat`."""
    cluster = Cluster(job)
    algorithms = Algorithms(cluster)
    ranks = sorted(set(range(job.world_size)) - set(job.recording.missing_ranks))
    with tempfile.TemporaryDirectory() as folder:
        writers = [_Collector(Path(folder), algorithms, rank, EventFormat(**form)) for rank in ranks]
    for step in play(cluster):
        for writer in writers:
            writer.queue(step)
    return [line for writer in writers for line in writer.lines()]


def in_bursts(lines, every_s):
    """Each node writes only now and then, at moments of its own."""
    nodes = sorted({line.node for line in lines})
    shift = {node: every_s * index / len(nodes) for index, node in enumerate(nodes)}
    return [
        line._replace(due_s=((line.due_s - shift[line.node]) // every_s + 1) * every_s + shift[line.node])
        for line in _in_order(lines)
    ]


def _in_order(lines):
    return sorted(lines, key=lambda line: line.due_s)


def analyzed(lines):
    """The report of `analyze`, on a file for each node."""
    texts = defaultdict(list)
    for line in _in_order(lines):
        texts[line.node].append(line.text)
    with tempfile.TemporaryDirectory() as folder:
        for node, text in texts.items():
            Path(folder, f"{node}.jsonl").write_text("".join(text), encoding="utf-8")
        return analyze([Path(folder)]).report


def watched(lines, *, until_s=None, window_s=5.0, dies_s=None, last_will=True):
    """The live report of each window, by its time. `dies_s` says when a node's sidecar stops."""
    dies_s, waiting = dies_s or {}, _in_order(lines)[::-1]
    until_s = until_s or end_of(lines) + window_s
    sidecars = {node: (EventParser(node), Summariser("job", node, 1)) for node in {x.node for x in lines}}
    aggregator = Aggregator(AnalysisOptions(window_s=window_s), live=True)
    reports = {}
    for window in range(1, int(until_s / window_s) + 1):
        elapsed_s, texts = window * window_s, defaultdict(list)
        now_s = EPOCH_S + elapsed_s
        while waiting and waiting[-1].due_s <= elapsed_s:
            line = waiting.pop()
            texts[line.node].append(line.text)
        for node, (parser, summariser) in sorted(sidecars.items()):
            if elapsed_s > dies_s.get(node, until_s):
                if last_will:
                    aggregator.node_alive(node, False, now_s)
                continue
            aggregator.node_alive(node, True, now_s)
            if node in texts:
                stats = ReadStats()
                parser.feed(node, "".join(texts[node]).encode(), stats)
                assert not stats.rejected, stats.notices
                summariser.add(parser.release(), now_s)
                aggregator.ingest(summariser.summary(), now_s)
        for result in aggregator.evaluate(now_s):
            reports[elapsed_s] = result.report
    return reports


def last(reports):
    return reports[max(reports)]


def of_kind(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def blamed(report, kind="slow_rank"):
    """The cause given for each rank that is named."""
    return {culprit.rank: finding.cause for finding in of_kind(report, kind) for culprit in finding.culprits}


def times_with(reports, kind):
    return [time_s for time_s, report in reports.items() if of_kind(report, kind)]


def outcome(report):
    """The kind, cause, ranks and confidence of the one stall or crash, open or past; None without one."""
    found = [each for each in (*report.findings, *report.cleared_findings) if each.kind in ("stall", "crash")]
    assert len(found) <= 1, found
    return next(((x.kind, x.cause, [each.rank for each in x.culprits], x.confidence) for x in found), None)
