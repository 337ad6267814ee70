"""A job's logs, from the file to the finding."""

import gzip
import json

import pytest

from stream_svc.model.errors import InputError
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.service.analyze import analyze
from stream_svc.sources.logs.reader import LogReader
from stream_svc.sources.reader import ReadOptions
from tests.support import jobs, logs
from tests.support.jobs import outcome
from tests.support.logs import VERSIONS, timeout, torchrun_end, traceback
from tests.support.needs import shared_path
from tests.support.state import load_state

CRASH = traceback(2, "ValueError: bad batch") + traceback(0, logs.PEER_GONE)
CRASH += torchrun_end({0: 1, 2: 1, 1: -15}, signalled=[1])


@pytest.fixture
def read(tmp_path):
    def report(text=None, **files):
        for name, content in ({"slurm-4711.out": text} if text else files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return analyze([tmp_path]).report

    return report


def timeouts(version, ranks, **call):
    return "".join(timeout(version, rank, **call) for rank in ranks)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_rank_with_no_timeout_is_named_but_not_for_sure(read, version):
    report = read(logs.progress(3) + timeouts(version, [0, 1, 3, 4]))
    assert (report.status, outcome(report)) == ("failed", ("stall", "unknown", [2], "low"))
    assert (report.findings[0].evidence["op"], report.findings[0].evidence["seq"]) == ("all_reduce", 812)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_rank_in_another_op_is_named(read, version):
    report = read(timeouts(version, [0, 1, 3]) + timeout(version, 2, op="BROADCAST"))
    assert outcome(report) == ("stall", "mismatch", [2], "low" if version == "2.1" else "high")


@pytest.mark.parametrize(
    ("op", "culprits"), [("_ALLGATHER_BASE", [0]), ("ALLTOALL_BASE", []), ("GATHER", [])]
)
def test_another_size_is_a_mismatch_only_where_sizes_must_agree(read, op, culprits):
    report = read(timeouts("2.5", [1, 2, 3], op=op) + timeout("2.5", 0, op=op, elements=7))
    assert outcome(report)[2] == culprits


def test_a_dump_signal_with_a_lower_number_proves_who_never_came(read):
    signals = logs.dump_signal(2, 0, launched=811, completed=811)
    signals += logs.dump_signal(3, 0, launched=812, completed=811)
    assert outcome(read(timeouts("2.7", [0, 1]) + signals)) == ("stall", "host", [2], "high")


def test_a_place_in_a_subgroup_is_not_taken_for_a_rank(read):
    text = timeouts("2.5", [0, 1, 2, 3]) + timeout("2.5", 4, guid=5, place=0, seq=9)
    text += timeout("2.5", 6, guid=5, place=2, seq=9)
    assert outcome(read(text))[2] == [5]


@pytest.mark.parametrize(
    ("ranks", "lack"), [(range(8, 16), "no timeout of rank 0"), (range(8), "more than 8")]
)
def test_the_log_of_one_node_says_what_is_missing(read, ranks, lack):
    report = read(timeouts("2.5", ranks))
    assert outcome(report) == ("stall", "unknown", [], "low")
    assert lack in report.verdict


def test_a_rank_that_the_launcher_had_to_kill_hung_and_did_not_crash(read):
    report = read(timeouts("2.5", [0, 1, 3]) + torchrun_end({0: -6, 1: -6, 3: -6, 2: -9}, signalled=[2]))
    assert outcome(report)[::2] == ("stall", [2])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text,
        lambda text: "".join(f" 3: {line}\n" for line in text.splitlines()),
        lambda text: "".join(f"gpu-7.example: {line}\r\n" for line in text.splitlines()),
        lambda text: "".join(f"2026-03-02T09:10:03.1Z \x1b[31m{line}\x1b[0m\n" for line in text.splitlines()),
        lambda text: " 7%|▋  | 70/1000 [00:10<02:11]\r" * 3000 + " 8%|▊  |" + text,
        lambda text: text.replace("\n[rank2]", "\nloss: 0.3\n[rank2]"),
        lambda text: "".join(
            json.dumps({"log": x, "stream": "stderr"}) + "\n" for x in text.splitlines(True)
        ),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress((logs.progress(400) + text).encode()),
    ],
    ids=["plain", "srun", "pdsh", "colour", "bar", "mixed", "docker", "web page", "utf-16", "gzip"],
)
def test_the_rank_that_raised_is_named_and_not_the_first_that_torchrun_saw(read, spoil):
    report = read(spoil(CRASH))
    [finding] = report.findings
    assert (report.status, outcome(report)) == ("failed", ("crash", "exception", [2], "high"))
    assert finding.evidence["error"] == "ValueError: bad batch (/w/train.py:41)"
    assert finding.culprits[0].node == "node0"


def test_a_killed_rank_is_named_from_the_table(read):
    text = traceback(0, logs.PEER_GONE) + torchrun_end({9: -9, 8: -15}, signalled=[8], host="node1")
    assert outcome(read(text)) == ("crash", "killed", [9], "high")


@pytest.mark.parametrize(
    ("error", "expected"), [("KeyError: 3", ("crash", [1])), (logs.GLOO_TIMEOUT, ("stall", [0]))]
)
def test_a_traceback_without_a_rank_goes_to_the_worker_that_failed(read, error, expected):
    text = traceback(None, error) + torchrun_end({1: 1, 0: -15}, signalled=[0])
    assert outcome(read(text))[::2] == expected


@pytest.mark.parametrize(
    ("victims", "table", "culprits"), [([1], False, []), ([0, 1, 3], True, []), ([0, 1, 3], False, [2])]
)
def test_a_silent_rank_is_the_lost_peer_only_if_a_launcher_would_not_have_told(
    read, victims, table, culprits
):
    text = "".join(traceback(rank, logs.PEER_GONE) for rank in victims)
    report = read(text + torchrun_end(dict.fromkeys(victims, 1)) * table)
    assert outcome(report) == ("crash", "unknown", culprits, "low")


def test_a_worker_that_alone_was_told_to_end_is_suspected(read):
    assert outcome(read(torchrun_end({4: -15, 5: -15}, signalled=[5]))) == ("crash", "killed", [4], "low")
    assert not read(torchrun_end({4: -15, 5: -15})).findings


@pytest.mark.parametrize(
    ("error", "culprits"),
    [
        ("[Rank 0]: Ranks 3, 5 failed to pass monitoredBarrier in 30000 ms", [3, 5]),
        ("error code is 507048\n[rank0]: EI0002: no Notify record from remote rank [5]", [5]),
    ],
)
def test_a_timeout_that_names_whom_it_waited_for_is_followed(read, error, culprits):
    assert outcome(read(traceback(0, f"RuntimeError: {error}"))) == ("stall", "unknown", culprits, "low")


def test_a_timeout_of_the_store_is_in_the_start_up(read):
    assert "start-up" in read(traceback(9, "DistStoreError: Timed out after 9 s waiting for clients")).verdict


def test_a_rank_that_ray_may_have_folded_away_is_no_suspect(read):
    report = read(timeouts("2.5", [0, 2]).replace("timing out.", "timing out. [repeated 6x across cluster]"))
    assert outcome(report) == ("stall", "unknown", [], "low")
    assert "RAY_DEDUP_LOGS" in report.verdict


def test_a_preemption_names_nobody(read):
    stop = "slurmstepd: error: *** JOB 4711 ON node0 CANCELLED AT 2026-03-02T09:10:00 DUE TO PREEMPTION ***\n"
    report = read(stop + traceback(0, logs.PEER_GONE) + traceback(2, logs.PEER_GONE))
    assert (report.findings, report.status) == ([], "insufficient_data")


@pytest.mark.parametrize(
    "earlier",
    [
        traceback(1, "KeyError: 3") + torchrun_end({1: 1}, table=False),
        traceback(1, "KeyError: 3") + torchrun_end({1: 1, 0: -15, 2: -15}, signalled=[0, 2]),
    ],
    ids=["attempt", "run"],
)
def test_only_the_last_failure_in_a_file_counts(read, earlier):
    assert outcome(read(earlier + CRASH)) == ("crash", "exception", [2], "high")


def test_only_the_last_hang_in_a_file_counts(read):
    text = timeouts("2.5", [0, 2, 3]) + timeouts("2.5", [0, 1, 3], seq=40, at="11:00:00")
    assert outcome(read(text))[2] == [2]


@pytest.mark.parametrize("steps", [3, 1000])
def test_a_log_without_such_lines_is_skipped_with_a_word(read, steps):
    with pytest.raises(InputError, match=r"slurm-4711\.out: .*no line about a timeout or a failed rank"):
        read(logs.progress(steps))


def test_a_rank_in_a_file_s_name_stands_for_lines_that_give_none(read):
    files = {f"rank{rank}.log": timeout("2.1", rank % 2) for rank in (0, 1, 3)}
    assert outcome(read(**files))[2] == [2]


def test_a_log_adds_to_event_lines(read):
    lines = "".join(line.text for line in jobs.data_parallel(4, 8))
    report = read(**{"events.jsonl": lines, "slurm-1.out": CRASH})
    assert (outcome(report), report.findings[0].culprits[0].device) == (
        ("crash", "exception", [2], "high"),
        2,
    )


def test_a_profile_beside_a_log_does_not_make_a_silent_rank_a_sure_culprit(read):
    lines = "".join(line.text for line in jobs.data_parallel(4, 8))
    report = read(**{"events.jsonl": lines, "slurm-1.out": timeouts("2.5", [0, 1, 3])})
    assert outcome(report) == ("stall", "unknown", [2], "low")


def test_a_log_stands_in_for_a_lost_dump(read):
    call = {
        "process_group": ["0", "default_pg"],
        "collective_seq_id": 812,
        "profiling_name": "nccl:all_reduce",
    }
    entries = [{**call, "time_created_ns": 10**18, "state": "scheduled"}]
    dump = json.dumps({"version": "2.4", "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}}, "entries": entries})
    assert outcome(read(trace_0=dump, trace_1=dump))[2:] == ([2, 3], "low")
    assert outcome(read(timeouts("2.5", [0, 3])))[2:] == ([2], "high")


def test_cutting_and_restarting_change_nothing(tmp_path):
    path, text = tmp_path / "a.log", (timeouts("2.7", [4, 5]) + CRASH).encode()
    found = []
    for size in (len(text), 97):
        reader, latest = LogReader(path, ReadOptions()), {}
        for end in range(size, len(text) + size, size):
            path.write_bytes(text[:end])
            latest |= {each.rank: each for each in reader.poll(final=False).logs}
            saved, reader = pack_state(reader.save()), LogReader(path, ReadOptions())
            load_state(reader, unpack_state(saved))
        found.append({rank: (x.call, x.exit, x.node) for rank, x in latest.items() if not x.is_withdrawn})
    assert found[0] == found[1]
    assert sorted(found[0]) == [0, 1, 2, 4, 5]


def test_plog_waits_are_followed_through_subgroups_and_nodes(read):
    waits, files = {0: ("tp0", 1), 1: ("world", 2), 2: ("tp1", 1)}, {}
    for rank in range(4):
        pid, node = 100 * (rank // 2 + 1) + rank, f"worker-{rank // 2}"
        groups = {"world": (rank, 4), f"tp{rank // 2}": (rank % 2, 2)}
        files[f"{node}/run/plog/plog-{pid}_2.log"] = logs.plog_start(pid, groups, device=rank + 4, day=2)
        if rank in waits:
            files[f"{node}/debug/plog/plog-{pid}_2.log"] = logs.plog_timeout(pid, *waits[rank], day=2)
    earlier = logs.plog_start(99, {"old": (0, 8)}, device=0) + logs.plog_timeout(99, "old", "local")
    [finding] = read(**files, **{"worker-0/debug/plog/plog-99_1.log": earlier}).findings
    assert [(each.rank, each.node, each.device) for each in finding.culprits] == [(3, "10.0.0.2", 7)]


def test_a_circle_of_plog_waits_with_one_rank_in_another_op_is_a_mismatch(read):
    files = {
        f"plog-{100 + rank}_1.log": logs.plog_start(100 + rank, {"world": (rank, 3)}, device=rank)
        + logs.plog_timeout(100 + rank, "world", (rank + 1) % 3)
        for rank in range(3)
    }
    files["plog-101_1.log"] = files["plog-101_1.log"].replace("AllGather", "Broadcast")
    assert outcome(read(**files)) == ("stall", "mismatch", [1], "high")


@pytest.mark.parametrize(
    ("name", "expected"), [("plog-chain", ("device", [2])), ("plog-cycle", ("deadlock", [0, 1, 2]))]
)
def test_the_vendor_s_plogs(name, expected):
    assert outcome(analyze([shared_path(f"data/logs/{name}")]).report)[1:3] == expected
