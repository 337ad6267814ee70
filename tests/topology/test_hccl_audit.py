import pytest

from stream_svc.model.calls import CallStats
from stream_svc.model.job import Group, RankInfo
from stream_svc.model.ops import Op
from stream_svc.model.options import HcclOptions
from stream_svc.topology.hccl.audit import audit
from stream_svc.topology.hccl.requests import parse_hccl_algo
from tests.support.rank_tables import rank_table

EITHER = "910B|910_93"


def ranks_on(cards, chip="910B", hccl_algo=""):
    places = [(f"node{node}", card) for node, count in enumerate(cards) for card in range(count)]
    return [
        RankInfo(rank=rank, world_size=len(places), node=node, device=card, chip=chip, hccl_algo=hccl_algo)
        for rank, (node, card) in enumerate(places)
    ]


def calls(algorithm, group=1, op=Op.ALL_REDUCE, reporters=(0,), size=1 << 26, **more):
    row = {"size_class": "256MiB", "calls": 10, "bytes": 10 * size, "transfer_ns": 10**8}
    return CallStats(group=group, op=op, algorithm=algorithm, reporters=reporters, **row | more)


def run(ranks, *rows, rank_table=None, **options):
    """A job whose one group is the world, of which only `ranks` were captured."""
    world = Group(
        key=1, name="world", role="dp", ranks=tuple(r.rank for r in ranks), size=ranks[0].world_size
    )
    return audit(ranks, [world], rows, HcclOptions(rank_table=lambda: rank_table, **options))


def test_link_speeds_reach_the_cost_model():
    def modelled(**options):
        return run(ranks_on([8]), calls("MESH-RING"), **options).bandwidth[0].model_seconds

    assert modelled(link_speeds=(("hccs", 2 * 18.3),)) == pytest.approx(modelled() / 2, rel=0.05)


def checks(result):
    return [finding.evidence["check"] for finding in result.findings]


@pytest.mark.parametrize(
    ("ranks", "reported", "result"),
    [
        (ranks_on([8, 8]), "MESH-HD-NHR", "match"),
        (ranks_on([8, 8]), "MESH-HD-HD", "match"),
        (ranks_on([8]), "MESH-RING", "match"),
        (ranks_on([8]), "MESH-NB-NHR", "match"),
        (ranks_on([8, 8], EITHER), "MESH-HD-NHR", "match"),
        (ranks_on([16, 16], EITHER), "RING-NHR-NHR", "match"),
        (ranks_on([16] * 3, "910_93"), "RING-NHR-NHR", "runtime_override"),
        (ranks_on([8, 8]), "N/A", "unknown"),
        (ranks_on([8, 8]), None, "unknown"),
        (ranks_on([8, 8], chip=None), "MESH-NB-NHR", "unknown"),
        (ranks_on([8, 8], chip="950"), "MESH-NB-NHR", "unknown"),
        (ranks_on([8, 8], hccl_algo=None), "MESH-NB-NHR", "unknown"),
        (ranks_on([8, 8])[:2], "MESH-NB-NHR", "unknown"),
        (ranks_on([8, 4], chip=None), "Ring", "unknown"),
        (ranks_on([8, 4], chip="950", hccl_algo="level1:pairwise"), "RING-RING-RING", "unknown"),
        (ranks_on([16, 8], EITHER), "MESH-RING-NHR", "match"),
        (ranks_on([8, 4], EITHER), "RING-NHR-NHR", "match"),
    ],
)
def test_jobs_that_raise_nothing(ranks, reported, result):
    found = run(ranks, calls(reported))
    assert ([row.result for row in found.algorithms], found.findings) == ([result], [])


def test_a_row_has_the_configured_and_the_predicted():
    (row,) = run(ranks_on([8, 8]), calls("MESH-HD-NHR"), calls("NA-NA-RING", op=Op.SEND)).algorithms
    assert (row.op, row.group_role) == ("all_reduce", "dp")
    assert (row.expected_algorithm, row.predicted_algorithm) == ("MESH-HD-NHR", "MESH-PIPELINE-NHR")


def test_options_win_and_show_that_a_request_did_not_arrive():
    found = run(ranks_on([8, 8], EITHER), calls("MESH-HD-NHR"), hccl_algo="level0:NA;level1:NB")
    assert checks(found) == ["mismatch"]
    assert "reports MESH-HD-NHR where HCCL should configure MESH-NB-NHR" in found.findings[0].summary


def test_a_ring_in_place_of_a_mesh_needs_the_chip():
    assert "HCCS" in run(ranks_on([8]), calls("RING-RING-NHR")).findings[0].action
    assert run(ranks_on([8], EITHER), calls("RING-RING-NHR")).findings == []


def test_cards_that_all_claim_to_be_0_prove_no_mismatch():
    ranks = [each.updated(RankInfo(device=0)) for each in ranks_on([8, 8])]
    assert run(ranks, calls("MESH-NB-NHR")).algorithms[0].result == "unknown"


def test_a_rank_table_places_the_ranks_that_were_not_captured():
    captured = ranks_on([8, 8])[:2]
    assert run(captured, calls("MESH-HD-NHR"), rank_table=rank_table([8, 8])).algorithms[0].result == "match"
    for text in ('{"status": "initializing"}', rank_table([8, 4])):
        found = run(captured, calls("MESH-HD-NHR"), rank_table=text)
        assert (found.algorithms[0].result, found.findings) == ("unknown", [])
    assert "lists 12 ranks, and the job has 16" in found.problems[0]


def test_level_2_accepts_the_older_default_only():
    def result(reported):
        table = rank_table([16] * 4, [0, 0, 1, 1])
        return run(ranks_on([16] * 4, "910_93"), calls(reported), rank_table=table).algorithms[0].result

    assert [result(f"RING-NHR-{last}") for last in ("NHR", "HD", "NB")] == ["match", "match", "mismatch"]


@pytest.mark.parametrize(
    ("chip", "hccl_algo", "reported", "confidence"),
    [
        ("910B", "", "RING-RING-RING", "high"),
        ("910B", None, None, "high"),
        (EITHER, None, "RING-RING-RING", "high"),
        (EITHER, None, "RING-RING", "high"),
        (None, None, "RING-RING-RING", "high"),
        (EITHER, None, None, "low"),
    ],
)
def test_8_and_4_cards_force_a_flat_ring(chip, hccl_algo, reported, confidence):
    (finding,) = run(ranks_on([8, 4], chip, hccl_algo), calls(reported)).findings
    assert (finding.id, finding.confidence, finding.culprits) == ("algorithm/world/flat_ring", confidence, [])
    assert "(8 + 4)" in finding.summary
    assert finding.evidence["estimated_slowdown_ratio"] > 2


@pytest.mark.parametrize(
    ("ranks", "reported", "expected"),
    [
        (ranks_on([8, 8], hccl_algo="level0:NA;level1:pairwise"), "MESH-HD-NHR", ["level1_ignored"]),
        (ranks_on([8, 8], EITHER, "level0:ring")[:2], "MESH-HD-NHR", ["level0_ignored"]),
        (ranks_on([8, 8], "910", "level1:pipeline"), "RING-HD-NHR", ["pipeline_unavailable"]),
        (ranks_on([8, 4], hccl_algo="level1:NHR"), "RING-RING-RING", ["flat_ring", "forced_whole_ring"]),
        (ranks_on([8, 4], hccl_algo="level0:NA"), "RING-RING-RING", ["flat_ring"]),
        (ranks_on([8, 8], hccl_algo="alltoall=level0:NA;level1:pairwise"), "MESH-HD-NHR", []),
    ],
)
def test_dropped_requests(ranks, reported, expected):
    assert checks(run(ranks, calls(reported), calls(reported, op=Op.ALL_TO_ALL))) == expected


@pytest.mark.parametrize("ranks", [ranks_on([8, 8]), ranks_on([8, 8], None, None)])
def test_ranks_that_report_different_algorithms(ranks):
    (finding,) = run(ranks, calls("MESH-HD-NHR"), calls("MESH-NB-NHR", reporters=(8, 9))).findings
    assert finding.evidence["ranks"] == {"MESH-HD-NHR": [0], "MESH-NB-NHR": [8, 9]}


def test_one_rank_with_two_answers_disagrees_with_nobody():
    assert run(ranks_on([16] * 3, EITHER, None), calls("RING-RING-NHR"), calls("RING-NHR-NHR")).findings == []


def test_ranks_started_with_different_values():
    first = ranks_on([8, 8])[:8]
    assert checks(run(first + ranks_on([8, 8], hccl_algo="level1:NB")[8:], calls(None))) == ["ranks_disagree"]
    assert checks(run(first + ranks_on([8, 8], hccl_algo="level0:NA")[8:], calls(None))) == []


def test_an_unreadable_value_from_a_source_is_told_and_judges_nothing():
    found = run(ranks_on([8, 8], hccl_algo="level1:fast"), calls("MESH-NB-NHR"))
    assert (found.algorithms[0].result, found.findings) == ("unknown", [])
    assert "`fast`" in found.problems[0]


def test_many_like_groups_are_one_row_and_one_finding():
    groups = [
        Group(key=n, name=f"tp{n}", role="tp", ranks=tuple(range(8 * n, 8 * n + 8)), size=8)
        for n in range(200)
    ]
    found = audit(
        ranks_on([8] * 200), groups, [calls("RING-RING-NHR", group=n) for n in range(200)], HcclOptions()
    )
    assert [row.groups for row in found.algorithms] == [200]
    assert [(each.group, each.evidence["group_count"]) for each in found.findings] == [("tp0", 200)]


def test_bandwidth_of_a_real_all_reduce():
    size, ns = 37752832 * 4, 2412628
    one_call = calls("MESH-RING", calls=1, bytes=size, transfer_ns=ns, fastest_bytes=size, fastest_ns=ns)
    (row,) = run(ranks_on([8]), one_call).bandwidth
    assert row.algorithm_gb_per_second == pytest.approx(62.6, abs=0.05)
    assert (
        row.bus_gb_per_second == pytest.approx(row.best_bus_gb_per_second) == pytest.approx(109.5, abs=0.05)
    )
    assert 0.8 < row.model_seconds / row.transfer_seconds < 1


def test_calls_without_a_size_or_a_time_have_no_bandwidth():
    rows = calls(None, size_class=None), calls(None, calls=0, bytes=0, transfer_ns=0), calls(None, group=7)
    assert run(ranks_on([8]), *rows).bandwidth == []


def test_a_ring_over_many_servers_gets_a_line_to_try():
    ranks = ranks_on([8] * 32, hccl_algo="level0:NA;level1:ring")
    (advice,) = run(ranks, calls("MESH-RING-NHR", size=1 << 20)).advice
    line = advice.split('"')[1]
    assert "estimate" in advice
    assert {"allreduce=level0:NA", "allgather=level0:NA;level1:ring"} <= set(line.split("/"))
    assert run(ranks, calls("MESH-HD-NHR", size=1 << 20), hccl_algo=str(parse_hccl_algo(line))).advice == []


@pytest.mark.parametrize("cards", [[8], [8, 8], [8] * 4, [8] * 32])
@pytest.mark.parametrize("size", [1 << 10, 1 << 30])
def test_hccls_own_choice_gets_no_advice(cards, size):
    assert run(ranks_on(cards), calls(None, size=size)).advice == []
