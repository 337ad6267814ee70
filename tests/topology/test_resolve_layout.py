import json

import pytest

from stream_svc.model.errors import InputError
from stream_svc.model.job import Group, LayoutHint, group_key
from stream_svc.topology.parallel.groups import communication_groups
from stream_svc.topology.parallel.hints import parse_hint, parse_layout
from stream_svc.topology.parallel.layout import Algorithm, Layout
from stream_svc.topology.parallel.resolve import resolve_layout


def group(role, ranks, size=0):
    name = f"{role}:{ranks[0]}:{ranks[-1]}"
    return Group(
        key=group_key(name), name=name, role=role, ranks=tuple(ranks), size=len(ranks) if size == 0 else size
    )


def groups_of(layout, roles=("tp", "cp", "dp", "pp"), named=True):
    rows = communication_groups(layout)
    return [
        group(role if named else None, row) for role in roles if role in rows for row in rows[role].tolist()
    ]


def pipes_of(layout):
    return {each.key for each in groups_of(layout, ["pp"], named=False)}


LAYOUTS = [
    Layout(dp=8),
    Layout(tp=4, dp=4),
    Layout(dp=4, pp=4),
    Layout(tp=2, pp=4),
    Layout(tp=2, dp=3, pp=4),
    Layout(tp=2, cp=2, dp=2, pp=2),
    Layout(tp=2, dp=4, pp=2, algorithm=Algorithm.MEGATRON_DP_LAST),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_groups_with_roles_give_the_layout(layout):
    assert resolve_layout(None, None, groups_of(layout), layout.world_size)[:3] == (layout, "groups", ())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_groups_without_roles_give_the_stages_once_the_senders_are_known(layout):
    found = resolve_layout(
        None, None, groups_of(layout, named=False), layout.world_size, pipes_of(layout)
    ).layout
    ranks = range(layout.world_size)
    assert found.coordinates(ranks).pp.tolist() == layout.coordinates(ranks).pp.tolist()


def test_three_axes_without_roles_are_read_in_the_usual_order():
    layout = Layout(tp=2, dp=3, pp=4)
    assert resolve_layout(None, None, groups_of(layout, named=False), 24).layout == layout


def test_one_dp_group_is_enough():
    assert resolve_layout(None, None, [group("dp", [16, 20, 24, 28])], 64).layout == Layout(tp=4, dp=4, pp=4)


def test_pairs_of_neighbouring_stages_are_a_pipeline():
    pairs = [group("pp", [rank, rank + 4]) for rank in range(12)]
    assert resolve_layout(None, None, pairs, 16).layout == Layout(dp=4, pp=4)


@pytest.mark.parametrize(
    "groups",
    [[], [group(None, range(16))], [group("tp", range(4))], groups_of(Layout(tp=4, dp=4), named=False)],
    ids=["nothing", "world", "tp alone", "two unnamed axes"],
)
def test_no_layout_while_a_pipeline_may_be_hiding(groups):
    assert resolve_layout(None, None, groups, 16).layout is None


def test_the_option_wins_and_its_contradiction_is_told():
    truth = Layout(tp=4, dp=4)
    found = resolve_layout(LayoutHint(tp=2), LayoutHint(tp=4, dp=4), groups_of(truth, ["tp"]), 16)
    assert (found.layout, found.source, found.fits_groups) == (Layout(tp=2, dp=8), "options", False)
    assert "4 of the 4 tp groups" in found.contradictions[0]
    assert "has 4 members, not 2" in found.contradictions[0]


def test_a_stated_order_is_kept_and_contradicted():
    truth = LAYOUTS[-1]
    found = resolve_layout(LayoutHint(tp=2, pp=2, order="tp-cp-ep-dp-pp"), None, groups_of(truth), 16)
    assert "keeps apart" in found.contradictions[0]
    assert resolve_layout(None, LayoutHint(tp=2, pp=2), groups_of(truth), 16)[:3] == (truth, "metadata", ())


def test_a_layout_of_another_size_gives_way():
    found = resolve_layout(LayoutHint(tp=8, dp=4), LayoutHint(tp=4), [], 16)
    assert (found.layout, found.source) == (Layout(tp=4, dp=4), "metadata")
    assert "32, but there are 16 ranks" in found.contradictions[0]


def test_captured_members_alone_contradict_nothing():
    partial = [group("tp", [0, 1], size=8), group("dp", [0], size=None), group("stage", [8, 9], size=None)]
    assert resolve_layout(None, LayoutHint(tp=8, pp=2, dp=1), partial, 16).contradictions == ()


def test_experts_that_break_the_rule_do_not_cost_the_layout():
    assert resolve_layout(None, LayoutHint(cp=2, dp=2, ep=4), [], 4).layout.algorithm is Algorithm.MINDSPEED
    assert resolve_layout(None, LayoutHint(tp=2, dp=2, ep=4), [], 4).layout == Layout(tp=2, dp=2)


def test_real_metadata_agrees_with_its_groups(shared):
    path = shared / "data/exports/group-metadata-8rank/metadata/profiler_metadata.json"
    entries = json.loads(path.read_text())["parallel_group_info"].values()
    groups = [group(entry["group_name"], entry["global_ranks"]) for entry in entries]
    for hint in (LayoutHint(tp=2, pp=2, dp=2), None):
        found = resolve_layout(None, hint, groups, None)
        assert (found.layout, found.contradictions) == (Layout(tp=2, dp=2, pp=2), ())


def test_text_is_read_as_people_type_it():
    assert parse_hint(" TP = 8, pp=4 order=tp-pp-dp") == LayoutHint(tp=8, pp=4, order="tp-pp-dp")
    assert parse_layout("tp=8,pp=4,order=tp-pp-dp", 64) == Layout(
        tp=8, pp=4, dp=2, algorithm=Algorithm.MEGATRON_DP_LAST
    )
    assert parse_layout("cp=4,cp_algo=hybrid_cp_algo,ulysses=2").cp_algo == "hybird_cp_algo"
    assert parse_layout("tp=2,dp=4,ep=2,order=mindie").moe_tp == 4
    assert parse_layout("ep=4").dp == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected sizes"),
        ("tp=0", "above 0"),
        ("tp=2,tp=4", "twice"),
        ("xp=2", "`xp=2`"),
        ("dp=4,ep=3", r"ep \(3\) must divide dp"),
        ("order=dp-tp", "unknown rank order"),
        ("cp=2,order=vllm", "cp must be 1"),
        ("tp=4,tp2d,nd1=3", "nd1"),
        ("window=2,order=vllm", "only with order=mindspeed"),
    ],
)
def test_bad_text_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_hint(text)


@pytest.mark.parametrize(
    ("roles", "named", "guessed"),
    [
        (("tp", "dp", "pp"), True, []),
        (("tp", "pp"), True, ["cp", "dp"]),
        (("tp", "dp", "pp"), False, ["tp", "cp", "dp"]),
    ],
)
def test_sizes_that_the_groups_leave_open_are_marked_as_guessed(roles, named, guessed):
    layout = Layout(tp=2, dp=4, pp=2)
    resolution = resolve_layout(None, None, groups_of(layout, roles, named), 16, pipes_of(layout))
    assert resolution.as_json()["guessed"] == guessed


def test_a_layout_that_rests_on_nothing_is_not_reported():
    assert resolve_layout(None, None, [group(None, [0, 1])], 2, set()).as_json() is None
    assert resolve_layout(None, None, [group("dp", [0, 1])], 2, set()).as_json()["dp"] == 2
