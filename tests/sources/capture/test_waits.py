"""How long the tasks of a small capture that never ends are held, and that the waits do not add up."""

import shutil

import pytest

from stream_svc.matching.naming.hold_timeout import QUIET_S
from stream_svc.sources.capture.feed import HOSTLESS_S
from tests.support.captures import Capture, Follower


def small(folder, *, group=None):
    capture = Capture()
    for task in range(3):
        capture.launch(f"op{task}", 1, task, 100 * task)
        capture.run(1, task, 100 * task + 10, 100 * task + 50)
    if group:
        capture.collective(group, 1, [3], 1000, place=1)
        capture.run(1, 3, 1100, 1200, sqe=7)
    return capture.write(folder, ended=False)


def test_without_a_host_folder(tmp_path):
    small(tmp_path)
    shutil.rmtree(tmp_path / "host")
    assert Follower(tmp_path).wait(int(HOSTLESS_S) + 2).names == [None] * 3


@pytest.mark.parametrize("missing", ["data", "data/*api_event*", "data/*hash_dic*", "start_info"])
def test_without_some_of_the_hosts_files(tmp_path, missing):
    small(tmp_path)
    [path] = (tmp_path / "host").glob(missing)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert len(Follower(tmp_path).wait(int(QUIET_S) + 2).tasks) == 3


def test_with_a_half_written_record_after_slices_that_aged_away(tmp_path):
    log = small(tmp_path, group="group_name_5") / "data/stars_soc.data.0.slice_0"
    log.with_suffix(".slice_4").write_bytes(log.read_bytes() + bytes(20))
    log.unlink()
    follower = Follower(tmp_path).wait(int(QUIET_S) + 4)
    assert [task["rank"] for task in follower.tasks] == [1] * 4


def test_a_copy_that_paused_before_the_reader_started_is_still_waited_for(tmp_path, monkeypatch):
    small(tmp_path)
    [late] = tmp_path.rglob("*task_track*")
    aside = late.rename(tmp_path / "aside")
    monkeypatch.setattr("stream_svc.sources.files.listing.Stamp.age_s", 60)
    follower = Follower(tmp_path).wait(int(QUIET_S) - 1)
    aside.rename(late)
    assert follower.wait(int(QUIET_S) + 1).names == ["op0", "op1", "op2"]


@pytest.mark.parametrize("backwards", [False, True])
def test_data_files_may_come_seconds_apart(tmp_path, backwards):
    small(tmp_path / "whole", group="world")
    expected = Follower(tmp_path / "whole").poll(final=True)
    shutil.copytree(tmp_path / "whole", tmp_path / "copy", ignore=shutil.ignore_patterns("*slice*"))
    follower = Follower(tmp_path / "copy")
    for path in sorted((tmp_path / "whole").rglob("*slice*"), reverse=backwards):
        shutil.copy(path, tmp_path / "copy" / path.relative_to(tmp_path / "whole"))
        follower.wait(int(QUIET_S) - 1)
    assert follower.wait(2).rows() == expected.rows()
