import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys

import msgspec
import pytest

from stream_svc.service.analyze import analyze
from stream_svc.simulator.spec import Job
from stream_svc.sources import read_ahead
from stream_svc.sources.read_ahead import BYTES_A_WORKER, MEMORY_FOR_A_BYTE, Parse, ReadAhead
from tests.formats.traces.test_kineto import trace
from tests.support.databases import write_databases

LARGE = BYTES_A_WORKER
PLENTY = 1 << 40


def parses(count, size=LARGE, run=lambda number: (number, os.getpid())):
    return [Parse(number, size, functools.partial(run, number)) for number in range(count)]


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


def test_a_worker_that_is_killed_loses_nothing(caplog):
    def run(number, parent=os.getpid()):  # noqa: B008
        if number == 3 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    planned = parses(12, run=run)
    with started(planned) as ahead:
        assert list(map(ahead.result, planned)) == list(range(12))
    assert "a worker has died" in caplog.text


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import os; from stream_svc.sources.workers import Workers;"
        "workers = Workers(2, [lambda: bytes(10**7)]); workers.begin(0); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)  # until all have closed them
    assert (done.returncode, done.stderr) == (-signal.SIGKILL, b"")


def test_the_report_is_the_same_on_any_number_of_cores(tmp_path, monkeypatch):
    write_databases(Job(dp=4, steps=3, microbatches=1, layers=1), tmp_path)
    damaged = min(tmp_path.rglob("*.db"))
    damaged.write_bytes(damaged.read_bytes()[:9000])
    (tmp_path / "rank7.json").write_text(trace())
    (tmp_path / "rank8.json").write_text(trace()[:-9])
    monkeypatch.setattr(read_ahead, "BYTES_A_WORKER", 1)
    monkeypatch.setattr("time.time", lambda: 1.8e9)
    workers = []
    alone = analyze([tmp_path]).report
    together = analyze(
        [tmp_path], cores=3, on_round=lambda _: workers.extend(multiprocessing.active_children())
    ).report
    assert len(set(workers)) == 3 and alone.counts.rejected == 2
    assert msgspec.json.encode(together) == msgspec.json.encode(alone)
