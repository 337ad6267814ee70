"""How long a transfer takes once everyone has arrived."""

import numpy as np

from stream_svc.simulator.cluster import Cluster, Flags, Floats, Ints
from stream_svc.simulator.program import Channel, Instruction
from stream_svc.simulator.spec import Fault, Role

# Bytes a nanosecond (GB/s) on one link, as HCCL plans for a 910B, and the latency of one hop.
LOCAL_RATE, REMOTE_RATE = 18.3, 20.0
LOCAL_LATENCY_NS, REMOTE_LATENCY_NS = 30e3, 60e3
MESH_LINKS = 7


def bus_bytes(op: Instruction, members: int) -> float:
    if op.peer:
        return op.bytes
    return op.bytes * (members - 1) / members * (2 if op.name == "all_reduce" else 1)


class Route:
    """The communicators that one stage uses on one channel. Attributes have one value for each."""

    def __init__(self, cluster: Cluster, stage: int, channel: Channel) -> None:
        self.role: Role = channel[0]
        self._cluster = cluster
        ranks, peer = cluster.stage_ranks[stage], channel[2]
        self.members: Ints  # [communicator, place] -> rank
        self.of_column: Ints  # the stage's column -> communicator
        if peer:
            self.members = np.column_stack([ranks, cluster.stage_ranks[stage + peer]])
            self.of_column = np.arange(len(ranks))
        else:
            groups = cluster.groups[self.role]
            used, self.of_column = np.unique(groups.index[ranks], return_inverse=True)
            self.members = groups.members[used]
        self.columns = cluster.column[self.members]
        self.size = int(self.members.shape[1])

        per_node = [np.unique(nodes, return_counts=True)[1] for nodes in cluster.node[self.members]]
        self.crosses_nodes: Flags = np.array([len(counts) > 1 for counts in per_node])
        self.rate: Floats = np.array([_rate(counts) for counts in per_node])
        self.latency_ns: Floats = np.array([_latency_ns(counts) for counts in per_node])

    def slowed_by(self, fault: Fault) -> Flags:
        """Which communicators a link fault reaches. A node's or a job's is in the network, if any."""
        cluster = self._cluster
        reached: Flags = np.logical_or.reduce(cluster.targets(fault)[self.members], axis=1)
        if fault.role is not None:
            return reached & (fault.role == self.role)
        if fault.rank is None and cluster.node_count > 1:
            return reached & self.crosses_nodes
        return reached


def _rate(per_node: Ints) -> float:
    local = int(per_node[0])
    if len(per_node) == 1:
        return LOCAL_RATE * min(max(local - 1, 1), MESH_LINKS)
    if (per_node != local).any():
        return REMOTE_RATE  # uneven nodes force one flat ring
    return REMOTE_RATE * max(local / 2, 1)  # every card has a port, but the levels take turns


def _latency_ns(per_node: Ints) -> float:
    return LOCAL_LATENCY_NS + REMOTE_LATENCY_NS * float(np.ceil(np.log2(len(per_node))))
