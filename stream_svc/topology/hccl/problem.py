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


def as_finding(problem: Problem, groups: Mapping[int, Group]) -> Finding:
    affected = sorted(
        (groups.get(key) or Group(key=key) for key in problem.groups),
        key=lambda group: (group.ranks[:1], -len(group.ranks), group.key),
    )
    name, others = affected[0].label, len(affected) - 1
    who = f"group {name}" + (f" and {others} more" if others else "")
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
            "group_count": len(affected),
            "groups": [group.label for group in affected[:MAX_NAMED]],
            **problem.evidence,
        },
    )


def groups_of(parts: Iterable[Traffic]) -> set[int]:
    return set().union(*(part.groups for part in parts))


def ops_of(parts: Iterable[Traffic]) -> list[str]:
    return sorted({part.op.label for part in parts})
