import pytest

from stream_svc.topology.hccl.communicator import Place, Setting, shape_of, views
from stream_svc.topology.hccl.cost import model_seconds, steps_and_volume
from stream_svc.topology.hccl.names import Device, HcclOp
from stream_svc.topology.hccl.prediction import KIB, MIB, predictions
from stream_svc.topology.hccl.requests import parse_hccl_algo

A1, A2, A3 = Device.A1, Device.A2, Device.A3


def view(chip, servers, cards, algo="", **setting):
    places = [Place(str(server), card) for server in range(servers) for card in range(cards)]
    return views(shape_of(places), Setting(device=chip, requests=parse_hccl_algo(algo), **setting))[0]


@pytest.mark.parametrize(
    ("group", "op", "full_bytes", "expected"),
    [
        (view(A2, 2, 8), HcclOp.ALLREDUCE, MIB, "MESH-RING-NHR"),
        (view(A2, 3, 8), HcclOp.ALLREDUCE, MIB, "MESH-RING-NHR"),
        (view(A2, 4, 8), HcclOp.ALLREDUCE, MIB, "MESH-NHR-NHR"),
        (view(A2, 4, 8), HcclOp.ALLREDUCE, 32 * MIB, "MESH-PIPELINE-NHR|MESH-NHR-NHR"),
        (view(A2, 4, 8), HcclOp.ALLREDUCE, 64 * MIB, "MESH-PIPELINE-NHR"),
        (view(A2, 4, 8), HcclOp.ALLGATHER, 32 * 31 * KIB, "MESH-NHR-NHR"),
        (view(A2, 4, 1), HcclOp.ALLREDUCE, 64 * MIB, "RING-NHR-NHR"),
        (view(A2, 761, 8), HcclOp.ALLREDUCE, 1 << 40, "MESH-PIPELINE-NHR"),
        (view(A2, 762, 8), HcclOp.ALLREDUCE, 1 << 40, "MESH-NHR-NHR"),
        (view(A2, 762, 8, "level1:pipeline"), HcclOp.ALLREDUCE, MIB, "MESH-HD-NHR"),
        (view(A2, 4, 8, "level1:H-D_R"), HcclOp.ALLREDUCE, 64 * MIB, "MESH-HD-NHR"),
        (view(A2, 4, 8, "level1:ring"), HcclOp.BROADCAST, MIB, "MESH-HD-NHR"),
        (view(A2, 4, 8, "level1:NB"), HcclOp.REDUCE, MIB, "MESH-HD-NHR"),
        (view(A2, 4, 8), HcclOp.SCATTER, MIB, "MESH-RING-NHR"),
        (view(A2, 4, 8, "level1:AHC"), HcclOp.ALLREDUCE, MIB, "FAILS"),
        (view(A2, 4, 8, op_base=False), HcclOp.ALLGATHER, KIB, "MESH-PIPELINE-NHR"),
        (view(A2, 4, 8, op_base=False), HcclOp.ALLREDUCE, KIB, "MESH-HD-NHR"),
        (view(A2, 2, 8, aiv=True), HcclOp.ALLREDUCE, 16 * MIB, "AIV"),
        (view(A2, 2, 8, aiv=True), HcclOp.ALLREDUCE, 64 * MIB, "MESH-RING-NHR"),
        (view(A2, 1, 8, deterministic=2), HcclOp.ALLREDUCE, MIB, "ORDER_PRESERVING"),
        (view(A2, 2, 8), HcclOp.ALLTOALLV, MIB, "ALL_TO_ALL"),
        (view(A1, 1, 8), HcclOp.ALLREDUCE, MIB, "HD-HD-NHR"),
        (view(A3, 2, 16, "level1:H-D_R"), HcclOp.ALLREDUCE, 64 * MIB, "RING-NHR-NHR"),
        (view(A3, 3, 16), HcclOp.ALLREDUCE, 16 * MIB, "RING-NHR-NHR"),
        (view(A3, 3, 16), HcclOp.ALLREDUCE, 17 * MIB, "RING-RING-NHR"),
        (view(A3, 3, 16), HcclOp.REDUCE_SCATTER, MIB, "RING-HD-NHR"),
        (view(A3, 2, 16), HcclOp.REDUCE, MIB, "RING-RING-NHR"),
    ],
)
def test_what_runs(group, op, full_bytes, expected):
    assert "|".join(map(str, predictions(group, op, full_bytes))) == expected


@pytest.mark.parametrize(
    ("algorithm", "op", "members", "expected"),
    [
        ("RING", HcclOp.ALLREDUCE, 4, (6, 180)),
        ("RING", HcclOp.BROADCAST, 4, (3, 360)),
        ("HD", HcclOp.ALLGATHER, 4, (2, 90)),
        ("HD", HcclOp.ALLGATHER, 6, (4, 120 + 20 + 20 * (3 + 2))),
        ("HD", HcclOp.ALLREDUCE, 6, (6, 420)),
        ("HD", HcclOp.BROADCAST, 6, (3, 360)),
        ("NHR", HcclOp.BROADCAST, 6, (6, 200)),
        ("MESH", HcclOp.REDUCE_SCATTER, 8, (1, 15)),
        ("MESH", HcclOp.ALLREDUCE, 1, (0, 0)),
    ],
)
def test_steps_and_volume_of_120_bytes(algorithm, op, members, expected):
    assert steps_and_volume(algorithm, op, members, 120) == pytest.approx(expected)


def test_one_server_tops_out_at_seven_links():
    def bus_bandwidth(group):
        return (
            2**34
            * 2
            * 7
            / 8
            / model_seconds(group, HcclOp.ALLREDUCE, predictions(group, HcclOp.ALLREDUCE, 2**34)[0], 2**34)
        )

    assert bus_bandwidth(view(A2, 1, 8)) == pytest.approx(7 * 18.3e9, rel=0.001)
    assert bus_bandwidth(view(A2, 1, 8, link_speeds=(("hccs", 28),))) == pytest.approx(7 * 28e9, rel=0.001)
