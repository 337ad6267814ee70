"""HCCL_ALGO, rank tables and chip names, and the configurator's inputs that follow from them."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.model.errors import InputError
from stream_svc.topology.hccl.chips import parse_chip
from stream_svc.topology.hccl.communicator import Place, Setting, shape_of, views
from stream_svc.topology.hccl.configurator import ConfigurationError, configure
from stream_svc.topology.hccl.names import Device, HcclOp, Inner, Outer, Triple, parse_reported
from stream_svc.topology.hccl.placement import Placement
from stream_svc.topology.hccl.rank_table import parse_rank_table
from stream_svc.topology.hccl.requests import parse_hccl_algo
from tests.support.rank_tables import rank_table


def views_of(chip, cards, pods=None, algo="", **setting):
    places = parse_rank_table(rank_table(cards, pods), chip).places
    return views(shape_of(places), Setting(device=chip, requests=parse_hccl_algo(algo), **setting))


def test_hccl_algo_parses_as_the_vendors_code_does(shared):
    for case in json.loads((shared / "vectors/hccl_algo_env.json").read_text())["vectors"]:
        if "error" in case:
            with pytest.raises(InputError):
                parse_hccl_algo(case["value"])
            continue
        requests = parse_hccl_algo(case["value"])
        for op in HcclOp:
            expected = case["config"].get(op.name, case["config"]["*"])
            assert [word.name for word in requests.of(op)] == expected, case["value"]
        assert parse_hccl_algo(str(requests)) == requests


def test_a_bad_hccl_algo_names_the_piece():
    with pytest.raises(InputError, match="`nhr`: unknown algorithm"):
        parse_hccl_algo("allreduce=level0:NA;level1:nhr/allgather=level1:NB")


@pytest.mark.parametrize(
    ("chip", "cards", "modules", "per_module", "links", "all_reduce"),
    [
        (Device.A2, [8], 1, [8], [(56, 0, 0)], "MESH-RING-NHR"),
        (Device.A2, [8, 8], 2, [8], [(56, 0, 0)], "MESH-HD-NHR"),
        (Device.A2, [8, 8, 8], 3, [8], [(56, 0, 0)], "MESH-RING-NHR"),
        (Device.A2, [16], 2, [8], [(112, 0, 0)], "MESH-HD-NHR"),
        (Device.A2, [1, 1, 1, 1], 4, [1], [(0, 0, 0)], "RING-HD-NHR"),
        (Device.A2, [8, 4], 2, [8, 4], [(56, 0, 0), (12, 0, 0)], "RING-RING-RING"),
        (Device.A3, [16, 16], 2, [16], [(0, 16, 224)], "RING-NHR-NHR"),
        (Device.A1, [8, 8], 2, [8], [(24, 0, 0)], "RING-HD-NHR"),
    ],
)
def test_usual_clusters_from_their_rank_tables(chip, cards, modules, per_module, links, all_reduce):
    seen = [view.inputs for view in views_of(chip, cards)]
    assert {each.modules for each in seen} == {modules}
    assert [each.per_module for each in seen] == per_module
    assert [(each.hccs, each.sio, each.hccs_sw) for each in seen] == links
    assert {str(configure(each).get(HcclOp.ALLREDUCE).triple) for each in seen} == {all_reduce}


def test_uneven_super_pods_are_cut_equal_unless_ahc_is_asked_for():
    cards, pods = [16] * 6, [0, 0, 1, 1, 1, 1]
    (cut,) = views_of(Device.A3, cards, pods)
    assert (cut.pods, cut.inputs.pod_server_asym) == (3, False)
    (kept,) = views_of(Device.A3, cards, pods, "level1:AHC")
    assert kept.pods == 2
    assert configure(kept.inputs).get(HcclOp.ALLREDUCE).triple.level1 is Outer.AHC
    assert configure(kept.inputs).get(HcclOp.BROADCAST).triple.flat_ring


def test_mixed_chips_are_cut_into_equal_modules():
    inputs = views_of(Device.A2, [8, 4], mixed_devices=True)[0].inputs
    assert (inputs.per_module, inputs.hccs, inputs.module_asym) == (4, 12, False)


def test_queries_after_configuration():
    configuration = configure(views_of(Device.A2, [8, 8])[0].inputs)
    assert configuration.get(999) == configuration.get(HcclOp.INVALID)
    star = Triple(Inner.MESH, Outer.STAR)
    assert configuration.set(HcclOp.REDUCE, star).get(HcclOp.REDUCE).triple.effective_level0 is Inner.STAR
    with pytest.raises(ConfigurationError):
        configuration.set(HcclOp.REDUCE, Triple(Inner.WHOLE_RING, Outer.HD))


@given(st.lists(st.lists(st.integers(0, 35), min_size=1, max_size=6, unique=True), max_size=30))
def test_remembered_shapes_equal_fresh_ones(groups):
    places = {rank: Place(f"s{rank // 3}", rank % 3, f"p{rank // 12}") for rank in range(36)}
    placement = Placement(places)
    for ranks in groups:
        remembered, fresh = placement.shape(ranks)[0], shape_of(places[rank] for rank in ranks)
        setting = Setting(device=Device.A3)
        assert set(views(remembered, setting)) == set(views(fresh, setting))


def changed(path, value, pods=None):
    table = node = json.loads(rank_table([2, 2], pods))
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return json.dumps(table)


CARD = ("server_list", 1, "device", 0)


@pytest.mark.parametrize(
    ("text", "piece"),
    [
        ("[", "not JSON"),
        (changed(["status"], None), "status is missing"),
        (changed(["version"], "1.1"), "version is `1.1`"),
        (changed(["server_count"], "3"), "server_count"),
        (
            changed(["server_list", 1, "server_id"], "node0"),
            r"server_list\[1\].server_id `node0` is used twice",
        ),
        (changed(["server_list", 1, "device"], []), r"server_list\[1\].device must be"),
        (changed([*CARD, "rank_id"], "9"), "rank_id 2 is missing"),
        (changed([*CARD, "rank_id"], "x"), r"device\[0\].rank_id is `x`"),
        (changed([*CARD, "device_id"], "1"), "device_id `1` is used twice"),
        (changed([*CARD, "device_ip"], "10.1.0.0"), "device_ip `10.1.0.0` is used twice"),
        (changed([*CARD, "device_ip"], "10.2.0.0,10.3.0.0"), "as many addresses"),
        (changed([*CARD, "super_device_id"], None, [0, 1]), "super_device_id is missing"),
        (
            changed(["super_pod_list", 1, "server_list", 0, "server_id"], "x", [0, 1]),
            "`x` is not in server_list",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_rank_table_names_the_piece(text, piece):
    with pytest.raises(InputError, match=piece):
        parse_rank_table(text)


def test_rules_that_depend_on_the_chip():
    with pytest.raises(InputError, match="different sizes"):
        parse_rank_table(rank_table([8, 4]), Device.A1)
    assert (
        "device_ip is missing" in parse_rank_table(changed([*CARD, "device_ip"], ""), Device.A2).warnings[0]
    )


def test_numbers_are_read_with_a_warning():
    table = parse_rank_table(changed([*CARD, "rank_id"], 2))
    assert table.places[2] == Place("node1", 0)
    assert "HCCL accepts only strings" in table.warnings[0]


def test_a_table_being_written_is_not_yet():
    assert not parse_rank_table('{"status": "initializing"}').ready


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
PATHS = [
    *([key] for key in ("version", "server_count", "server_list", "super_pod_list")),
    *([*CARD, key] for key in ("device_id", "rank_id", "device_ip", "super_device_id")),
    *(["super_pod_list", 0, key] for key in ("super_pod_id", "server_list")),
    *(["server_list", 0, key] for key in ("server_id", "host_ip", "device")),
]


@given(st.sampled_from(PATHS), JSON)
def test_any_value_gives_a_whole_table_or_an_input_error(path, value):
    with contextlib.suppress(InputError):
        assert len(parse_rank_table(changed(path, value, [0, 1])).places) == 4


def test_chip_names():
    assert parse_chip("Ascend910B") == parse_chip("910B|910_93") == (Device.A2, Device.A3)
    assert parse_chip("Ascend910B3") == parse_chip("a2") == parse_chip("910B") == (Device.A2,)
    assert parse_chip("Ascend910_9391") == (Device.A3,)
    with pytest.raises(InputError, match="H100"):
        parse_chip("H100")


def test_reported_strings():
    assert parse_reported("MESH-RING") == ("MESH", "RING")
    assert [parse_reported(text) for text in ("N/A", "", "not found", "123456", "RING")] == [None] * 5
