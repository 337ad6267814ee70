"""The checks behind `algorithm` findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stream_svc.model.job import Group
from stream_svc.topology.hccl.communicator import Communicator, Server, describe
from stream_svc.topology.hccl.configurator import WARNINGS, Choice, ConfigurationError, choose
from stream_svc.topology.hccl.cost import model_seconds
from stream_svc.topology.hccl.disagreement import reported_differently, set_differently
from stream_svc.topology.hccl.names import (
    ALL_TO_ALL,
    COLLECTIVES,
    Device,
    Inner,
    Outer,
    Triple,
    parse_reported,
)
from stream_svc.topology.hccl.prediction import Prediction
from stream_svc.topology.hccl.problem import Problem, groups_of, ops_of
from stream_svc.topology.hccl.situation import JobFacts
from stream_svc.topology.hccl.traffic import Traffic, grouped

_TRAINING_CHIPS = (Device.A2, Device.A3, Device.A1)
# Stands in for an unknown placement: the requests that it drops are dropped on every placement.
_TWO_FULL_SERVERS = ((Server(tuple(range(8)), -1, 8), 2),)


def find_problems(facts: JobFacts, groups: Mapping[int, Group], traffic: Sequence[Traffic]) -> list[Problem]:
    audited = [each for each in traffic if each.audited]
    problems: list[Problem] = []
    for _, alike in sorted(grouped(audited, lambda each: each.role).items()):
        split = reported_differently(alike) or set_differently(facts, groups, alike)
        problems += filter(
            None, [_flat_ring(alike), split, _mismatch(alike, split.groups if split else set())]
        )
    return [*problems, *_dropped_requests(audited)]


def _choice(view: Communicator, traffic: Traffic) -> Choice | None:
    try:
        return choose(view.inputs, COLLECTIVES[traffic.op])
    except ConfigurationError:
        return None


def _mismatch(alike: list[Traffic], explained: set[int]) -> Problem | None:
    wrong = [each for each in alike if each.verdict.result == "mismatch" and each.groups - explained]
    if not wrong:
        return None
    worst = max(wrong, key=lambda each: each.transfer_seconds)
    expected = str(worst.verdict.expected)
    action = (
        "Check that HCCL_ALGO reached the job, and that the program does not set `hcclAlgo` for this group."
    )
    if expected.startswith("MESH") and not (worst.reported or "").startswith("MESH"):
        action = "Check the HCCS links between the cards (`npu-smi info -t topo`), and that --chip is right."
    return Problem(
        "mismatch",
        groups_of(wrong) - explained,
        f"{worst.op.label} reports {worst.reported} where HCCL should configure {expected} "
        f"({worst.verdict.reason})",
        action,
        {"ops": ops_of(wrong), "expected": expected, "reported": worst.reported},
    )


def _flat_ring(alike: list[Traffic]) -> Problem | None:
    flat = [(each, *found) for each in alike if (found := _forced_flat(each))]
    if not flat:
        return None
    worst, view, _ = max(flat, key=lambda found: (found[2], found[0].transfer_seconds))
    placement = describe(worst.situation.shape or ())
    cause = (
        "super pods"
        if view.inputs.pods_uneven
        else "halves of servers"
        if " + " not in placement
        else "servers"
    )
    what = f"ranks spread unevenly over {cause} ({placement}) force {worst.op.label} into one flat ring"
    evidence: dict[str, Any] = {"ops": ops_of(found[0] for found in flat), "placement": placement}
    if (ratio := _flat_over_layered(view, worst)) and ratio >= 1.1:
        what += f", an estimated {ratio:.1f} times as slow as a layered one"
        evidence["estimated_slowdown_ratio"] = round(ratio, 2)
    return Problem(
        "flat_ring",
        groups_of(found[0] for found in flat),
        what,
        f"Give each of the {cause} the same number of this group's ranks.",
        evidence,
        "high" if any(found[2] for found in flat) else "low",
    )


def _forced_flat(traffic: Traffic) -> tuple[Communicator, bool] | None:
    """The view on which the placement forces a flat ring, and whether that is certain."""
    situation, levels = traffic.situation, parse_reported(traffic.reported or "")
    if COLLECTIVES[traffic.op] in ALL_TO_ALL or (levels and set(levels) != {"RING"}):
        return None
    # With no chip named, only HCCL's own string shows that this is HCCL at all.
    chips = (Device.A2,) if situation.chips is None and levels else situation.chips or ()
    views = [view for chip in chips for view in situation.views(chip)[:1]]
    flat = [
        view
        for view in views
        if (view.inputs.module_asym or view.inputs.pods_uneven)
        and view.inputs.device is not Device.P3
        and (choice := _choice(view, traffic))
        and choice.triple.flat_ring
    ]
    if not flat:
        return None
    # A 910_93 that stays layered also reads RING-RING in releases that print two levels.
    confirmed = levels is not None and (len(levels) == 3 or flat[0].inputs.modules not in (3, 5, 6, 7))
    return flat[0], confirmed or len(flat) == len(views)


def _flat_over_layered(view: Communicator, traffic: Traffic) -> float | None:
    if not traffic.mean_bytes:
        return None
    inner = Inner.MESH if view.inputs.device is Device.A2 else Inner.SINGLE_RING
    flat, layered = (
        model_seconds(view, COLLECTIVES[traffic.op], Prediction(triple, ""), traffic.mean_bytes)
        for triple in (Triple(), Triple(inner, Outer.NHR, Outer.NHR))
    )
    return flat / layered if flat and layered else None


def _dropped_requests(audited: list[Traffic]) -> Iterator[Problem]:
    dropped = {id(each): _dropped(each) for each in audited}
    for warning, cause in WARNINGS.items():
        if parts := [each for each in audited if warning in dropped[id(each)]]:
            value, ops = str(parts[0].situation.requests), ops_of(parts)
            yield Problem(
                warning,
                groups_of(parts),
                f'HCCL drops part of HCCL_ALGO="{value}" for {", ".join(ops)}: {cause}',
                "Correct HCCL_ALGO; `stream-svc algo` shows what a value does before a job starts.",
                {"ops": ops, "hccl_algo": value},
                "high" if any(each.situation.chips for each in parts) else "low",
            )


def _dropped(traffic: Traffic) -> set[str]:
    """The warnings that HCCL gives on every chip that this may be."""
    situation, op = traffic.situation, COLLECTIVES[traffic.op]
    # All-to-all reads HCCL_ALGO for itself, so the configurator's warnings do not mean that it was dropped.
    if situation.requests is None or not any(situation.requests.of(op).effective) or op in ALL_TO_ALL:
        return set()
    chips = _TRAINING_CHIPS if situation.chips is None else situation.chips
    placed = situation if situation.shape else replace(situation, shape=_TWO_FULL_SERVERS)
    choices = [_choice(placed.views(chip)[0], traffic) for chip in chips]
    warnings = [set(choice.warnings) for choice in choices if choice]
    return set.intersection(*warnings) if warnings else set()
