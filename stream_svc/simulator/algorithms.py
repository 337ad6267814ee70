"""The algorithm that each rank's profile reports: what HCCL would configure for the communicator."""

from stream_svc.model.errors import InputError
from stream_svc.simulator.cluster import Cluster
from stream_svc.simulator.program import Instruction
from stream_svc.simulator.spec import Role
from stream_svc.topology.hccl import names
from stream_svc.topology.hccl.communicator import Place, Setting, Shape, shape_of, views
from stream_svc.topology.hccl.configurator import ConfigurationError, configure
from stream_svc.topology.hccl.requests import parse_hccl_algo

POINT_TO_POINT = "NA-NA-RING"
HCCL_OPS = {
    "all_reduce": names.HcclOp.ALLREDUCE,
    "all_gather": names.HcclOp.ALLGATHER,
    "reduce_scatter": names.HcclOp.REDUCE_SCATTER,
    "all_to_all": names.HcclOp.ALLTOALL,
}


class Algorithms:
    def __init__(self, cluster: Cluster) -> None:
        """Raises InputError for a job that HCCL would refuse to start."""
        self.cluster = cluster
        job = cluster.job
        self._settings = [job.hccl_algo] * job.world_size
        for fault in job.faults:
            if fault.kind == "algorithm":
                for rank in cluster.targets(fault).nonzero()[0]:
                    self._settings[rank] = fault.hccl_algo
        self._reported: dict[tuple[Role, int, str], dict[str, str]] = {}
        for role, groups in cluster.groups.items():
            shapes: dict[Shape, int] = {}
            for index, members in enumerate(groups.members.tolist()):
                shape = shape_of(
                    Place(cluster.node_name(rank), int(cluster.device[rank])) for rank in members
                )
                like = shapes.setdefault(shape, index)
                for setting in {self._settings[rank] for rank in members}:
                    known = self._reported.get((role, like, setting))
                    self._reported[role, index, setting] = known or self._configure(shape, setting)

    def setting(self, rank: int) -> str:
        """The rank's HCCL_ALGO."""
        return self._settings[rank]

    def reported(self, rank: int, op: Instruction) -> str:
        """Empty for an op that only a stray call uses."""
        if op.peer or op.role is None:
            return POINT_TO_POINT
        group = int(self.cluster.groups[op.role].index[rank])
        return self._reported[op.role, group, self._settings[rank]].get(op.name, "")

    def _configure(self, shape: Shape, hccl_algo: str) -> dict[str, str]:
        setting = Setting(device=names.Device(self.cluster.job.chip), requests=parse_hccl_algo(hccl_algo))
        try:
            configuration = configure(views(shape, setting)[0].inputs)
            return {name: str(configuration.get(op).triple) for name, op in HCCL_OPS.items()}
        except ConfigurationError as error:
            raise InputError(f"HCCL would not start this job: {error}") from error
