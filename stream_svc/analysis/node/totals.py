"""A node's cumulative counters for one job."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from stream_svc.model.activity import TaskClass
from stream_svc.model.columns import Mask, Rows, run_starts
from stream_svc.model.job import Group
from stream_svc.model.ops import Op
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.summary import DURATION_BUCKETS_NS, CollectiveTotal, Totals

# Combinations of op, algorithm and role. Each is a histogram, so further ones are counted as `other`.
MAX_COLLECTIVE_KINDS = 64
MAX_LABEL_CHARS = 48

_NO_ALGORITHM = re.compile(r"(?i)n/?a|not found|none|\d+|")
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
            self._counters[name].update(getattr(stats, name))

    def add_duplicates(self, count: int) -> None:
        self._counters["records"]["duplicate"] += count

    def add_tasks(self, tasks: Rows) -> None:
        classes = tasks["task_class"].astype(np.intp)
        counts = np.bincount(classes, minlength=len(TaskClass))
        times = np.bincount(classes, tasks["end_ns"] - tasks["start_ns"], len(TaskClass))
        for task_class in TaskClass:
            if counts[task_class]:
                _add(self._counters["tasks"], task_class.name.lower(), counts[task_class])
                _add(self._counters["task_ns"], task_class.name.lower(), times[task_class])

    def add_calls(
        self, calls: Rows, first_mention: Mask, strings: Sequence[str], groups: Mapping[int, Group]
    ) -> None:
        """A call counts when it is first mentioned, and its duration when it ends."""
        order = np.lexsort((calls["op"], calls["algorithm"], calls["group"]))
        calls, first_mention = calls.take(order), first_mention[order]
        firsts = run_starts(calls["group"], calls["algorithm"], calls["op"])
        for first, last in zip(firsts, [*firsts[1:], len(calls)], strict=True):
            alike, new = calls[first:last], first_mention[first:last]
            algorithm = alike["algorithm"][0]
            total = self._total(
                Op(alike["op"][0]).label,
                algorithm_label(strings[algorithm] if algorithm >= 0 else None),
                role_label(groups.get(int(alike["group"][0]))),
            )
            durations = (alike["end_ns"] - alike["start_ns"])[alike["end_ns"] >= 0]
            buckets = np.bincount(
                np.searchsorted(DURATION_BUCKETS_NS, durations), minlength=len(total.buckets)
            )
            total.calls += int(np.count_nonzero(new))
            total.bytes = saturated(total.bytes + int(np.maximum(alike["bytes"][new], 0).sum(dtype=float)))
            total.duration_ns = saturated(total.duration_ns + int(durations.sum(dtype=float)))
            total.buckets = (buckets + total.buckets).tolist()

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
