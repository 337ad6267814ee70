"""Members of one group that do not agree on its algorithm."""

from collections.abc import Mapping
from itertools import combinations

from stream_svc.model.job import Group
from stream_svc.topology.hccl.names import (
    COLLECTIVES,
    parse_reported,
)
from stream_svc.topology.hccl.problem import MAX_NAMED, Problem, groups_of
from stream_svc.topology.hccl.situation import JobFacts
from stream_svc.topology.hccl.traffic import Traffic, grouped


def reported_differently(alike: list[Traffic]) -> Problem | None:
    found: dict[int, tuple[str, dict[str, list[int]]]] = {}
    hccl = [each for each in alike if parse_reported(each.reported or "")]
    for parts in grouped(hccl, lambda each: (each.situation, each.op, each.size_class)).values():
        for one, other in combinations(parts[:MAX_NAMED], 2):
            if _conflict(one, other):
                theirs = {row.group: row.reporters for row in other.rows}
                found |= {
                    row.group: (
                        one.op.label,
                        {
                            str(one.reported): sorted(row.reporters),
                            str(other.reported): sorted(theirs[row.group]),
                        },
                    )
                    # A rank in both rows changed its answer between calls, which is no disagreement.
                    for row in one.rows
                    if row.reporters
                    and theirs.get(row.group)
                    and set(row.reporters).isdisjoint(theirs[row.group])
                }
    if not found:
        return None
    op, sides = min(found.values(), key=lambda each: min(each[1].values()))
    return _disagreement(set(found), f"ranks report different algorithms for {op}", sides)


def _conflict(one: Traffic, other: Traffic) -> bool:
    pairs = zip(*(parse_reported(each.reported or "") or () for each in (one, other)), strict=False)
    results = {one.verdict.result, other.verdict.result}
    # Each member of an uneven group configures from its own view, and the AI CPU reports by call.
    own_views = results == {"match"} and str(one.verdict.expected) != str(other.verdict.expected)
    own_views &= len(one.situation.shape or ()) > 1
    by_call = "runtime_override" in results and "mismatch" not in results
    return any(mine != theirs for mine, theirs in pairs) and not own_views and not by_call


def set_differently(facts: JobFacts, groups: Mapping[int, Group], alike: list[Traffic]) -> Problem | None:
    if len(facts.requests) < 2:
        return None
    unsettled = [each for each in alike if each.situation.requests is None and each.situation.chips != ()]
    found: dict[int, dict[str, list[int]]] = {}
    for op, parts in grouped(unsettled, lambda each: COLLECTIVES[each.op]).items():
        asked = {text: requests.of(op).effective for text, requests in facts.requests.items() if requests}
        for key in groups_of(parts) & groups.keys() - found.keys():
            sides: dict[str, list[int]] = {}
            for rank in facts.members(groups[key]):
                if (text := facts.hccl_algos.get(rank)) in asked:
                    sides.setdefault(text, []).append(rank)
            if len({asked[text] for text in sides}) > 1:
                found[key] = {f'"{text}"': ranks for text, ranks in sides.items()}
    if not found:
        return None
    first = min(found.values(), key=lambda sides: min(sides.values()))
    return _disagreement(set(found), "ranks were started with different values of HCCL_ALGO", first)


def _disagreement(groups: set[int], what: str, sides: dict[str, list[int]]) -> Problem:
    shown = {value: ranks[:MAX_NAMED] for value, ranks in sorted(sides.items())[:MAX_NAMED]}
    return Problem(
        "ranks_disagree",
        groups,
        f"{what}: " + " against ".join(f"{value} on rank {ranks[0]}" for value, ranks in shown.items()),
        "Give every rank the same HCCL_ALGO and the same CANN release.",
        {"ranks": shown},
    )
