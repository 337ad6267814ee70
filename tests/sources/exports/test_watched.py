"""A folder that fills up while it is read."""

import os
import time

import pytest

from stream_svc.model.reading import Reading
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.exports.run import PROMISED_S, SETTLE_S, SUSPECT_S
from tests.support import export_samples as samples
from tests.support.export_samples import KEY, as_csv, write_export
from tests.support.exports import by_rank, drain, joined, read, readers
from tests.support.state import load_state


class Watch:
    """Polls one folder on a clock that stands still until the test moves it."""

    def __init__(self, monkeypatch, folder):
        self.now_s, self.folder, self.reading = 0.0, folder, Reading()
        monkeypatch.setattr("stream_svc.sources.exports.listing.time", self)
        (self.reader,) = readers(folder)

    def monotonic(self):
        return self.now_s

    def time(self):
        return min(time.time(), os.stat(self.folder).st_ctime)

    def after(self, seconds):
        """The numbers of tasks, collectives, steps and transfers so far."""
        drain(self.reader, self.reading, final=False)
        self.now_s += seconds
        drain(self.reader, self.reading, final=False)
        tables = (["tasks"], ["collectives"], ["step_totals", "step_marks"], ["transfers"])
        activities = self.reading.activities
        return [sum(len(getattr(one, name)) for one in activities for name in names) for names in tables]

    def restart(self):
        state = unpack_state(pack_state(self.reader.save()))
        (self.reader,) = readers(self.folder)
        load_state(self.reader, state)


@pytest.fixture
def watch(monkeypatch, tmp_path):
    return lambda *names: Watch(monkeypatch, write_export(tmp_path, names))


def test_poorer_files_first_and_nothing_counts_twice(watch, tmp_path):
    watched = watch("kernel_details.csv", *samples.IDENTITY)
    assert watched.after(0) == [0, 0, 0, 0]
    assert watched.after(SETTLE_S) == [2, 2, 2, 0]
    watched.restart()
    for name in ("step_trace_time.csv", "communication.json", "communication_matrix.json"):
        write_export(tmp_path, [name])
        counts = watched.after(SETTLE_S)
    assert counts == [2, 2, 2, 1]
    assert watched.reading.stats.records == {"row": 4}
    assert len({activity.origin for activity in watched.reading.activities}) == 1


def test_calls_wait_for_the_file_that_tells_their_groups_apart(watch, tmp_path):
    watched = watch("kernel_details.csv", "profiler_info_3.json")
    assert watched.after(PROMISED_S / 2) == [0, 0, 0, 0]
    write_export(tmp_path, ["communication.json"])
    assert watched.after(SETTLE_S) == [2, 2, 2, 1]
    assert set(joined(watched.reading, "collectives")["group"].tolist()) == {KEY}


def test_data_waits_for_the_file_that_names_its_rank(watch, tmp_path):
    watched = watch("step_trace_time.csv")
    assert watched.after(SETTLE_S) == [0, 0, 0, 0]
    write_export(tmp_path, ["profiler_info_3.json"])
    watched.after(SETTLE_S)
    assert len(by_rank(watched.reading)[3].step_totals) == 2


@pytest.mark.parametrize("name", ["kernel_details.csv", "communication.json"])
def test_a_file_whose_writer_pauses_is_read_once_it_is_whole(watch, tmp_path, name):
    watched = watch(name, *samples.IDENTITY)
    (watched.folder / name).write_text(samples.text_of(name)[:-12])
    assert watched.after(SUSPECT_S / 2) == [0, 0, 0, 0]
    write_export(tmp_path, [name])
    assert watched.after(SETTLE_S)[1] == 2
    assert not watched.reading.stats.rejected


def test_a_file_that_goes_on_after_a_whole_line_gives_the_rest(watch):
    watched = watch("kernel_details.csv", *samples.IDENTITY)
    path = watched.folder / "kernel_details.csv"
    path.write_text(as_csv([*samples.KERNELS[:3], ["bad"]]))
    assert watched.after(SETTLE_S) == [1, 1, 1, 0]
    path.write_text(path.read_text() + as_csv(samples.KERNELS[3:]))
    assert watched.after(SETTLE_S) == [2, 2, 2, 0]
    assert watched.reading.stats.rejected == {"bad_row": 1}


def test_a_copy_under_a_temporary_name_is_left_alone(watch):
    watched = watch("step_trace_time.csv", *samples.IDENTITY)
    (watched.folder / ".kernel_details.csv.Ab3x").write_text(samples.text_of("kernel_details.csv"))
    assert watched.after(PROMISED_S) == [0, 0, 2, 0]


def test_files_of_several_ranks_in_one_folder_are_told_apart_by_name(tmp_path):
    for rank in (0, 12):
        (tmp_path / f"rank{rank}_kernels.csv").write_text(samples.text_of("kernel_details.csv"))
        (tmp_path / f"steps-rank-{rank}.csv").write_text(samples.text_of("step_trace_time.csv"))
    (tmp_path / "profiler_info_3.json").write_text(samples.text_of("profiler_info_3.json"))
    ranks = by_rank(read(tmp_path))
    assert {rank: (len(one.tasks), len(one.step_totals)) for rank, one in ranks.items()} == {
        0: (2, 2),
        12: (2, 2),
    }


def test_a_name_that_is_not_utf8_can_be_saved(tmp_path):
    (tmp_path / os.fsdecode("数据.csv".encode("gbk"))).write_text(samples.text_of("step_trace_time.csv"))
    (first,), (second,) = readers(tmp_path), readers(tmp_path)
    assert len(drain(first).activities) == 1
    load_state(second, unpack_state(pack_state(first.save())))
    assert not drain(second).activities


def test_other_files_are_not_claimed(tmp_path):
    (tmp_path / "loss.csv").write_text("name,duration\nwarm-up,3\n")
    (tmp_path / "state.json").write_text('{"step": 12, "loss": 0.5}')
    (tmp_path / "weights.db").write_bytes(os.urandom(5000))
    assert not readers(tmp_path)
