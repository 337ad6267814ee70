"""A problem that like groups share, and its finding, which is named for the first of them.

None has culprits: the cure is a setting or a placement, and draining a card would make it worse.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stream_svc.model.findings import Confidence, Finding
from stream_svc.model.job import Group
from stream_svc.topology.hccl.traffic import Traffic

MAX_NAMED = 8  # groups, ranks or values quoted in one finding


class Problem(NamedTuple):
    check: str
    groups: set[int]
    what: str  # completes a sentence whose subject is the groups
    action: str
    evidence: dict[str, Any]
    confidence: Confidence = "high"

    def concerns(self, op: str, groups: set[int]) -> bool:
        return op in self.evidence.get("ops", [op]) and not self.groups.isdisjoint(groups)


def as_finding(problem: Problem, groups: Mapping[int, Group]) -> Finding:
    affected = in_order(problem.groups, groups)
    name, role, others = affected[0].label, affected[0].role, len(affected) - 1
    who = f"group {name}" + (f" ({role})" if role else "") + (f" and {others} more" if others else "")
    return Finding(
        id=f"algorithm/{name}/{problem.check}",
        kind="algorithm",
        subject=name,
        group=name,
        culprits=[],
        confidence=problem.confidence,
        summary=f"In {who}, {problem.what}.",
        action=problem.action,
        evidence={
            "check": problem.check,
            "group_role": role,
            "group_count": len(affected),
            "groups": [group.label for group in affected[:MAX_NAMED]],
            **problem.evidence,
        },
    )


def in_order(keys: Iterable[int], groups: Mapping[int, Group]) -> list[Group]:
    return sorted(
        (groups.get(key) or Group(key=key) for key in keys),
        key=lambda group: (group.ranks[:1], -len(group.ranks), group.key),
    )


def groups_of(parts: Iterable[Traffic]) -> set[int]:
    return set().union(*(part.groups for part in parts))


def ops_of(parts: Iterable[Traffic]) -> list[str]:
    return sorted({part.op.label for part in parts})
