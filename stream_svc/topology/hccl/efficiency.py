"""Measured bandwidth against the model, and the HCCL_ALGO that the model would rather have."""

from collections.abc import Sequence

import numpy as np

from stream_svc.model.ops import POINT_TO_POINT, SIZE_CLASSES, bus_factors
from stream_svc.model.report import BandwidthRow
from stream_svc.topology.hccl.configurator import ConfigurationError
from stream_svc.topology.hccl.cost import model_seconds
from stream_svc.topology.hccl.names import BIG3, COLLECTIVES, AlgoRequest, HcclOp
from stream_svc.topology.hccl.prediction import predictions
from stream_svc.topology.hccl.requests import Requests
from stream_svc.topology.hccl.traffic import UNKNOWN, Traffic, grouped

# The share of an op's modelled time that another setting must save. The model is no finer than this.
CLEAR_GAIN = 0.2
# The share of all measured transfer time that the saving must reach, so that trifles go unmentioned.
WORTHWHILE = 0.05
_ALTERNATIVES = (
    AlgoRequest.DEFAULT,
    AlgoRequest.NHR,
    AlgoRequest.RING,
    AlgoRequest.HDR,
    AlgoRequest.NB,
    AlgoRequest.PIPELINE,
)


def bandwidth_rows(traffic: Sequence[Traffic]) -> list[BandwidthRow]:
    """Groups of unknown size are left out: their bus bandwidth cannot be told."""
    measured = [
        each
        for each in traffic
        if each.mean_bytes is not None
        and each.transfer_seconds > 0
        and ((each.situation.size or 0) > 1 or each.op in POINT_TO_POINT)
    ]
    alike = grouped(measured, lambda t: (t.op.label, t.role, t.reported or UNKNOWN, t.size_class or UNKNOWN))
    ordered = sorted(alike, key=lambda key: (key[:3], (*SIZE_CLASSES, key[3]).index(key[3])))
    return [_bandwidth_row(*key, alike[key]) for key in ordered]


def _bandwidth_row(op: str, role: str, reported: str, size_class: str, parts: list[Traffic]) -> BandwidthRow:
    sizes = np.array([part.situation.size or 2 for part in parts])
    factors = bus_factors(np.full(len(parts), parts[0].op, np.uint8), sizes).tolist()
    total = sum(part.bytes for part in parts)
    bus_bytes = sum(part.bytes * factor for part, factor in zip(parts, factors, strict=True))
    seconds = sum(part.transfer_seconds for part in parts)
    fastest = (
        factor * row.fastest_bytes / row.fastest_ns
        for part, factor in zip(parts, factors, strict=True)
        for row in part.rows
        if row.fastest_ns > 0
    )
    modelled = [part.model_seconds for part in parts if part.model_seconds is not None]
    return BandwidthRow(
        op=op,
        group_role=role,
        reported_algorithm=reported,
        size_class=size_class,
        calls=sum(part.calls for part in parts),
        bytes=total,
        bus_bytes=bus_bytes,
        transfer_seconds=seconds,
        algorithm_gb_per_second=total / seconds / 1e9,
        bus_gb_per_second=bus_bytes / seconds / 1e9,
        best_bus_gb_per_second=max(fastest, default=None),
        model_seconds=sum(modelled) if len(modelled) == len(parts) else None,
    )


def better_setting(traffic: Sequence[Traffic]) -> str | None:
    """A sentence with the HCCL_ALGO to try. It applies to the whole job, so all groups are weighed."""
    modelled = [each for each in traffic if each.model_seconds and COLLECTIVES[each.op] in BIG3]
    settings = {each.situation.requests for each in modelled}
    current = settings.pop() if len(settings) == 1 else None
    if current is None or current.others.level0 is AlgoRequest.NULL:  # which no entry for one op may repeat
        return None
    all_transfers = sum(each.transfer_seconds for each in traffic)
    proposed, gains = current, []
    for op, parts in sorted(grouped(modelled, lambda each: COLLECTIVES[each.op]).items()):
        options = [current.of(op)._replace(level1=request) for request in _ALTERNATIVES]
        costs = {levels: _worst_seconds(parts, op, current.replacing(op, levels)) for levels in options}
        best = min(costs, key=costs.__getitem__)
        gain = 1 - costs[best] / sum(part.model_seconds or 0 for part in parts)
        if (
            gain >= CLEAR_GAIN
            and gain * sum(part.transfer_seconds for part in parts) >= WORTHWHILE * all_transfers
        ):
            proposed = proposed.replacing(op, best)
            gains.append(f"{parts[0].op.label} {gain:.0%} less")
    if not gains:
        return None
    return (
        f'Try HCCL_ALGO="{proposed}". An estimate from a cost model, not a measurement: '
        f"transfer time for the sizes seen would be {', '.join(gains)}."
    )


def _worst_seconds(parts: list[Traffic], op: HcclOp, requests: Requests) -> float:
    """With the slower prediction where there are two, so that the gain is not overstated."""
    total = 0.0
    for part in parts:
        if part.verdict.view is None or part.mean_bytes is None:
            continue
        view = part.situation.views(part.verdict.view.inputs.device, requests)[0]
        try:
            plans = predictions(view, op, part.mean_bytes)
        except ConfigurationError:
            return float("inf")
        total += part.calls * max(model_seconds(view, op, plan, part.mean_bytes) or np.inf for plan in plans)
    return total
