"""Any producer can send a summary, so none is trusted to stay within the limits."""

import numpy as np

from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS
from stream_svc.model.summary import DURATION_BUCKETS_NS, Summary
from stream_svc.model.text import MAX_NAME_CHARS

# Keys of one counter, and kinds of collective, from one node. Each is a series.
MAX_LABEL_VALUES = 128
MAX_TIME_NS = 2**62
_COUNTERS = ("records", "rejected", "unmatched", "tasks", "task_ns", "kernel_checks", "kernel_errors")


def validate(summary: Summary) -> None:
    calls, steps, operators = summary.calls, summary.steps, summary.operators
    ranks = [progress.rank for progress in summary.progress]
    for group in summary.groups:
        _require(0 <= group.key < 2**64 and 0 <= (group.size or 0) <= MAX_RANKS, "a group's key or size")
        ranks += (min(group.ranks), max(group.ranks)) if group.ranks else ()
    _require(not ranks or 0 <= min(ranks) <= max(ranks) < MAX_RANKS, "a rank")
    _require(min(summary.epoch, summary.sequence) >= 0, "the epoch or sequence")
    if len(calls):
        _within(calls["rank"], 0, MAX_RANKS, "a call's rank")
        _within(np.maximum(calls["peer"], calls["wait_peer"]), -1, MAX_RANKS, "a call's peer")
        _within(calls["algorithm"], -1, len(summary.strings), "a call's algorithm")
        _within(calls["end_ns"], 0, MAX_TIME_NS, "a call's time")
    if len(steps):
        _within(steps["rank"], 0, MAX_RANKS, "a step's rank")
        _within(steps["serial"], 0, 1 << 40, "a step's serial")
        _within(steps["end_ns"], -1, MAX_TIME_NS, "a step's time")
    if len(operators):
        _within(operators["name"], 0, len(summary.strings), "an operator's name")
    _validate_totals(summary)


def _validate_totals(summary: Summary) -> None:
    totals = summary.totals
    for name in _COUNTERS:
        if counter := getattr(totals, name):
            short = len(counter) <= MAX_LABEL_VALUES and max(map(len, counter)) <= MAX_NAME_CHARS
            _require(short and min(counter.values()) >= 0, f"the total of {name}")
    _require(len(totals.collectives) <= MAX_LABEL_VALUES, "the number of kinds of collective")
    for total in totals.collectives:
        _require(len(total.buckets) == len(DURATION_BUCKETS_NS) + 1, "the number of buckets")
        _require(
            min(total.calls, total.bytes, total.duration_ns, *total.buckets) >= 0, "a total of collectives"
        )
        _require(max(len(total.op), len(total.algorithm), len(total.role)) <= MAX_NAME_CHARS, "a label")


def _within(column: np.ndarray, lowest: int, beyond: int, what: str) -> None:
    _require(lowest <= column.min() and column.max() < beyond, what)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"{what} is out of range")
