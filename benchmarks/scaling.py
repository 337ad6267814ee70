"""Ten times the work may cost twelve times the time: `python -m benchmarks.scaling`.

Both halves of the analysis, and the rendering of their results, run on activities made in memory: a sidecar
for each 8 ranks, and one live aggregator that closes three windows. Each case is run at two sizes, with and
without sequence numbers and step marks. The figure is CPU time, the best of two runs; its baseline is the
smaller size. The smaller size is large enough that fixed costs do not flatter the ratio much.
"""

import sys
import time
from typing import NamedTuple

import numpy as np

from stream_svc.analysis.aggregator import Aggregator
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, Activity
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.job import RankInfo
from stream_svc.model.ops import Op
from stream_svc.model.options import AnalysisOptions
from stream_svc.outputs.publication import publish
from tests.support.activities import NOW_S, SECOND, START_NS, group, kernels, summarise

TARGET = 12
CARDS, WINDOWS, STEPS_A_WINDOW = 8, 3, 5


class Size(NamedTuple):
    ranks: int
    calls: int  # of a rank in a step, each after a kernel
    groups: int  # of each node; its calls take them in turn


CASES = {
    "records": (Size(8, 1000, 1), Size(8, 10_000, 1)),
    "ranks": (Size(48, 50, 1), Size(480, 50, 1)),
    "groups": (Size(16, 25, 24), Size(16, 250, 240)),
}


def activities(size, node, window, stated):
    """The last call of each step is a larger one, of all ranks. Each node has a clock of its own."""
    ranks = range(node * CARDS, (node + 1) * CARDS)
    groups = [group(f"tp{node}/{k}", ranks, "tp") for k in range(size.groups)]
    groups.append(group("all", range(size.ranks), "dp"))
    place = np.tile(np.arange(size.calls), STEPS_A_WINDOW)
    step = window * STEPS_A_WINDOW + np.arange(len(place)) // size.calls
    is_last, period_ns = place == size.calls - 1, SECOND // size.calls
    starts = START_NS + node * 37_000_000 + step * SECOND + place * period_ns
    ends = starts + period_ns - np.random.default_rng(window).integers(0, period_ns // 4, len(place))
    calls = COLLECTIVES.rows(
        len(place),
        start_ns=starts + period_ns // 2,
        end_ns=ends,
        group=np.array([each.key for each in groups], np.uint64)[np.where(is_last, -1, place % size.groups)],
        seq=np.where(is_last, step, step * size.calls + place) if stated else UNKNOWN,
        bytes=np.where(is_last, 1 << 28, 1 << 20),
        op=Op.ALL_REDUCE,
    )
    begun = starts[place == 0]
    marks = STEP_MARKS.rows(len(begun), step=step[is_last], start_ns=begun, end_ns=ends[is_last])
    return [
        Activity(
            info=RankInfo(rank=rank, world_size=size.ranks, node=f"node{node}"),
            origin="memory",
            strings=["matmul"],
            groups=groups if window == 0 and rank == ranks[0] else [],
            tasks=kernels(starts, calls["start_ns"]),
            collectives=calls,
            step_marks=marks if stated else marks[:0],
        )
        for rank in ranks
    ]


def cpu_seconds(size, stated):
    aggregator, spent_s = Aggregator(AnalysisOptions(), live=True), 0.0
    sidecars = [Summariser("job", f"node{node}", 1) for node in range(size.ranks // CARDS)]
    for window in range(WINDOWS):
        now_s = NOW_S + window * STEPS_A_WINDOW
        inputs = [activities(size, node, window, stated) for node in range(len(sidecars))]
        started_s = time.process_time()
        for sidecar, own in zip(sidecars, inputs, strict=True):
            aggregator.ingest(summarise(sidecar, *own, now_s=now_s), now_s)
        [result] = aggregator.evaluate(now_s)
        publish([result])
        spent_s += time.process_time() - started_s
    if result.report.counts.collectives != size.ranks * size.calls * STEPS_A_WINDOW * WINDOWS:
        sys.exit("the count of collectives is wrong")
    if result.unaligned_calls or not result.bus_totals or not result.report.steps_seen:
        sys.exit(f"{size}: {result.unaligned_calls} calls unaligned, {result.report.steps_seen} steps found")
    return spent_s


def main():
    ratios = []
    for name, sizes in CASES.items():
        for stated in (True, False):
            small_s, large_s = (min(cpu_seconds(size, stated) for _ in range(2)) for size in sizes)
            ratios.append(large_s / small_s)
            print(
                f"ten times the {name:<8}{'numbered' if stated else 'aligned':<9} {ratios[-1]:5.1f} times "
                f"the time (target: at most {TARGET}); {small_s:.2f} s and {large_s:.2f} s",
                flush=True,
            )
    sys.exit(None if max(ratios) <= TARGET else "a target was missed")


if __name__ == "__main__":
    main()
