"""A few of the ranks that reported each algorithm for each kind of call, to tell who disagrees."""

import numpy as np

from stream_svc.analysis.calls.keys import KeyTable
from stream_svc.analysis.calls.lanes import Lanes
from stream_svc.analysis.calls.transfers import KIND_KEY, MAX_KINDS, kind_keys
from stream_svc.model.columns import Columns, Table, run_starts
from stream_svc.model.ops import IS_POINT_TO_POINT

MAX_REPORTERS = 8


class Reporters:
    def __init__(self, lanes: Lanes) -> None:
        self.by_kind: dict[int, list[int]] = {}  # by `KIND_KEY`
        self.sending_groups: set[int] = set()
        self._lanes = lanes
        self._seen = KeyTable(4 * MAX_KINDS, Table(unused="u1").rows(1))  # the kinds of each endpoint

    def note(self, records: Columns) -> None:
        records = records.take(run_starts(*records.only("endpoint", "op", "algorithm", "bytes").values()))
        known = len(self._seen)
        numbers = self._seen.numbers(kind_keys(records["endpoint"], records))
        if len(self._seen) == known:
            return
        rows = np.flatnonzero(numbers >= known)
        new = records.take(rows[np.unique(numbers[rows], return_index=True)[1]])
        keys, ranks = kind_keys(new["lane"], new), self._lanes.endpoints["rank"][new["endpoint"]]
        for key, rank in zip(keys.tolist(), ranks.tolist(), strict=True):
            reporters = self.by_kind.setdefault(key, [])
            if len(reporters) < MAX_REPORTERS:
                reporters.append(rank)
        sending = KIND_KEY.field(keys[IS_POINT_TO_POINT[new["op"]]], "lane")
        self.sending_groups.update(self._lanes.lanes["group"][sending].tolist())
