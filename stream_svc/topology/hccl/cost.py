"""How long a collective should take: steps times latency, plus volume over bandwidth, level by level."""

import math
import re
from typing import NamedTuple

from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped
from stream_svc.topology.hccl.communicator import Communicator
from stream_svc.topology.hccl.names import ALL_TO_ALL, BIG3, VARIABLE, Device, HcclOp, Outer
from stream_svc.topology.hccl.prediction import STEP_LATENCY_US, Prediction

_LOCAL_LATENCY_S = 10e-6  # of a step inside a server or a super pod; an assumption
_NETWORK_LATENCY_S = STEP_LATENCY_US * 1e-6


class LinkCost(NamedTuple):
    latency_s: float
    bytes_per_second: float

    def seconds(self, steps: float, volume: float) -> float:
        return steps * self.latency_s + volume / self.bytes_per_second


def steps_and_volume(algorithm: str, op: HcclOp, members: int, size: float) -> tuple[float, float]:
    """For one level, by the name that profiles give its algorithm. The volume is of one link."""
    if members <= 1:
        return 0, 0
    share, rounds = (members - 1) / members, math.ceil(math.log2(members))
    rooted = op in (HcclOp.BROADCAST, HcclOp.REDUCE)
    passes = 2 if rooted or op is HcclOp.ALLREDUCE else 1
    match algorithm:
        case "MESH":
            return passes, passes * size / members
        case "RING" if rooted:
            return members - 1, (members - 1) * size
        case "RING" | "PAIRWISE" | "PIPELINE":
            return passes * (members - 1), passes * share * size
        case "HD" if op is HcclOp.BROADCAST:
            return rounds, rounds * size
        case "HD" if members.bit_count() > 1:
            return _uneven_halving(members, size, passes)
    # NHR, NB, and HD over a power of two. NHR_V1 and AHC have no closed form, and are taken as NHR.
    return passes * rounds, passes * share * size


def _uneven_halving(members: int, size: float, passes: int) -> tuple[float, float]:
    rounds = members.bit_length() - 1
    if passes == 2:
        return 2 * rounds + 2, (2 * (1 - 0.5**rounds) + 2) * size
    pieces = sum(math.ceil(members / 2**depth) for depth in range(1, rounds + 1))
    return rounds + 2, size + (1 + pieces) * size / members


def model_seconds(view: Communicator, op: HcclOp, plan: Prediction, full_bytes: float) -> float | None:
    """None for a method that has no model."""
    inner, between, network = _links(view)
    slowest = network if view.pods > 1 else between if view.inputs.modules > 1 else inner
    level0, level1, level2 = plan.triple.profile_names
    if op in ALL_TO_ALL:
        method = "MESH" if view.inputs.single_mesh and level0 == "MESH" else "PAIRWISE"
        return slowest.seconds(*steps_and_volume(method, op, view.ranks, full_bytes))
    if plan.method not in ("layered", "flat"):
        return None
    if plan.method == "flat" or plan.triple.flat_ring or level0 == "NA":
        return slowest.seconds(*steps_and_volume(level1, op, view.ranks, full_bytes))

    local, pods = max(view.inputs.per_module, 1), max(view.pods, 1)
    modules = math.ceil(view.inputs.modules / pods)
    if plan.triple.level1 is Outer.PIPELINE and modules > 1 and op in BIG3 | VARIABLE:
        piece = full_bytes / (local * modules)
        near, far = inner.seconds(1, piece) * (local > 1), between.seconds(1, piece)
        within_pod = (2 if op is HcclOp.ALLREDUCE else 1) * ((modules - 1) * max(near, far) + near)
    else:
        # A rooted op scatters over the module first and gathers last, as all-reduce does.
        inner_op = HcclOp.ALLREDUCE if op in (HcclOp.BROADCAST, HcclOp.REDUCE) and modules > 1 else op
        within_pod = inner.seconds(*steps_and_volume(level0, inner_op, local, full_bytes))
        within_pod += between.seconds(*steps_and_volume(level1, op, modules, full_bytes / local))
    return within_pod + network.seconds(*steps_and_volume(level2, op, pods, full_bytes / (local * modules)))


def _links(view: Communicator) -> tuple[LinkCost, LinkCost, LinkCost]:
    """Inside a module, between modules, and between super pods."""
    inputs = view.inputs
    speeds = speeds_of(inputs.device) | dict(view.setting.link_speeds)
    hccs, pcie = (LinkCost(_LOCAL_LATENCY_S, speeds[name] * 1e9) for name in ("hccs", "pcie"))
    network = LinkCost(_NETWORK_LATENCY_S, speeds["rdma"] * 1e9)
    inner = pcie if inputs.standard_card else hccs
    if inputs.sio and not inputs.hccs_sw:
        inner = LinkCost(_LOCAL_LATENCY_S, speeds["sio"] * 1e9)
    between = pcie if view.servers == 1 else hccs if view.pods else network
    return inner, between, network


def speeds_of(device: Device) -> dict[str, float]:
    """GB/s of one link in one direction, as HCCL plans with them."""
    if device is Device.A1:
        return {"hccs": 10.0, "rdma": 10.0, "pcie": 27.2, "sio": 204.0}
    return {"hccs": 18.3, "rdma": 20.0, "pcie": 27.2, "sio": 204.0}


def parse_link_speeds(text: str) -> tuple[tuple[str, float], ...]:
    """From text such as `hccs=28,rdma=25`."""
    known, speeds = speeds_of(Device.A2), {}
    for piece in filter(None, text.lower().replace(" ", "").split(",")):
        name, _, value = piece.partition("=")
        if name not in known or not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6})?", value) or not float(value):
            raise InputError(
                f"link speed `{clipped(piece)}`: expected LINK=GB/s above 0, for {', '.join(known)}"
            )
        speeds[name] = float(value)
    return tuple(speeds.items())
