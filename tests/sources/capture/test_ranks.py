import os
import socket
import subprocess
import sys
import time

import pytest

from stream_svc.analysis.node.summariser import Summariser
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.reading import Reading
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources.capture.ranks import MAX_RANK_WAIT_S
from tests.support.captures import EPOCH_NS, Capture, Follower, read


def write(root, device, groups, **info):
    """`groups` gives the place and size in each group."""
    capture = Capture(device)
    for number, (name, (place, size)) in enumerate(groups.items()):
        capture.collective(name, 1, [number], 100 * number, place=place, size=size)
        capture.run(1, number, 100 * number + 20, 100 * number + 50, sqe=7)
    capture.collective(name, 1, [99], 5000, place=place, size=size)  # launched, and yet to run
    capture.write(root / f"PROF_{info.get('hostname')}_{device}", **info)


def ranks(result):
    return {activity.info.device: activity.info.rank for activity in result.activities}


def test_the_world_group_gives_the_rank_and_siblings_give_the_peers(tmp_path):
    for device in range(2):
        write(tmp_path, device, {"tp": (device, 2), f"dp{device}": (2, 4), "world": (4 + device, 8)})
    result = read(tmp_path)
    assert ranks(result) == {0: 4, 1: 5}
    assert [call["wait_peer"] for call in result.collectives if call["rank"] == 4] == [5, UNKNOWN, 5]
    assert {activity.info.world_size for activity in result.activities} == {8}


def test_one_place_in_two_groups_of_a_size_shows_that_neither_is_the_world(tmp_path):
    for device in range(2):
        write(tmp_path, device, {"tp": (device, 2), f"dp{device}": (2, 4)})
    result = read(tmp_path)
    assert ranks(result) == {0: None, 1: None}
    assert all("--rank-map" in notice.message for notice in result.stats.notices)
    assert result.reasons == ["unknown_rank"] * 2


def test_a_group_that_fills_the_node_is_not_the_world_if_others_reach_beyond_it(tmp_path):
    for device in range(4):
        write(tmp_path, device, {"tp": (device, 4), f"pp{device}": (1, 2)})
    assert set(ranks(read(tmp_path)).values()) == {None}


@pytest.mark.parametrize(("rank", "groups"), [(0, {"tp": (0, 2), "dp": (0, 4)}), (9, {"tp": (1, 8)})])
def test_places_are_not_passed_off_as_ranks(tmp_path, rank, groups):
    write(tmp_path, 0, groups, rank_id=rank)
    assert {call["wait_peer"] for call in read(tmp_path).collectives} == {UNKNOWN}


def test_live_rows_wait_for_the_world_group_to_settle(tmp_path):
    write(tmp_path, 0, {"world": (3, 8)}, ended=False)
    follower = Follower(tmp_path).wait(2)
    assert not follower.tasks
    assert [task["rank"] for task in follower.wait(7).tasks] == [3]


def test_live_rows_flow_without_a_rank_in_the_end(tmp_path):
    for device in range(2):
        write(tmp_path, device, {f"dp{device}": (2, 4)}, ended=False)
    follower = Follower(tmp_path).wait(int(MAX_RANK_WAIT_S) + 6)
    assert [task["rank"] for task in follower.tasks] == [None, None]


@pytest.mark.parametrize("key", ["3", "node0:3", "PROF_None_3"])
def test_the_rank_map_wins(tmp_path, key):
    write(tmp_path, 3, {"world": (3, 8)}, rank_id=3)
    assert ranks(read(tmp_path, rank_map={key: 11, "node1:3": 12})) == {3: 11}


@pytest.mark.parametrize(
    ("other_host", "began_s", "rank"), [(False, 5, 41), (True, 5, None), (False, -600, None)]
)
def test_the_rank_variable_counts_only_if_the_process_is_the_writer(tmp_path, other_host, began_s, rank):
    command = [sys.executable, "-c", "print(); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"RANK": "41"}, **pipes) as writer:
        writer.stdout.readline()
        hostname = "elsewhere" if other_host else socket.gethostname()
        Capture().write(
            tmp_path, pid=writer.pid, hostname=hostname, begin_ns=time.time_ns() + began_s * 10**9
        )
        result = read(tmp_path)
        writer.communicate(b"\n")
    assert ranks(result) == {0: rank}
    assert result.activities[0].info.attempt == str(writer.pid)


def test_metadata_gives_roles_members_and_layout(tmp_path):
    write_job(Job(tp=2, dp=2, steps=1), tmp_path, CaptureFormat(metadata=True, level=0))
    result = read(tmp_path)
    groups = {(group.role, group.ranks) for activity in result.activities for group in activity.groups}
    assert {("tp", (0, 1)), ("tp", (2, 3))} <= groups
    assert {(activity.info.rank, activity.info.layout.tp) for activity in result.activities} == {
        (rank, 2) for rank in range(4)
    }


def test_a_rank_is_known_before_its_device_has_written(tmp_path):
    write(tmp_path, 0, {"world": (3, 8)}, ended=False)
    next(tmp_path.rglob("stars_soc*")).unlink()
    assert ranks(read(tmp_path)) == {0: 3}


def test_a_world_group_at_the_end_of_a_long_capture_names_its_first_tasks_too(tmp_path, monkeypatch):
    monkeypatch.setattr("stream_svc.sources.capture.feed.PIECE_BYTES", 4096)
    monkeypatch.setattr("stream_svc.sources.capture.feed.LOG_PIECE_BYTES", 4096)
    monkeypatch.setattr("stream_svc.matching.capture.WANTED_TASKS", 50)
    write_job(Job(tp=2, dp=2, layers=8, steps=1, compute_ms=9000), tmp_path, CaptureFormat(slice_bytes=8192))
    [folder] = tmp_path.rglob("device_3")
    assert {task["rank"] for task in read(folder.parent).tasks} == {3}


def test_a_restart_with_new_group_names_does_not_hide_the_ranks(tmp_path):
    for attempt in range(2):
        for device in range(2):
            groups = {f"world of attempt {attempt}": (device, 2)}
            write(tmp_path / f"{attempt}{device}", device, groups, begin_ns=EPOCH_NS + attempt * 30 * 10**9)
    assert sorted(task["rank"] for task in read(tmp_path).tasks) == [0, 0, 1, 1]


def test_a_member_with_a_higher_stated_rank_shows_that_the_world_is_larger(tmp_path):
    write(tmp_path, 0, {"tp": (0, 2), "dp": (1, 4)})
    write(tmp_path, 1, {"tp": (1, 2)}, rank_id=9)
    assert ranks(read(tmp_path)) == {0: None, 1: 9}


def test_ranks_taken_from_a_lone_group_are_withdrawn_once_another_reaches_beyond_it(tmp_path):
    for device in range(4):
        write(tmp_path, device, {"tp": (device, 4)}, ended=False)
    follower, summariser = Follower(tmp_path).wait(7), Summariser("job", "node1", 1)
    summariser.add(Reading(activities=follower.activities), 0)
    assert [each.withdrawn for each in summariser.summary().progress] == [False] * 4

    for device in range(4):
        capture = Capture(device)
        for task in (100, 101):
            capture.collective(f"dp{device}", 1, [task], 100 * task, place=1, size=2)
        capture.write(tmp_path / f"PROF_None_{device}", ended=False)
    follower.activities = []
    summariser.add(Reading(activities=follower.wait(5).activities), 1)
    assert [each.withdrawn for each in summariser.summary().progress] == [True] * 4


@pytest.mark.parametrize(
    ("other_group", "options"),
    [({"world": (1, 4)}, {}), ({"its own world": (1, 2)}, {"job_of": lambda path: path.parent.parent.name})],
)
def test_another_job_on_the_node_hides_no_rank(tmp_path, other_group, options):
    for device in range(2):
        write(tmp_path / "first", device, {"world": (device, 2)})
    write(tmp_path / "second", 5, other_group)
    assert ranks(read(tmp_path, **options)) == {0: 0, 1: 1, 5: 1}
