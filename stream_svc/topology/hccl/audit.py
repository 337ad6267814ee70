"""Whether a job's collectives use the algorithms that they should, and how well those do."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stream_svc.model.calls import CallStats
from stream_svc.model.findings import Finding
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.options import HcclOptions
from stream_svc.model.report import AlgorithmRow, BandwidthRow
from stream_svc.topology.hccl.efficiency import bandwidth_rows, better_setting
from stream_svc.topology.hccl.findings import find_problems
from stream_svc.topology.hccl.problem import MAX_NAMED, Problem, as_finding, groups_of, in_order
from stream_svc.topology.hccl.situation import JobFacts
from stream_svc.topology.hccl.traffic import UNKNOWN, Traffic, grouped, sum_traffic

# A job has a few dozen rows and a few roles; only input that invents names reaches these.
MAX_ROWS = 512
MAX_FINDINGS = 16
MAX_PROBLEMS = 8


class Audit(NamedTuple):
    algorithms: list[AlgorithmRow]
    bandwidth: list[BandwidthRow]
    findings: list[Finding]
    advice: list[str]  # the HCCL_ALGO to try, if any
    problems: list[str]  # sentences about an HCCL_ALGO or rank table that could not be used


def audit(
    ranks: Iterable[RankInfo], groups: Iterable[Group], calls: Iterable[CallStats], options: HcclOptions
) -> Audit:
    facts = JobFacts(ranks, options)
    by_key = {group.key: group for group in groups}
    traffic = sum_traffic(facts, by_key, calls)
    advice = better_setting(traffic)
    found = [
        (each, as_finding(each, by_key)) for each in find_problems(facts, by_key, traffic)[:MAX_FINDINGS]
    ]
    return Audit(
        _algorithm_rows(traffic, by_key, found)[:MAX_ROWS],
        bandwidth_rows(traffic)[:MAX_ROWS],
        [finding for _, finding in found],
        [advice] if advice else [],
        sorted(facts.problems)[:MAX_PROBLEMS],
    )


def _algorithm_rows(
    traffic: Sequence[Traffic], groups: Mapping[int, Group], found: list[tuple[Problem, Finding]]
) -> list[AlgorithmRow]:
    def labels(each: Traffic) -> tuple[str, ...]:
        expected, predicted = str(each.verdict.expected or UNKNOWN), "|".join(map(str, each.predicted))
        return (
            each.op.label,
            each.role,
            expected,
            each.reported or UNKNOWN,
            predicted or UNKNOWN,
            each.verdict.result,
        )

    alike = grouped((each for each in traffic if each.audited), labels)
    return [
        AlgorithmRow(
            op=op,
            group_role=role,
            expected_algorithm=expected,
            reported_algorithm=reported,
            predicted_algorithm=predicted,
            result=parts[0].verdict.result,
            groups=len(groups_of(parts)),
            reason=parts[0].verdict.reason,
            group_names=[group.label for group in in_order(groups_of(parts), groups)[:MAX_NAMED]],
            finding=next(
                (each.id for problem, each in found if problem.concerns(op, groups_of(parts))), None
            ),
        )
        for (op, role, expected, reported, predicted, _), parts in sorted(alike.items())
    ]
