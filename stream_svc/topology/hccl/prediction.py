"""What a call really executes. Each call starts from the configured triple and may depart from it."""

import math
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from stream_svc.topology.hccl.communicator import Communicator
from stream_svc.topology.hccl.configurator import CACHED_SHAPES, configure
from stream_svc.topology.hccl.names import (
    ALL_TO_ALL,
    BIG3,
    VARIABLE,
    AlgoRequest,
    Device,
    HcclOp,
    Inner,
    Outer,
    Triple,
)

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
STEP_LATENCY_US = 60  # between servers, as HCCL plans with it
_MAX_CONTEXTS = 65535
_REDUCING = (HcclOp.ALLREDUCE, HcclOp.REDUCE_SCATTER)
_COUNTED_BY_SHARE = {HcclOp.ALLGATHER, HcclOp.REDUCE_SCATTER, HcclOp.SCATTER, HcclOp.ALLTOALL, *VARIABLE}
_AHC = (Outer.AHC, Outer.AHC_BROKE)

# `flat` runs level 1's algorithm over all ranks. The triple says nothing about the methods after it.
Method = Literal["layered", "flat", "AIV", "ORDER_PRESERVING", "ALL_TO_ALL", "FAILS", "NONE"]


class PredictedCall(NamedTuple):
    op: HcclOp
    counted_bytes: int  # HCCL's `count` times the element size
    inline_reduce: bool = True  # a sum, max or min of a common type, as training uses
    rdma_lite: bool = True  # a capability of the driver, which no profile shows
    zero_copy: bool = False


class Prediction(NamedTuple):
    triple: Triple
    reason: str
    method: Method = "layered"

    def __str__(self) -> str:
        return str(self.triple) if self.method in ("layered", "flat") else self.method

    def with_level1(self, level1: Outer, reason: str, method: Method = "layered") -> "Prediction":
        return Prediction(self.triple._replace(level1=level1), reason, method)

    def unless_among(self, kept: tuple[Outer, ...], otherwise: Outer) -> "Prediction":
        if self.triple.level1 in kept:
            return self
        return self.with_level1(otherwise, f"this op lacks the configured level 1, and runs {otherwise}")

    def replacing(self, lacking: tuple[Outer, ...], by: Outer) -> "Prediction":
        return self.unless_among(tuple(each for each in Outer if each not in lacking), by)


def predictions(view: Communicator, op: HcclOp, full_bytes: int) -> tuple[Prediction, ...]:
    """What a call on this full buffer runs. There are two answers where it depends on the driver."""
    counted = full_bytes // view.ranks if op in _COUNTED_BY_SHARE else full_bytes
    found = (predict(view, PredictedCall(op, counted, rdma_lite=lite)) for lite in (True, False))
    return tuple({str(each): each for each in found}.values())


@lru_cache(CACHED_SHAPES)
def possible_triples(view: Communicator, op: HcclOp) -> frozenset[Triple]:
    """Every triple that some call of this op may execute."""
    sizes, either = (1, 64 * KIB, 4 * MIB, 64 * GIB), (True, False)
    return frozenset(
        predict(view, PredictedCall(op, *facts)).triple for facts in product(sizes, either, either, either)
    )


def predict(view: Communicator, call: PredictedCall) -> Prediction:
    choice = configure(view.inputs).get(call.op)
    triple, device = choice.triple, view.inputs.device
    if view.ranks == 1:
        return Prediction(triple, "a group of one sends nothing", "NONE")
    if call.op in ALL_TO_ALL:
        return Prediction(
            triple, "all-to-all picks its own full-mesh, pairwise or staged method", "ALL_TO_ALL"
        )
    if view.inputs.deterministic == 2 and call.op in _REDUCING and view.ranks >= 3:
        return Prediction(
            triple, "strict determinism keeps the order of floating-point sums", "ORDER_PRESERVING"
        )
    if _runs_on_vector_cores(view, call):
        return Prediction(triple, "at this size, AIV mode runs one vector-core kernel", "AIV")

    plan = Prediction(triple, "as configured")
    automatic = choice.auto and view.inputs.op_base and not view.inputs.single_mesh
    if automatic and (call.op in BIG3 or call.op is HcclOp.ALLGATHER_V):
        plan = plan.with_level1(*_automatic_level1(view, call, triple))
    plan = _on_any_chip(view, call, plan)
    on_chip = {Device.A1: _on_910, Device.A2: _on_910b, Device.A3: _on_910_93}.get(device)
    return on_chip(view, call, plan) if on_chip else plan


def _automatic_level1(view: Communicator, call: PredictedCall, triple: Triple) -> tuple[Outer, str]:
    if _has_mesh(view, triple) and _contexts_fit(view, call.op) and _large_enough_for_pipeline(view, call):
        return Outer.PIPELINE, "at this size, each call overlaps the mesh with the network"
    modules, per_module = view.inputs.modules, view.inputs.per_module
    buffer = view.setting.buffer_mib * MIB
    if call.op is HcclOp.ALLREDUCE:
        volume = min(call.counted_bytes, buffer) / max(per_module, 1)
    else:
        volume = min(call.counted_bytes, buffer // view.ranks) * view.ranks
    transfer_us = 1e6 * volume / ((54.4 if view.ranks == 2 * per_module else 20) * GIB)
    # HD is never cheaper than NHR, and loses ties, so it is left out.
    steps = {Outer.RING: modules - 1, Outer.NHR: math.ceil(math.log2(modules))}
    cheapest = min(
        steps, key=lambda each: steps[each] * STEP_LATENCY_US + transfer_us * (modules - 1) / modules
    )
    return cheapest, f"each call picks the cheapest level 1, which for {modules} modules is {cheapest}"


def _has_mesh(view: Communicator, triple: Triple) -> bool:
    return triple.level0.profile_name == "MESH" and view.inputs.per_module > 1


def _contexts_fit(view: Communicator, op: HcclOp) -> bool:
    inputs = view.inputs
    ordered = int(op in _REDUCING and inputs.deterministic == 1)
    contexts = inputs.modules * ((5 + ordered) * (inputs.per_module - 1) + 8) + 5
    return contexts * (2 if op is HcclOp.ALLREDUCE else 1) + ordered * (inputs.modules - 1) <= _MAX_CONTEXTS


def _large_enough_for_pipeline(view: Communicator, call: PredictedCall) -> bool:
    inputs, size = view.inputs, call.counted_bytes
    if call.op not in _REDUCING:
        return size >= (32 * KIB if call.rdma_lite else 2 * MIB)
    if not call.inline_reduce or inputs.deterministic == 2:
        return False
    if call.op is HcclOp.ALLREDUCE:
        least = MIB if call.rdma_lite or inputs.deterministic else 2 * MIB
        return size // (inputs.modules * inputs.per_module) >= least and not view.setting.aiv
    least = (256 * KIB if inputs.deterministic else 32 * KIB) if call.rdma_lite else 2 * MIB
    return size >= least and (inputs.modules > 1 or not inputs.deterministic)


def _on_any_chip(view: Communicator, call: PredictedCall, plan: Prediction) -> Prediction:
    inputs = view.inputs
    match call.op:
        case HcclOp.BROADCAST:
            return plan.unless_among(
                (Outer.NHR, Outer.NHR_V1, Outer.NB, Outer.WHOLE_RING, Outer.HD), Outer.HD
            )
        case HcclOp.REDUCE:
            return plan.replacing((Outer.NHR, Outer.NHR_V1, Outer.NB, Outer.PIPELINE), Outer.HD)
        case HcclOp.SCATTER:
            return plan.unless_among((Outer.NHR, Outer.NB, Outer.RING), Outer.RING)
    if call.op not in BIG3 or plan.triple.level1 not in _AHC:
        return plan
    if inputs.device is not Device.A3 and plan.triple.level0 is not Inner.RESERVED:
        return Prediction(plan.triple, "on this chip AHC needs `level0:null`, or the call fails", "FAILS")
    equal_groups = not (inputs.module_asym or inputs.pod_server_asym)
    if equal_groups or (call.op is not HcclOp.ALLREDUCE and view.ranks > view.servers):
        return plan.with_level1(Outer.AHC_BROKE, "on these groups AHC runs as AHC_BROKE")
    return plan


def _on_910(view: Communicator, call: PredictedCall, plan: Prediction) -> Prediction:
    small = call.op is HcclOp.ALLREDUCE and call.counted_bytes <= MIB
    if small and view.inputs.op_base and view.servers == 1 and view.ranks in (4, 8):
        triple = Triple(Inner.HD, Outer.HD, plan.triple.level2)
        return Prediction(triple, "a small all-reduce in one server halves and doubles")
    return plan


def _on_910b(view: Communicator, call: PredictedCall, plan: Prediction) -> Prediction:
    inputs, op = view.inputs, call.op
    if plan.triple.level1 is Outer.PIPELINE and op in BIG3 | VARIABLE and not _contexts_fit(view, op):
        plan = plan.with_level1(Outer.NHR if op in VARIABLE else Outer.HD, "too many modules for a pipeline")
    if op is HcclOp.REDUCE_SCATTER_V:
        return plan.unless_among((Outer.RING, Outer.NB, Outer.NHR), Outer.NHR)
    overlaps = op is HcclOp.ALLGATHER or (
        op is HcclOp.REDUCE_SCATTER and call.inline_reduce and not inputs.deterministic
    )
    worthwhile = inputs.modules > 1 and (call.counted_bytes > MIB or inputs.modules <= 4)
    if not inputs.op_base and overlaps and worthwhile and _has_mesh(view, plan.triple):
        return plan.with_level1(Outer.PIPELINE, "in graph mode a pipeline runs whatever is configured")
    return plan


def _on_910_93(view: Communicator, call: PredictedCall, plan: Prediction) -> Prediction:
    op = call.op
    if op in BIG3 and view.inputs.module_asym and view.inputs.stays_layered(op):
        plan = plan.unless_among((Outer.RING, Outer.NB, Outer.NHR), Outer.NHR)
    if op in _REDUCING:
        plan = plan.replacing((Outer.HD,), Outer.NHR)
    elif op is HcclOp.ALLGATHER:
        plan = plan.unless_among((Outer.RING, Outer.NB, Outer.WHOLE_RING, Outer.NHR, *_AHC), Outer.NHR)
    elif op is HcclOp.BROADCAST:
        plan = plan.unless_among((Outer.NHR, Outer.NB), Outer.NHR)
    elif op is HcclOp.REDUCE:
        plan = plan.with_level1(Outer.RING, "on this chip a reduce always runs RING")
    elif op in VARIABLE:
        plan = plan.unless_among((Outer.RING, Outer.NB, Outer.WHOLE_RING, Outer.NHR), Outer.NHR)
    if flat := _flat_on_910_93(view, call):
        return plan.with_level1(flat, f"this call runs one flat {flat} over all ranks", "flat")
    large = op in (HcclOp.ALLGATHER, HcclOp.REDUCE_SCATTER) and call.counted_bytes >= 2 * MIB
    if (
        large
        and call.zero_copy
        and view.pods > 1
        and view.inputs.requests.of(op).level2 is AlgoRequest.DEFAULT
    ):
        return Prediction(
            plan.triple._replace(level2=Outer.PIPELINE), "zero-copy pipelines between super pods"
        )
    return plan


def _flat_on_910_93(view: Communicator, call: PredictedCall) -> Outer | None:
    size, per_module = call.counted_bytes, view.inputs.per_module
    within_a_pod = view.pods <= 1 and view.servers > 1
    match call.op:
        case HcclOp.ALLREDUCE | HcclOp.BROADCAST:
            # Broadcast's own bound for small data is taken to be that of all-reduce.
            small = within_a_pod and per_module > 2 and size <= per_module * MIB
            small |= view.pods > 1 and size <= 16 * per_module * KIB
            return Outer.NHR if small or (call.op is HcclOp.ALLREDUCE and not call.inline_reduce) else None
        case HcclOp.ALLGATHER if view.pods > 1 and size <= 16 * KIB:
            return Outer.HD
        case HcclOp.REDUCE_SCATTER:
            small = within_a_pod and view.ranks.bit_count() > 1 and size <= 256 * KIB
            return Outer.HD if small or not call.inline_reduce else None
    return None


def _runs_on_vector_cores(view: Communicator, call: PredictedCall) -> bool:
    inputs = view.inputs
    eligible = call.op in BIG3 and (call.inline_reduce or call.op is HcclOp.ALLGATHER)
    if not (view.setting.aiv and eligible and inputs.op_base and not inputs.deterministic):
        return False
    limit = {Device.A2: _aiv_limit_910b, Device.A3: _aiv_limit_910_93}.get(inputs.device)
    return limit is not None and call.counted_bytes <= limit(view, call.op)


def _aiv_limit_910b(view: Communicator, op: HcclOp) -> float:
    if op is HcclOp.ALLREDUCE:
        return math.inf if view.servers == 1 else 16 * MIB
    if view.servers == 1:
        return 256 * MIB
    return min((256 if view.servers.bit_count() == 1 else 128) * KIB, 16 * MIB / view.ranks)


def _aiv_limit_910_93(view: Communicator, op: HcclOp) -> float:
    if view.servers == 1:
        return {HcclOp.ALLREDUCE: view.inputs.per_module * MIB, HcclOp.ALLGATHER: 512 * KIB}.get(op, MIB)
    if view.pods > 1:
        return -1
    if op is HcclOp.ALLREDUCE:
        return 512 * KIB if view.ranks <= 8 else 8 * MIB - 1
    # The bound falls from 1 MiB as the group grows; only its floor is certain.
    return (32 if op is HcclOp.ALLGATHER else 128) * KIB
