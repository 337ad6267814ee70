"""What one file of an export says, before it is joined with the others."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stream_svc.model.activity import COLLECTIVES, STEP_MARKS, STEP_TOTALS, TASKS, LinkType
from stream_svc.model.arrays import find
from stream_svc.model.columns import UNKNOWN, Columns, Ints, Rows, Strings, Table, run_starts
from stream_svc.model.errors import InputError
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.ops import Op, parse_op
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.text import clipped

# An operation's name holds the last three digits of its group's hash. They serve as the key of a group
# whose whole hash no file gives.
SHORT_KEYS = 1000

# Communicators of one rank. Frameworks create a few dozen.
MAX_GROUPS = 4096

# Traffic within a group. `source` and `target` are places in it; they are equal for an on-chip copy.
LINKS = Table(
    group="u8", index="i4", source="i4", target="i4", bytes="i8", duration_ns="i8", link="u1", op="u1"
)

_LINK_TYPES = {
    "HCCS": LinkType.HCCS,
    "HCCS_SW": LinkType.HCCS,
    "PCIE": LinkType.PCIE,
    "SIO": LinkType.SIO,
    "RDMA": LinkType.RDMA,
    "ROCE": LinkType.RDMA,
    "STANDARD_ROCE": LinkType.RDMA,
    "UB": LinkType.UB,
}
# Places in an index for each key that is looked up. Beyond this, searching costs less.
_SPARSEST = 4
_CALL_NAME = re.compile(r"(.*?)_(\d{1,3})_(-?\d{1,9})(?:_(\d{1,9}))?", re.ASCII)


@dataclass
class ParseContext:
    """Where parsers put their strings and complaints. The files of one export take turns as its `path`."""

    path: str
    stats: ReadStats = field(default_factory=ReadStats)
    strings: Strings = field(default_factory=Strings)
    task_details: bool = True  # see `ReadOptions`

    def reject_row(self, where: str, error: InputError, count: int = 1) -> None:
        self.stats.reject(self.path, error.reason or "bad_row", f"{clipped(where, 120)}: {error}", count)


@dataclass(kw_only=True)
class Part:
    """One file's data on one rank or device. Peers are places in their group, unless `peers_are_ranks`."""

    info: RankInfo = field(default_factory=RankInfo)
    groups: list[Group] = field(default_factory=list)
    tasks: Rows = field(default_factory=TASKS.rows)
    collectives: Rows = field(default_factory=COLLECTIVES.rows)
    step_marks: Rows = field(default_factory=STEP_MARKS.rows)
    step_totals: Rows = field(default_factory=STEP_TOTALS.rows)
    links: Rows = field(default_factory=LINKS.rows)  # from a matrix
    rough_links: Rows = field(default_factory=LINKS.rows)  # lacking the peers, or the RDMA traffic
    peers_are_ranks: bool = False


@dataclass
class Contents:
    parts: list[Part] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)  # those that belong to no one part


def distinct(column: Rows) -> Rows:
    """As `np.unique`, whose hash table is several times slower than this sort."""
    ordered = np.sort(column)
    values: Rows = ordered[run_starts(ordered)]
    return values


def look_up(keys: Ints, table_keys: Ints, values: Ints) -> Ints:
    """For each key the value in the first row that has it, or `UNKNOWN`."""
    table = Columns(key=table_keys, value=values).where(table_keys != UNKNOWN).sorted_by("key")
    if table.size and (lowest := int(table["key"][0])) >= 0:
        span = int(table["key"][-1]) - lowest + 1
        if span <= _SPARSEST * len(keys):  # as ids are mostly counted up
            firsts, by_key = run_starts(table["key"]), np.full(span + 2, UNKNOWN)
            by_key[table["key"].take(firsts) - lowest + 1] = table["value"].take(firsts)
            found: Ints = by_key.take(np.maximum(keys, UNKNOWN) - lowest + 1, mode="clip")
            return found
    return table.pick("value", find(table["key"], keys), UNKNOWN)


def mapped(column: Ints, convert: Callable[[int], int], dtype: type[np.integer[Any]] = np.int64) -> Rows:
    """`convert` of each item, called once for each distinct one."""
    values = distinct(column)
    return np.array(list(map(convert, values.tolist())), dtype)[np.searchsorted(values, column)]


def group_keys(*columns: Rows) -> list[int]:
    keys: list[int] = distinct(np.concatenate(columns)).tolist()
    if len(keys) > MAX_GROUPS:
        raise InputError(f"one rank has more than the limit of {MAX_GROUPS} communicators")
    return keys


def link_type(name: Any) -> LinkType:
    return _LINK_TYPES.get(str(name).strip().upper(), LinkType.OTHER)


@functools.lru_cache(maxsize=16384)
def split_call_name(name: str) -> tuple[str, Op, int, int, int]:
    """The op type, op, hash digits, index and run in `hcom_allReduce__612_4_1`."""
    match = _CALL_NAME.fullmatch(name)
    if match is None:
        return name.rstrip("0123456789"), parse_op(name), UNKNOWN, UNKNOWN, UNKNOWN
    return match[1], parse_op(match[1]), int(match[2]), int(match[3]), int(match[4] or UNKNOWN)


def marks_around(steps: Rows, starts_ns: Rows, ends_ns: Rows) -> Rows:
    """Steps as the spans of the device work in them. The idle time between two belongs to the later."""
    order = np.flatnonzero(steps >= 0)
    if not len(order):
        return STEP_MARKS.rows()
    order = order[np.argsort(steps[order], kind="stable")]
    firsts = run_starts(steps[order])
    marks = STEP_MARKS.rows(
        len(firsts),
        step=steps[order][firsts],
        start_ns=np.minimum.reduceat(starts_ns[order], firsts),
        end_ns=np.maximum.reduceat(ends_ns[order], firsts),
    )
    follows = (np.diff(marks["step"]) == 1) & (np.diff(marks["end_ns"]) > 0)
    marks["start_ns"][1:][follows] = marks["end_ns"][:-1][follows]
    return marks


def without_dispatchers(calls: Rows, strings: Strings) -> Rows:
    """An AICPU kernel that dispatches a collective can be listed beside it, as if it were a second call."""
    types = [number for number in distinct(calls["op_type"]) if number >= 0]
    is_dispatcher = np.isin(calls["op_type"], [n for n in types if "aicpu" in strings.values[n].lower()])
    if is_dispatcher.all() or not is_dispatcher.any():
        return calls
    proper = np.sort(calls[~is_dispatcher], order="start_ns")
    begun = np.searchsorted(proper["start_ns"], calls["end_ns"])
    overlaps = (begun > 0) & (np.maximum.accumulate(proper["end_ns"])[begun - 1] > calls["start_ns"])
    kept: Rows = calls[~(is_dispatcher & overlaps)]
    return kept
