import pytest

from stream_svc.formats.capture import streams
from stream_svc.sources import watcher
from stream_svc.sources.capture.feed import HOST_PAUSE_S
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from tests.support.captures import MS, Capture, Follower, Result

TASKS = 1000
HOST_RECORDS = 3 * 3 * TASKS


class Busy(Result):
    """A capture whose host has launched three bursts, and whose log is written a burst at a time."""

    def __init__(self, folder):
        super().__init__()
        capture, self.now_s = Capture(), 0.0
        for task in range(3 * TASKS):
            capture.launch("MatMul", 1, task, MS * task)
            capture.run(1, task, MS * task + 3, MS * task + 8)
        self._log = capture.write(folder, ended=False, rank_id=0) / f"data/{streams.TASK_LOG}.0.slice_0"
        self._unwritten = self._log.read_bytes()
        self._log.write_bytes(b"")
        self.watcher = watcher.Watcher(
            [folder], KINDS, ReadOptions(), live=True, rests=True, clock=lambda: self.now_s
        )

    def burst(self):
        with self._log.open("ab") as log:
            log.write(self._unwritten[: TASKS * 128])
        self._unwritten = self._unwritten[TASKS * 128 :]

    def take(self, updates):
        for update in updates:
            self.add(update.result)
        return len(self.tasks)

    def tick(self, seconds=watcher.TICK_S):
        self.now_s += seconds
        return self.take(self.watcher.round())


@pytest.fixture
def busy(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "BULK_TASKS", TASKS // 2)
    monkeypatch.setattr("stream_svc.sources.capture.feed.SETTLE_S", 0)
    busy = Busy(tmp_path)
    busy.burst()
    assert TASKS // 2 < busy.tick() <= TASKS
    busy.burst()
    assert busy.tick() <= TASKS and busy.watcher.has_resting
    return busy


def test_a_busy_capture_is_read_when_results_are_due(busy):
    assert busy.take(busy.watcher.wake()) > 1.5 * TASKS
    assert set(busy.names) == {"MatMul"}


def test_a_rest_ends_by_itself_in_a_long_window(busy):
    assert busy.tick(watcher.MAX_REST_S) > 1.5 * TASKS


def test_nothing_rests_at_a_stop(busy):
    busy.watcher.hurry()
    assert busy.tick(0) > 1.5 * TASKS


def test_a_capture_that_has_paused_is_polled_at_every_tick_again(busy):
    busy.take(busy.watcher.wake())
    busy.take(busy.watcher.wake())
    busy.burst()
    assert busy.tick() > 2.5 * TASKS


@pytest.mark.parametrize("pauses", [False, True])
def test_launches_that_no_task_needs_stay_on_disk_until_the_log_pauses(tmp_path, monkeypatch, pauses):
    monkeypatch.setattr("stream_svc.sources.capture.feed.SETTLE_S", 0)
    monkeypatch.setattr("stream_svc.sources.capture.feed.BURST_BYTES", 1)
    busy, follower = Busy(tmp_path), Follower(tmp_path)
    busy.burst()
    assert follower.poll().stats.records["host"] < 0.5 * HOST_RECORDS
    if pauses:
        assert follower.poll(HOST_PAUSE_S).stats.records["host"] == HOST_RECORDS
    for _ in range(2):
        busy.burst()
        follower.restart()
        follower.poll(0.1)
    assert follower.wait(1).names == ["MatMul"] * 3 * TASKS
    assert follower.stats.records["host"] == HOST_RECORDS
