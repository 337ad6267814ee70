"""Gives each string of a capture a number. Records hold hashes, whose strings may come a second later."""

from collections.abc import Sequence
from typing import overload

import msgspec
import numpy as np

from stream_svc.formats.capture import dictionary, host
from stream_svc.formats.capture.streams import DICTIONARY
from stream_svc.matching.stats import CaptureStats
from stream_svc.model.arrays import distinct
from stream_svc.model.columns import UNKNOWN, Mask, Rows
from stream_svc.model.job import group_key
from stream_svc.model.name_table import NameTable
from stream_svc.model.ops import DATA_TYPES, Op, parse_op
from stream_svc.model.state import Shape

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


class StringTableState(Shape):
    values: list[str] = []  # by number
    awaited: set[int] = set()  # numbers that read as their hash until the dictionary has them
    texts: dict[int, str] = msgspec.field(default_factory=_KNOWN.copy)  # by hash
    chars: int = 0  # in `texts`
    numbers: dict[int, int] = msgspec.field(default_factory=lambda: dict.fromkeys(_NO_NAME, UNKNOWN))
    carry: bytes = b""  # the beginning of a line
    collective_hashes: set[int] = msgspec.field(default_factory=lambda: set(_KNOWN))


class StringTable:
    """`values` begins with the task types, so the code of a task is the number of its type's name."""

    def __init__(self, task_types: list[str], stats: CaptureStats, state: StringTableState) -> None:
        self._stats, self.state = stats, state
        self.values = state.values = state.values or task_types + [name for name, _ in DATA_TYPES.values()]
        self.table = NameTable(self.values)
        self.data_types = np.full(256, UNKNOWN, np.int32)
        self.data_types[list(DATA_TYPES)] = len(task_types) + np.arange(len(DATA_TYPES))
        self._cached_hashes = np.zeros(1 << _CACHE_BITS, np.uint64)
        self._cached_numbers = np.full(1 << _CACHE_BITS, UNKNOWN, np.int32)

    def feed(self, data: bytes, *, last: bool = False) -> None:
        lines, _, rest = (self.state.carry + data + b"\n" * last).rpartition(b"\n")
        self.state.carry = rest[: dictionary.MAX_LINE_BYTES]
        entries, bad = dictionary.parse_lines(lines)
        if bad:
            self._stats.reject(DICTIONARY, "bad_line", "lines are not `<hash>:<name>`", bad)
        for value, text in entries.items():
            self._learn(value, text)

    def _learn(self, value: int, text: str) -> None:
        if len(self.state.texts) >= MAX_NAMES or self.state.chars >= MAX_DICTIONARY_CHARS:
            self._stats.reject(DICTIONARY, "too_many_names", "too many names: the rest show as their hashes")
            return
        self.state.chars += len(text) - len(self.state.texts.get(value, ""))
        self.state.texts[value] = text
        if text.endswith("AicpuKernel") and parse_op(text) != Op.OTHER:
            self.state.collective_hashes.add(value)
        if (number := self.state.numbers.get(value, UNKNOWN)) != UNKNOWN:
            self.values[number], self.table = text, NameTable(self.values)
            self.state.awaited.discard(number)

    def text(self, value: int) -> str | None:
        return self.state.texts.get(value)

    def numbers(self, hashes: Rows) -> Rows:
        mixed = hashes * _MIXER
        mixed >>= 64 - _CACHE_BITS
        slots = mixed.view(np.int64)
        numbers: Rows = self._cached_numbers.take(slots)
        missed = (self._cached_hashes.take(slots) != hashes).nonzero()[0]
        if len(missed):
            values, which = distinct(hashes[missed])
            numbers[missed] = np.array([self._number(value) for value in values.tolist()])[which]
            self._cached_hashes[slots[missed]] = hashes[missed]
            self._cached_numbers[slots[missed]] = numbers[missed]
        return numbers

    def algorithm_numbers(self, values: Rows) -> Rows:
        for value in sorted(set(values[values < 1 << 16].tolist())):
            if value not in self.state.texts and (text := host.packed_algorithm(value)):
                self._learn(value, text)
        return self.numbers(values)

    def _number(self, value: int) -> int:
        if value not in self.state.numbers:
            if len(self.values) >= MAX_NAMES:
                return UNKNOWN
            self.state.numbers[value] = len(self.values)
            if value not in self.state.texts:
                self.state.awaited.add(len(self.values))
            self.values.append(self.state.texts.get(value, str(value)))
        return self.state.numbers[value]

    def are_awaited(self, numbers: Rows) -> Mask:
        awaited = np.zeros(len(self.values) + 1, bool)
        awaited[list(self.state.awaited)] = True
        return awaited[numbers]

    def are_collectives(self, hashes: Rows) -> Mask:
        """Which of these launches are named as collectives."""
        numbers = self.numbers(hashes)
        known = np.zeros(len(self.values) + 1, bool)
        named = [self.state.numbers.get(value, UNKNOWN) for value in self.state.collective_hashes]
        known[named] = True
        known[UNKNOWN] = False
        return known.take(numbers)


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
