"""The communication tasks that one rank runs for one collective."""

from typing import NamedTuple

import numpy as np

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.records import DescribedCall, Link
from stream_svc.simulator.network import bus_bytes
from stream_svc.simulator.program import Instruction

# A task's times are offsets in nanoseconds from one of its operation's anchors. Anchor ARRIVAL + i is the
# arrival of the i-th mesh peer. Every collective lasts 30 µs after MET, which leaves room for the offsets.
# IDLE is the end of the channel's previous call, or else the step's start.
START, MET, END, IDLE, ARRIVAL = range(5)
Moment = tuple[int, int]
MODULE_CARDS = 8  # joined by one mesh

OP_TYPES = {
    "all_reduce": "hcom_allReduce_",
    "all_gather": "hcom_allGather_",
    "reduce_scatter": "hcom_reduceScatter_",
    "all_to_all": "hcom_alltoall_",
    "send": "hcom_send_",
    "receive": "hcom_receive_",
}
FP32, BF16 = (4, 4), (11, 2)  # data type number, and bytes
ON_CHIP, HCCS, ROCE = 0, 1, 3
SDMA, RDMA, LOCAL = 0, 1, 2
RDMA_NOTIFY, RDMA_PAYLOAD = 0, 1


class Transfer(NamedTuple):
    name: str
    start: Moment
    end: Moment
    link: Link


class Plan(NamedTuple):
    call: DescribedCall
    transfers: list[Transfer]
    mesh_peers: list[int]  # global ranks, in the order of their anchors


def plan(algorithms: Algorithms, rank: int, op: Instruction) -> Plan:
    """In a mesh, the rank waits for each peer until that peer arrives. Across nodes and in a ring it waits
    for one neighbour, until everyone has."""
    assert op.role is not None
    cluster = algorithms.cluster
    groups = cluster.groups[op.role]
    members = groups.ranks(rank)
    place = int(members.searchsorted(rank))
    data_type, width = FP32 if op.role in ("dp", "world") else BF16
    shares = 1 if op.peer or op.name == "all_reduce" else len(members)
    algorithm = algorithms.reported(rank, op)
    count = op.bytes // width // shares
    call = DescribedCall(
        OP_TYPES[op.name], groups.name(rank), place, len(members), count, data_type, algorithm
    )

    same_node = cluster.node[members] == cluster.node[rank]
    mesh: list[int] = []
    if algorithm.startswith("MESH"):
        module = same_node & (cluster.device[members] // MODULE_CARDS == cluster.device[rank] // MODULE_CARDS)
        mesh = [int(other) for other in np.flatnonzero(module) if other != place]
    peers = [(other, ARRIVAL + i) for i, other in enumerate(mesh)]
    if len(mesh) + 1 < len(members):
        peers.append(((place + (op.peer or -len(mesh) - 1)) % len(members), MET))

    each = int(bus_bytes(op, len(members)) / max(len(peers), 1))
    local = Link(place, bytes=op.bytes // len(members), kind=ON_CHIP)
    transfers = [Transfer("Memcpy", (START, 500), (START, 1500), local)]
    for plane, (other, arrival) in enumerate(peers, 1):
        exchange = _over_hccs if same_node[other] else _over_rdma
        transfers += exchange(op, other, plane, each, arrival)
    transfers.append(Transfer("Memcpy", (END, -2000), (END, -1000), local))
    return Plan(call, transfers, [int(members[other]) for other in mesh])


def _wait(remote: int, plane: int, start: Moment, end: Moment) -> Transfer:
    return Transfer("Notify_Wait", start, end, Link(remote, plane, transport=LOCAL))


def _over_hccs(op: Instruction, remote: int, plane: int, size: int, arrival: int) -> list[Transfer]:
    name = "Reduce_Inline" if "reduce" in op.name else "Memcpy"
    return [
        Transfer("Notify_Record", (START, 2000), (START, 2700), Link(remote, plane)),
        _wait(remote, plane, (START, 3000), (arrival, 4000)),
        Transfer(name, (MET, 5000), (END, -2500), Link(remote, plane, size, HCCS, SDMA)),
    ]


def _over_rdma(op: Instruction, remote: int, plane: int, size: int, arrival: int) -> list[Transfer]:
    """An RDMA send only rings a doorbell; the time of the transfer shows in the wait that follows it."""

    def send(anchor: int, offset: int, rdma_type: int = RDMA_NOTIFY) -> Transfer:
        link = Link(remote, plane, size if rdma_type == RDMA_PAYLOAD else 4, ROCE, RDMA, rdma_type)
        return Transfer("RDMASend", (anchor, offset), (anchor, offset + 700), link)

    ready = [send(START, 2000), _wait(remote, plane, (START, 3000), (arrival, 4000))]
    moved = [send(MET, 5000, RDMA_PAYLOAD), send(MET, 6000), _wait(remote, plane, (MET, 7000), (END, -5000))]
    acknowledged = [send(END, -4500), _wait(remote, plane, (END, -3500), (END, -2500))]
    return ready + moved + ([] if op.peer else acknowledged)
