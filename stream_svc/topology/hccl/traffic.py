"""A job's calls, summed over like groups, so that each kind is judged once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from stream_svc.model.calls import CallStats
from stream_svc.model.job import Group
from stream_svc.model.ops import Op
from stream_svc.topology.hccl.cost import model_seconds
from stream_svc.topology.hccl.names import COLLECTIVES
from stream_svc.topology.hccl.prediction import Prediction, predictions
from stream_svc.topology.hccl.situation import JobFacts, Situation
from stream_svc.topology.hccl.verdict import Verdict, judge

UNKNOWN = "unknown"
_Key = TypeVar("_Key")


@dataclass
class Traffic:
    situation: Situation
    role: str
    op: Op
    reported: str | None
    size_class: str | None
    rows: list[CallStats] = field(default_factory=list)

    @cached_property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows)

    @cached_property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    @cached_property
    def transfer_seconds(self) -> float:
        return sum(row.transfer_ns for row in self.rows) / 1e9

    @cached_property
    def groups(self) -> set[int]:
        return {row.group for row in self.rows}

    @property
    def audited(self) -> bool:
        return self.op in COLLECTIVES and self.situation.size != 1

    @property
    def mean_bytes(self) -> int | None:
        return self.bytes // self.calls if self.calls and self.size_class else None

    @cached_property
    def verdict(self) -> Verdict:
        if not self.audited:
            return Verdict("unknown", "HCCL chooses no algorithm for it")
        return judge(self.situation, COLLECTIVES[self.op], self.reported)

    @cached_property
    def predicted(self) -> tuple[Prediction, ...]:
        """Nothing after a mismatch: a prediction starts from a triple that HCCL evidently does not have."""
        view = self.verdict.view
        if view is None or self.mean_bytes is None or self.verdict.result == "mismatch":
            return ()
        return predictions(view, COLLECTIVES[self.op], self.mean_bytes)

    @cached_property
    def model_seconds(self) -> float | None:
        """For all the calls, with the faster prediction where there are two."""
        view, size = self.verdict.view, self.mean_bytes
        if view is None or size is None:
            return None
        times = [model_seconds(view, COLLECTIVES[self.op], plan, size) for plan in self.predicted]
        return min((time * self.calls for time in times if time is not None), default=None)


def sum_traffic(facts: JobFacts, groups: Mapping[int, Group], calls: Iterable[CallStats]) -> list[Traffic]:
    known: dict[int, tuple[Situation, str]] = {}
    kinds: dict[tuple[object, ...], Traffic] = {}
    for row in calls:
        if (about := known.get(row.group)) is None:
            group = groups.get(row.group) or Group(key=row.group)
            about = known[row.group] = facts.situation(group), group.role or UNKNOWN
        key = *about, row.op, row.algorithm, row.size_class
        if (traffic := kinds.get(key)) is None:
            traffic = kinds[key] = Traffic(*key)
        traffic.rows.append(row)
    return list(kinds.values())


def grouped(traffic: Iterable[Traffic], key: Callable[[Traffic], _Key]) -> dict[_Key, list[Traffic]]:
    result: dict[_Key, list[Traffic]] = {}
    for each in traffic:
        result.setdefault(key(each), []).append(each)
    return result
