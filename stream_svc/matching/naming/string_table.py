"""Gives each string of a capture a number. Records hold hashes, whose strings may come a second later."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from stream_svc.formats.capture import dictionary, host
from stream_svc.formats.capture.streams import DICTIONARY
from stream_svc.matching.saved import Saved
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.columns import UNKNOWN, Mask, Rows
from stream_svc.model.job import group_key
from stream_svc.model.ops import DATA_TYPES, Op, parse_op

# Dictionary entries, and names in use. A large model has a few thousand; tasks beyond go unnamed.
MAX_NAMES = 1 << 16
# Characters in the dictionary, so that long names cannot outgrow the count.
MAX_DICTIONARY_CHARS = 8 << 20

_OP_TYPES = (
    "allReduce allGather allGatherv reduceScatter reduceScatterv broadcast reduce scatter "
    "alltoall alltoallv alltoallvc send receive batchSendRecv"
)
_KNOWN = {group_key(name): name for name in (f"hcom_{op}_" for op in _OP_TYPES.split())}
_NO_NAME = (0, (1 << 64) - 1)
_CACHE_BITS = 13
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class StringTable(Saved):
    """`values` begins with the task types, so the code of a task is the number of its type's name."""

    SAVED = ("values", "awaited", "_texts", "_chars", "_numbers", "_carry", "_collective_hashes")

    def __init__(self, task_types: list[str], journal: CaptureStats) -> None:
        self._journal = journal
        self.values = task_types + [name for name, _ in DATA_TYPES.values()]
        self.data_types = np.full(256, UNKNOWN, np.int32)
        self.data_types[list(DATA_TYPES)] = np.arange(len(task_types), len(self.values))
        self.awaited: set[int] = set()  # numbers that read as their hash until the dictionary has them
        self._texts = dict(_KNOWN)
        self._chars = 0
        self._numbers = dict.fromkeys(_NO_NAME, UNKNOWN)
        self._carry = b""
        self._collective_hashes = set(_KNOWN)
        self._cached_hashes = np.zeros(1 << _CACHE_BITS, np.uint64)
        self._cached_numbers = np.full(1 << _CACHE_BITS, UNKNOWN, np.int32)

    def feed(self, data: bytes, *, last: bool = False) -> None:
        lines, _, self._carry = (self._carry + data + b"\n" * last).rpartition(b"\n")
        self._carry = self._carry[: dictionary.MAX_LINE_BYTES]
        entries, bad = dictionary.parse_lines(lines)
        if bad:
            self._journal.reject(DICTIONARY, "bad_line", "lines are not `<hash>:<name>`", bad)
        for value, text in entries.items():
            self._learn(value, text)

    def _learn(self, value: int, text: str) -> None:
        if len(self._texts) >= MAX_NAMES or self._chars >= MAX_DICTIONARY_CHARS:
            self._journal.reject(
                DICTIONARY, "too_many_names", "too many names: the rest show as their hashes"
            )
            return
        self._chars += len(text) - len(self._texts.get(value, ""))
        self._texts[value] = text
        if text.endswith("AicpuKernel") and parse_op(text) != Op.OTHER:
            self._collective_hashes.add(value)
        if (number := self._numbers.get(value, UNKNOWN)) != UNKNOWN:
            self.values[number] = text
            self.awaited.discard(number)

    def text(self, value: int) -> str | None:
        return self._texts.get(value)

    def numbers(self, hashes: Rows) -> Rows:
        slots = (hashes * _MIXER >> 64 - _CACHE_BITS).view(np.int64)
        numbers: Rows = self._cached_numbers[slots]
        missed = np.flatnonzero(self._cached_hashes[slots] != hashes)
        if len(missed):
            distinct, which = np.unique(hashes[missed], return_inverse=True)
            numbers[missed] = np.array([self._number(value) for value in distinct.tolist()])[which]
            self._cached_hashes[slots[missed]] = hashes[missed]
            self._cached_numbers[slots[missed]] = numbers[missed]
        return numbers

    def algorithm_numbers(self, values: Rows) -> Rows:
        for value in np.unique(values[values < 1 << 16]).tolist():
            if value not in self._texts and (text := host.packed_algorithm(value)):
                self._learn(value, text)
        return self.numbers(values)

    def _number(self, value: int) -> int:
        if value not in self._numbers:
            if len(self.values) >= MAX_NAMES:
                return UNKNOWN
            self._numbers[value] = len(self.values)
            if value not in self._texts:
                self.awaited.add(len(self.values))
            self.values.append(self._texts.get(value, str(value)))
        return self._numbers[value]

    def are_awaited(self, numbers: Rows) -> Mask:
        awaited = np.zeros(len(self.values) + 1, bool)
        awaited[list(self.awaited)] = True
        return awaited[numbers]

    def are_collectives(self, hashes: Rows) -> Mask:
        """Which of these launches are named as collectives."""
        numbers = self.numbers(hashes)
        known = np.zeros(len(self.values) + 1, bool)
        named = [self._numbers.get(value, UNKNOWN) for value in self._collective_hashes]
        known[named] = True
        known[UNKNOWN] = False
        return known[numbers]


class ActivityStrings(Sequence[str]):
    """A capture's names, followed by one for each run of a collective. Few readers want those, so each is
    put together when it is asked for."""

    def __init__(self, names: list[str], runs: dict[str, Rows]) -> None:
        self._names = names
        self.first_run = len(names)
        self._runs = runs

    def __len__(self) -> int:
        return self.first_run + len(self._runs["run"])

    @overload
    def __getitem__(self, number: int) -> str: ...
    @overload
    def __getitem__(self, number: slice) -> list[str]: ...
    def __getitem__(self, number: int | slice) -> str | list[str]:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        number = range(len(self))[number]
        if number < self.first_run:
            return self._names[number]
        op_type, group, index, run = (
            int(self._runs[name][number - self.first_run]) for name in ("op_type", "group", "index", "run")
        )
        return collective_name(self._names[op_type] if op_type != UNKNOWN else "", group, index, run)


def collective_name(op_type: str, group: int, index: int, run: int) -> str:
    """As the vendor's tools name a collective."""
    return f"{op_type}_{group % 1000:03}_{index}_{run}"
