import json
import threading
import time
from collections import defaultdict
from dataclasses import replace

import pytest

from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import write_job
from stream_svc.simulator.spec import QUIET, Fault, Job, Load, Recording

JOB = Job(tp=2, dp=2, pp=2, cards=(4,), steps=3, layers=1, overlap=True)


def read(out):
    files = {int(path.stem.removeprefix("rank-")): path for path in out.glob("node*/rank-*.jsonl")}
    return {
        rank: [json.loads(line) for line in files[rank].read_text().splitlines()] for rank in sorted(files)
    }


def written(out, job=JOB, **options):
    write_job(job, out, EventFormat(**options))
    return read(out)


def of_kind(lines, *kinds):
    return [line for line in lines if line["kind"] in kinds]


def test_a_file_introduces_its_rank_then_runs_in_time_order(tmp_path):
    lines = written(tmp_path)[5]
    assert lines[0].items() >= {"kind": "rank", "node": "node1", "device": 1, "world_size": 8}.items()
    groups = {line["role"]: line["ranks"] for line in of_kind(lines, "group")}
    assert groups == {"world": list(range(8)), "tp": [4, 5], "dp": [5, 7], "pp": [1, 5]}
    ends = [line["end_ns"] for line in lines if "end_ns" in line]
    assert ends == sorted(ends)
    assert [line["step"] for line in of_kind(lines, "step")] == [0, 1, 2]
    assert [line["kind"] for line in lines[-3:]] == ["collective", "step", "exit"]


def test_members_agree_on_each_call_though_their_clocks_do_not(tmp_path):
    ranks = written(tmp_path)
    members = {line["group"]: line["ranks"] for lines in ranks.values() for line in of_kind(lines, "group")}
    calls = defaultdict(list)
    for lines in ranks.values():
        for line in of_kind(lines, "collective"):
            if "peer" not in line:
                calls[line["group"], line["seq"], line["op"], line["bytes"]].append(line["rank"])
    assert all(callers == members[group] for (group, *_), callers in calls.items())
    end = {rank: of_kind(lines, "step")[-1]["end_ns"] for rank, lines in ranks.items()}
    assert abs(end[0] - end[3]) < 1e5 and abs(end[0] - end[4]) > 1e8


def test_a_stall_shows_as_collectives_in_flight_and_no_exit(tmp_path):
    ranks = written(tmp_path, replace(JOB, faults=(Fault("stall", rank=2, onset=1),)))
    for rank, lines in ranks.items():
        assert len(of_kind(lines, "step", "exit")) == 1
        assert ("seq" in lines[-1] and "end_ns" not in lines[-1]) == (rank != 2)
    assert json.loads((tmp_path / "truth.json").read_text())["stalled_ranks"] == [2]


@pytest.mark.parametrize("declared", [True, False])
def test_a_checkpoint_is_a_long_barrier_and_perhaps_a_phase(tmp_path, declared):
    lines = written(tmp_path, replace(JOB, checkpoint_every=2, checkpoint_s=5), phase_lines=declared)[3]
    opened, closed = [line for line in of_kind(lines, "collective") if line["bytes"] == 32]
    assert "end_ns" not in opened and closed == {**opened, "end_ns": closed["end_ns"]}
    assert [line.get("end_ns") for line in of_kind(lines, "phase")] == [None, closed["end_ns"]] * declared


def test_a_flawed_recording_is_a_subset_of_the_whole_one(tmp_path):
    whole = written(tmp_path / "whole")
    recording = Recording(lost=0.1, missing_ranks=(1,), staggered=True)
    flawed = written(tmp_path / "flawed", replace(JOB, recording=recording))
    assert list(flawed) == [0, 2, 3, 4, 5, 6, 7]
    for rank, lines in flawed.items():
        assert all(line in whole[rank] for line in lines)
        assert 0.5 < len(lines) / len(whole[rank]) < 0.97


def test_sizes_and_work_follow_the_tokens(tmp_path):
    job = replace(JOB, ep=2, pp=1, microbatches=1, noise=QUIET, load=Load(batches="padded", hot_expert=1))
    ranks = written(tmp_path, job, work=True)
    calls = [of_kind(ranks[rank], "collective") for rank in (0, 1, 2)]
    work = [of_kind(ranks[rank], "step")[0]["work"] for rank in (0, 1, 2)]
    reduced = [each[0]["bytes"] for each in calls]
    assert reduced[0] == reduced[1] != reduced[2]
    assert reduced[2] / reduced[0] == pytest.approx(work[2] / work[0], rel=1e-3)
    dispatch, combine = calls[0][1:3]
    assert dispatch["received_bytes"] == combine["bytes"] != dispatch["bytes"] == combine["received_bytes"]


def test_a_step_line_can_state_the_loader_s_time(tmp_path):
    ranks = written(tmp_path, replace(JOB, faults=(Fault("loader", rank=2, factor=1.5),)), host_parts=True)
    waited = [of_kind(ranks[rank], "step")[0]["loader_ns"] for rank in (1, 2)]
    assert waited == pytest.approx([0, 100e6], abs=1e6)


def test_the_seed_decides_the_files(tmp_path):
    assert written(tmp_path / "a") == written(tmp_path / "b") != written(tmp_path / "c", replace(JOB, seed=1))


def test_a_live_job_never_runs_ahead_of_the_clock_and_stops_when_told(tmp_path):
    job = replace(JOB, steps=None, compute_ms=40, noise=replace(JOB.noise, clock_skew_s=0))
    stop, leads = threading.Event(), []

    def after(step):
        leads.append(of_kind(read(tmp_path)[0], "step")[-1]["end_ns"] - time.time_ns())
        if step.number == 2:
            stop.set()

    truth = write_job(job, tmp_path, EventFormat(), live=True, stop=stop, on_step=after)
    assert truth.steps_played == 3
    assert max(leads) < 1e6
    assert all(lines[-1]["kind"] == "exit" for lines in read(tmp_path).values())
