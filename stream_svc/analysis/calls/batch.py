"""The calls of many summaries, gathered so that they are worked through together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stream_svc.analysis.node.names import renumbered
from stream_svc.model.columns import UNKNOWN, Rows, Table
from stream_svc.model.summary import CALLS, SETTLED_CALLS, SETTLED_RANKS


class CallTables(NamedTuple):
    """Each has the columns `rank` and `end_ns`, which tell whose a row is, and of which attempt."""

    calls: Rows
    settled_calls: Rows
    settled_ranks: Rows

    @property
    def size(self) -> int:
        return sum(map(len, self))

    def where(self, wanted: Callable[[Rows], Rows]) -> "CallTables":
        return CallTables(*(rows.compress(wanted(rows)) for rows in self))


class CallBatch:
    def __init__(self) -> None:
        self.size = 0
        self._parts: list[CallTables] = []
        self._strings: list[str] = []
        self._first_strings: list[int] = []  # where each part's begin

    def add(self, tables: CallTables, strings: Sequence[str]) -> None:
        self._parts.append(tables)
        self._first_strings.append(len(self._strings))
        self._strings += strings
        self.size += tables.size

    def joined(self, number_algorithm: Callable[[str], int]) -> CallTables:
        """With the algorithms in the job's numbers."""
        return CallTables(
            self._joined(CALLS, [part.calls for part in self._parts], number_algorithm),
            self._joined(SETTLED_CALLS, [part.settled_calls for part in self._parts], number_algorithm),
            SETTLED_RANKS.join([part.settled_ranks for part in self._parts]),
        )

    def _joined(self, table: Table, parts: list[Rows], number_algorithm: Callable[[str], int]) -> Rows:
        rows = table.join(parts)
        if not len(rows):
            return rows
        rows = table.copy(rows) if any(rows is part for part in parts) else rows
        firsts = np.repeat(self._first_strings, [len(part) for part in parts])
        places = np.where(rows["algorithm"] >= 0, rows["algorithm"] + firsts, UNKNOWN)
        rows["algorithm"] = renumbered(places, lambda place: number_algorithm(self._strings[place]))
        return rows
