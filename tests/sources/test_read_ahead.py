import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import msgspec
import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.spec import Job
from stream_svc.sources import read_ahead
from stream_svc.sources.files import content
from stream_svc.sources.read_ahead import BYTES_A_WORKER, MEMORY_FOR_A_BYTE, Parse, ReadAhead
from tests.formats.traces.test_kineto import trace
from tests.support.databases import write_databases

LARGE = BYTES_A_WORKER
PLENTY = 1 << 40


@pytest.fixture
def job(tmp_path, monkeypatch):
    write_databases(Job(dp=4, steps=3, microbatches=1, layers=1), tmp_path)
    (tmp_path / "rank7.json").write_text(trace())
    monkeypatch.setattr(read_ahead, "BYTES_A_WORKER", 1)
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # other tests leave idle ones
    return tmp_path


def parses(count, size=LARGE, run=lambda number: (number, os.getpid())):
    return [Parse(number, size, functools.partial(run, number), str) for number in range(count)]


@contextlib.contextmanager
def started(planned, cores=2, memory_bytes=PLENTY):
    before = multiprocessing.active_children()
    with contextlib.closing(ReadAhead(cores, memory_bytes)) as ahead:
        ahead.start(planned)
        yield ahead
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize(
    ("size", "cores", "memory_bytes", "is_elsewhere"),
    [
        (LARGE, 2, PLENTY, True),
        (LARGE, 2, LARGE * MEMORY_FOR_A_BYTE, True),
        (LARGE, 2, LARGE, False),
        (LARGE, 1, PLENTY, False),
        (1000, 2, PLENTY, False),
    ],
)
def test_workers_parse_only_what_is_worth_it_and_fits(size, cores, memory_bytes, is_elsewhere):
    planned = parses(20, size)
    with started(planned, cores, memory_bytes) as ahead:
        numbers, pids = zip(*map(ahead.result, planned), strict=True)
    assert numbers == tuple(range(20))
    assert {pid != os.getpid() for pid in pids} == {is_elsewhere}


def test_readers_may_skip_repeat_and_go_back():
    planned, order = parses(40), [1, 30, 2, 30, 31, 39, 0]
    with started(planned) as ahead:
        assert [ahead.result(planned[number])[0] for number in order] == order


def test_workers_run_no_further_ahead_than_memory_allows(tmp_path):
    planned = parses(20, run=lambda number: (tmp_path / str(number)).write_text("x"))
    with started(planned, memory_bytes=2 * LARGE * MEMORY_FOR_A_BYTE) as ahead:
        for asked, parse in enumerate(planned, 1):
            ahead.result(parse)
            assert len(list(tmp_path.iterdir())) <= asked + 2


def test_an_error_is_raised_where_the_result_is_asked_for():
    planned = parses(3, run=lambda number: 6 // number)
    with started(planned) as ahead:
        with pytest.raises(ZeroDivisionError):
            ahead.result(planned[0])
        assert [ahead.result(parse) for parse in planned[1:]] == [6, 3]


def die_unless(spared):
    assert os.getpid() != spared
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_is_killed_once_loses_nothing(tmp_path, caplog):
    def run(number, parent=os.getpid()):  # noqa: B008
        if number == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            die_unless(parent)
        return number

    planned = parses(6, run=run)
    with started(planned) as ahead:
        assert list(map(ahead.result, planned)) == list(range(6))
    assert "a worker has died" in caplog.text


def test_files_that_kill_their_workers_cost_only_themselves(job, monkeypatch):
    def read_head(path, max_bytes, parent=os.getpid(), real=content.read_head):  # noqa: B008
        if path.name in ("profiler_info_2.json", "rank7.json") and os.getpid() != parent:
            die_unless(parent)
        return real(path, max_bytes)

    monkeypatch.setattr(content, "read_head", read_head)
    report = analyze([job], cores=2).report
    died = {os.path.basename(each.path) for each in report.notices if "parsed it died" in each.message}
    assert died == {"ascend_pytorch_profiler_2.db", "rank7.json"}
    assert sum(each.kind == "profiler database" and each.state == "read" for each in report.inputs) == 3


def test_ctrl_c_ends_the_workers(job):
    def interrupt(_):
        for process in (
            *set(multiprocessing.active_children()) - set(before),
            multiprocessing.current_process(),
        ):
            os.kill(process.pid, signal.SIGINT)

    before, handler = (
        multiprocessing.active_children(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            analyze([job], cores=2, on_round=interrupt)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert multiprocessing.active_children() == before


def test_nothing_is_forked_beside_a_thread_or_in_a_pool(job, monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    with monkeypatch.context() as patch:
        patch.setattr(threading, "active_count", lambda: 2)
        assert analyze([job], cores=2).report.counts.collectives
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert analyze([job], cores=2).report.counts.collectives


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import os; from stream_svc.sources.workers import Workers;"
        "workers = Workers(2, [lambda: bytes(10**7)]); workers.begin(0); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)  # until all have closed them
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")


def test_the_report_is_the_same_on_any_number_of_cores(job, monkeypatch):
    damaged = min(job.rglob("*.db"))
    damaged.write_bytes(damaged.read_bytes()[:9000])
    (job / "rank8.json").write_text(trace()[:-9])
    monkeypatch.setattr("time.time", lambda: 1.8e9)
    workers = []
    alone = analyze([job]).report
    together = analyze(
        [job], cores=3, on_round=lambda _: workers.extend(multiprocessing.active_children())
    ).report
    assert len(set(workers)) == 3 and alone.counts.rejected == 2
    assert msgspec.json.encode(together) == msgspec.json.encode(alone)
