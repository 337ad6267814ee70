import os
import shutil
import time

import pytest

from stream_svc.model.read_stats import ReadStats
from stream_svc.model.state import Shape
from stream_svc.sources import walker, watcher
from stream_svc.sources.files import listing
from stream_svc.sources.reader import Claim, InputKind, ReadOptions, ReadResult
from stream_svc.sources.watcher import Watcher


class NumberState(Shape):
    taken: int


class NumberReader:
    """Reads a file of a `#kind` line and then numbers, one number a poll; the number is its position."""

    def __init__(self, path, log):
        self.path, self.log, self.taken = path, log, 0

    def poll(self, *, final):
        numbers = self.path.read_text().split()[1:] if self.path.exists() else []
        result = ReadResult()
        if self.taken < len(numbers):
            result.position_ns = int(numbers[self.taken])
            result.stats.records["row"] += 1
            self.log.append((self.path.name, result.position_ns))
            self.taken += 1
        result.behind_bytes = max(0, len(numbers) - self.taken)
        result.finished = final and not result.behind_bytes
        return result

    def save(self):
        return NumberState(self.taken)

    def load(self, state: NumberState):
        self.taken = state.taken


class Bench:
    def __init__(self, *sources, live=True):
        self.log, self.now_s, self.stats = [], 0.0, ReadStats()
        kinds = [self.kind("poor", 1), self.kind("rich", 2)]
        self.watcher = Watcher(sources, kinds, ReadOptions(), live=live, clock=lambda: self.now_s)

    def kind(self, name, priority):
        def claim(folder):
            for file in folder.files:
                path = folder.path / file
                if path.read_text().startswith((f"#{name}", "#both")):
                    yield Claim(
                        path=path,
                        open=lambda _, p=path: NumberReader(p, self.log),
                        covers=(file,),
                        birthmark=path.with_name("born"),
                    )

        return InputKind(name=name, priority=priority, claim=claim)

    def tick(self, times=1):
        for _ in range(times):
            self.now_s += watcher.TICK_S
            for update in self.watcher.round():
                self.stats.add(update.result.stats)
        return self

    def finish(self):
        for update in self.watcher.follow():
            self.stats.add(update.result.stats)
        return self

    @property
    def numbers(self):
        return [number for _, number in self.log]

    @property
    def reasons(self):
        return [notice.reason for notice in self.stats.notices]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def test_richer_inputs_come_first_and_equals_stay_abreast(tmp_path):
    write(tmp_path / "a", "#poor 1 2")
    write(tmp_path / "x/b", "#rich 10 30 50")
    write(tmp_path / "y/z/c", "#rich 20 25 28 60")
    assert Bench(tmp_path, live=False).finish().numbers == [10, 20, 30, 25, 28, 60, 50, 1, 2]


def test_a_file_is_read_once_however_it_is_reached(tmp_path):
    write(tmp_path / "run1/a", "#both 1")
    (tmp_path / "latest").symlink_to("run1")
    (tmp_path / "alias").symlink_to("run1/a")
    assert Bench(tmp_path, tmp_path / "run1", tmp_path / "run1/a", live=False).finish().numbers == [1]


def test_a_named_file_leaves_its_neighbours_unread(tmp_path):
    write(tmp_path / "a", "#rich 1")
    write(tmp_path / "b", "#rich 2")
    write(tmp_path / "notes", "hello")
    bench = Bench(tmp_path / "a", tmp_path / "notes", live=False).finish()
    assert (bench.numbers, bench.reasons) == ([1], ["unrecognised"])


@pytest.mark.parametrize("source", ["later", "later/deep/a"])
def test_a_source_may_appear_later(tmp_path, source):
    bench = Bench(tmp_path / source).tick(3)
    write(tmp_path / "later/deep/a", "#rich 1")
    bench.tick()
    write(tmp_path / "later/deep/a", " 2")
    assert (bench.tick().numbers, bench.reasons) == ([1, 2], ["missing_source"])


def test_an_unclaimed_file_is_offered_again_when_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "CLOCK_TICK_S", 0)
    write(tmp_path / "a", "#ri")
    bench = Bench(tmp_path).tick(100)
    write(tmp_path / "a", "ch 7")
    assert bench.tick().numbers == [7]


def test_loops_pipes_and_unreadable_folders_get_one_notice_each(tmp_path, monkeypatch):
    write(tmp_path / "good/a", "#rich 1")
    write(tmp_path / "locked/b", "#rich 2")
    (tmp_path / "good/up").symlink_to("..")
    (tmp_path / "self").symlink_to("self")
    os.mkfifo(tmp_path / "pipe")
    scandir = os.scandir

    def refuse(path):  # permissions do not stop root
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        bench = Bench(tmp_path).tick(5)
    assert (bench.numbers, bench.reasons) == ([1], ["symlink_loop"])
    assert [notice.path for notice in bench.watcher.unreadable] == [str(tmp_path / "locked")]
    assert (bench.tick().numbers, bench.watcher.unreadable) == ([1, 2], [])


def test_a_failing_reader_spoils_only_its_input(tmp_path):
    write(tmp_path / "a", "#rich 1 oops 3")
    write(tmp_path / "b", "#rich 2 4")
    bench = Bench(tmp_path, live=False).finish()
    assert bench.numbers == [1, 2, 4]
    assert [(note.path, note.reason) for note in bench.stats.notices] == [
        (str(tmp_path / "a"), "reader_failed")
    ]


@pytest.mark.parametrize("away_s", [1, 3600])
@pytest.mark.parametrize(("born", "numbers"), [("first", [1, 2]), ("second", [1, 1, 2])])
def test_a_vanished_input_goes_on_unless_another_has_taken_its_path(tmp_path, away_s, born, numbers):
    write(tmp_path / "out/x/a", "#rich 1")
    write(tmp_path / "out/x/born", "first")
    bench = Bench(tmp_path / "out").tick()
    shutil.rmtree(tmp_path / "out")
    assert [notice.reason for notice in bench.tick().watcher.unreadable] == ["source_away"]
    bench.now_s += away_s
    assert bench.tick().watcher.inputs == 0
    write(tmp_path / "out/x/a", "#rich 1 2")
    write(tmp_path / "out/x/born", born)
    assert (bench.tick().numbers, bench.reasons, bench.watcher.unreadable) == (numbers, [], [])


def test_a_restored_watcher_neither_loses_nor_repeats(tmp_path):
    write(tmp_path / "a", "#rich 1 2")
    write(tmp_path / "gone", "#rich 3")
    saved = Bench(tmp_path).tick().watcher.take_changes()
    write(tmp_path / "a", " 4")
    (tmp_path / "gone").unlink()
    bench = Bench(tmp_path)
    bench.watcher.load(saved)
    assert bench.tick().numbers == [4]
    assert [state is None for state in bench.watcher.take_changes().values()] == [False, False]
    assert bench.tick(3).watcher.take_changes() == {}
    bench.now_s += watcher.FORGET_S
    assert list(bench.tick().watcher.take_changes().values()) == [None]


def test_a_restart_does_not_renew_the_day_for_which_a_vanished_input_is_kept(tmp_path, monkeypatch):
    write(tmp_path / "stays", "#rich 1")
    write(tmp_path / "gone", "#rich 2")
    bench = Bench(tmp_path).tick()
    (tmp_path / "gone").unlink()
    saved, now_s = bench.tick(3).watcher.take_changes(), time.time()
    monkeypatch.setattr(time, "time", lambda: now_s + watcher.FORGET_S - 60)
    assert None not in restarted(tmp_path, saved).watcher.take_changes().values()
    write(tmp_path / "gone", "#rich 2 3")
    assert restarted(tmp_path, saved).numbers == [3]
    (tmp_path / "gone").unlink()
    monkeypatch.setattr(time, "time", lambda: now_s + watcher.FORGET_S + 60)
    changes = restarted(tmp_path, saved).watcher.take_changes()
    assert [key.rpartition("/")[2] for key, state in changes.items() if state is None] == ["gone"]


def restarted(folder, saved):
    bench = Bench(folder)
    bench.watcher.load(saved)
    return bench.tick()


@pytest.mark.parametrize(
    "save",
    [lambda reader: {"renamed": 1}, lambda reader: NumberState(-9), lambda reader: 1 / 0],
    ids=["unknown shape", "unusable", "not saved"],
)
def test_an_input_whose_state_is_lost_says_so_and_is_followed_from_its_start(tmp_path, monkeypatch, save):
    write(tmp_path / "a", "#rich 1")
    with monkeypatch.context() as patch:
        patch.setattr(NumberReader, "save", save)
        saved = Bench(tmp_path).tick().watcher.take_changes()
    write(tmp_path / "a", " 2")
    bench = restarted(tmp_path, saved)
    assert (bench.numbers, bench.reasons) == ([1, 2], ["state_lost"])
    write(tmp_path / "a", " 3")
    bench = restarted(tmp_path, bench.watcher.take_changes())
    assert (bench.numbers, bench.reasons) == ([3], [])


def test_a_file_that_is_unreadable_at_a_restart_keeps_its_place(tmp_path, monkeypatch):
    write(tmp_path / "a", "#rich 1")
    saved = Bench(tmp_path).tick().watcher.take_changes()
    write(tmp_path / "a", " 2")
    with monkeypatch.context() as patch:
        patch.setattr(NumberReader, "poll", lambda reader, final: tmp_path.read_text())
        bench = restarted(tmp_path, saved)
    assert bench.reasons == ["unreadable"]
    assert restarted(tmp_path, bench.watcher.take_changes()).numbers == [2]


def test_an_input_that_fails_on_its_data_is_tried_again_and_keeps_its_place(tmp_path):
    write(tmp_path / "a", "#rich 1 oops")
    bench = Bench(tmp_path).tick(30)
    assert bench.numbers == [1] and 2 <= bench.stats.rejected["reader_failed"] <= 4
    bench = restarted(tmp_path, bench.watcher.take_changes())
    assert (bench.numbers, bench.reasons) == ([], ["reader_failed"])
    saved = bench.watcher.take_changes()
    (tmp_path / "a").write_text("#rich 1 2 3")
    assert bench.tick(10).numbers == restarted(tmp_path, saved).numbers == [2, 3]


def test_a_rich_backlog_delays_a_poor_input_but_does_not_starve_it(tmp_path):
    write(tmp_path / "big", "#rich" + " 9" * 3000)
    write(tmp_path / "small", "#poor 1 2")
    bench = Bench(tmp_path).tick(5)
    assert 1 not in bench.numbers
    bench.tick(int(watcher.YIELD_S / watcher.TICK_S))
    assert bench.watcher.busy and {1, 2} <= set(bench.numbers)


def test_idle_work_is_bounded_and_every_folder_gets_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(walker, "TIERS", ((2, 2), (None, 5)))
    monkeypatch.setattr(listing, "CLOCK_TICK_S", 0)
    for number in range(50):
        (tmp_path / f"{number:02}").mkdir()
    bench = Bench(tmp_path).tick()
    stats, stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path: stats.append(path) or stat(path))
        bench.tick()
    assert len(stats) == 7
    write(tmp_path / "49/a", "#rich 1")
    assert bench.tick(10).numbers == [1]
