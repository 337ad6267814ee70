"""A node's cumulative counters for one job."""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from stream_svc.model.activity import TaskClass
from stream_svc.model.columns import Ints, Mask, Rows, run_lengths, run_starts
from stream_svc.model.job import Group
from stream_svc.model.ops import Op
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.summary import DURATION_BUCKETS_NS, CollectiveTotal, Totals

# Combinations of op, algorithm and role. Each is a histogram, so further ones are counted as `other`.
MAX_COLLECTIVE_KINDS = 64
MAX_LABEL_CHARS = 48

_NO_ALGORITHM = re.compile(r"(?i)n/?a|not found|none|\d+|")
_BUCKETS_NS = np.array(DURATION_BUCKETS_NS)
_CLASS_LABELS = [task_class.name.lower() for task_class in TaskClass]
_OP_LABELS = {op.value: op.label for op in Op}
_TALLIED = ("records", "rejected", "unmatched", "kernel_checks", "kernel_errors", "mishaps")


def algorithm_label(reported: str | None) -> str:
    return "unknown" if _NO_ALGORITHM.fullmatch(reported or "") else (reported or "")[:MAX_LABEL_CHARS]


def role_label(group: Group | None) -> str:
    return group.role[:MAX_LABEL_CHARS] if group and group.role else "unknown"


class NodeTotals:
    def __init__(self, saved: Totals | None = None) -> None:
        saved = saved or Totals()
        self._counters = {
            name: Counter[str](getattr(saved, name)) for name in (*_TALLIED, "tasks", "task_ns")
        }
        self._collectives = {(total.op, total.algorithm, total.role): total for total in saved.collectives}

    def add_tally(self, stats: ReadStats) -> None:
        for name in _TALLIED:
            if counts := getattr(stats, name):
                self._counters[name].update(counts)

    def add_duplicates(self, count: int) -> None:
        self._counters["records"]["duplicate"] += count

    def add_tasks(self, classes: Rows, durations: Ints) -> None:
        classes = classes.astype(np.intp)
        counts, times = np.bincount(classes).tolist(), np.bincount(classes, durations).tolist()
        for label, count, time in zip(_CLASS_LABELS, counts, times, strict=False):
            if count:
                _add(self._counters["tasks"], label, count)
                _add(self._counters["task_ns"], label, time)

    def add_calls(
        self, calls: Rows, first_mention: Mask, strings: Sequence[str], groups: Mapping[int, Group]
    ) -> None:
        """A call counts when it is first mentioned, and its duration when it ends."""
        order = np.lexsort((calls["op"], calls["algorithm"], calls["group"]))
        keys, algorithms, ops = (calls[name].take(order) for name in ("group", "algorithm", "op"))
        firsts = run_starts(keys, algorithms, ops)
        ends, new = calls["end_ns"].take(order), first_mention.take(order)
        durations, has_ended = ends - calls["start_ns"].take(order), ends >= 0
        width = len(_BUCKETS_NS) + 1
        cells = np.arange(0, len(firsts) * width, width).repeat(run_lengths(firsts, len(order)))
        cells += _BUCKETS_NS.searchsorted(durations)
        columns = (
            keys[firsts],
            algorithms[firsts],
            ops[firsts],
            np.add.reduceat(new, firsts, dtype=np.int64),
            np.add.reduceat(np.maximum(calls["bytes"].take(order), 0) * new, firsts, dtype=float),
            np.add.reduceat(durations * has_ended, firsts, dtype=float),
            np.bincount(cells[has_ended], minlength=len(firsts) * width).reshape(-1, width),
        )
        for key, algorithm, op, count, size, time, buckets in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            total = self._total(
                _OP_LABELS[op],
                algorithm_label(strings[algorithm] if algorithm >= 0 else None),
                role_label(groups.get(key)),
            )
            total.calls += count
            total.bytes = saturated(total.bytes + int(size))
            total.duration_ns = saturated(total.duration_ns + int(time))
            total.buckets = list(map(operator.add, total.buckets, buckets))

    def _total(self, op: str, algorithm: str, role: str) -> CollectiveTotal:
        key = (op, algorithm, role)
        if key not in self._collectives and len(self._collectives) >= MAX_COLLECTIVE_KINDS:
            key = (op, "other", "other")
        if key not in self._collectives:
            self._collectives[key] = CollectiveTotal(*key, 0, 0, 0, [0] * (len(DURATION_BUCKETS_NS) + 1))
        return self._collectives[key]

    def current(self) -> Totals:
        return Totals(
            collectives=[msgspec.structs.replace(total) for total in self._collectives.values()],
            **{
                name: {key: int(value) for key, value in counter.items() if value}
                for name, counter in self._counters.items()
            },
        )


def _add(counter: Counter[str], key: str, amount: float) -> None:
    counter[key] = saturated(counter[key] + int(amount))


def saturated(value: int) -> int:
    """Absurd sizes and times in the input must not push a total past what the wire can carry."""
    return min(value, 2**63 - 1)
