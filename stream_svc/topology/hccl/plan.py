"""What HCCL will choose for each group of a job that has not started."""

from collections.abc import Mapping, Sequence

import msgspec

from stream_svc.model import ops
from stream_svc.topology.hccl.communicator import Communicator, Place, Setting, Shape, describe, views
from stream_svc.topology.hccl.configurator import WARNINGS, ConfigurationError, configure
from stream_svc.topology.hccl.cost import model_seconds
from stream_svc.topology.hccl.names import ALL_TO_ALL, COLLECTIVES
from stream_svc.topology.hccl.placement import Placement
from stream_svc.topology.hccl.prediction import predictions
from stream_svc.topology.hccl.verdict import explain


class OpPlan(msgspec.Struct, kw_only=True):
    op: str
    configured: str  # as a profile will report it
    levels: list[str]  # HCCL's own names, which tell a flat ring from a ring on each level
    predicted: str
    model_seconds: float | None
    why_configured: str
    why_predicted: str
    warnings: list[str]


class GroupPlan(msgspec.Struct, kw_only=True):
    """Groups of one role that HCCL sees alike."""

    role: str
    groups: int
    size: int
    first_rank: int
    placement: str
    modules: int
    per_module: int
    super_pods: int
    ops: list[OpPlan]
    error: str | None = None  # why HCCL would refuse to create them


def plan_job(
    places: Sequence[Place],
    groups: Mapping[str, Sequence[Sequence[int]]],
    setting: Setting,
    wanted: Sequence[ops.Op],
    full_bytes: int,
) -> list[GroupPlan]:
    placement = Placement(dict(enumerate(places)))
    plans: dict[object, GroupPlan] = {}
    for role, rows in groups.items():
        for members in rows:
            if len(members) > 1 and (placed := placement.shape(members)):
                view = views(placed[0], setting)[0]
                key = role, view, describe(placed[0])
                if key not in plans:
                    plans[key] = _group_plan(role, members[0], placed[0], view, wanted, full_bytes)
                plans[key].groups += 1
    return list(plans.values())


def _group_plan(
    role: str, first_rank: int, shape: Shape, view: Communicator, wanted: Sequence[ops.Op], full_bytes: int
) -> GroupPlan:
    plan = GroupPlan(
        role=role,
        groups=0,
        size=view.ranks,
        first_rank=first_rank,
        placement=describe(shape),
        modules=view.inputs.modules,
        per_module=view.inputs.per_module,
        super_pods=view.pods,
        ops=[],
    )
    try:
        # The communicator fails if it does on any one server.
        for each in views(shape, view.setting):
            configure(each.inputs)
    except ConfigurationError as error:
        plan.error = str(error)
    else:
        plan.ops = [_op_plan(view, op, full_bytes) for op in wanted]
    return plan


def _op_plan(view: Communicator, named: ops.Op, full_bytes: int) -> OpPlan:
    op = COLLECTIVES[named]
    choice = configure(view.inputs).direct_get(op)
    try:
        plans = predictions(view, op, full_bytes)
        why = "; without RDMA-lite in the driver, ".join(plan.reason for plan in plans)
    except ConfigurationError as error:
        plans, why = (), str(error)
    times = [model_seconds(view, op, plan, full_bytes) for plan in plans]
    return OpPlan(
        op=named.label,
        configured=str(choice.triple),
        levels=list(map(str, choice.triple)),
        predicted="|".join(map(str, plans)) or "FAILS",
        model_seconds=min((time for time in times if time is not None), default=None),
        why_configured=explain(view, choice),
        why_predicted=why,
        warnings=[] if op in ALL_TO_ALL else [WARNINGS[warning] for warning in choice.warnings],
    )
