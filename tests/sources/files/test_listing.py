import os

import pytest

from stream_svc.sources.files.content import read_head
from stream_svc.sources.files.listing import FolderLister


def test_a_fresh_folder_is_listed_again_since_its_clock_may_be_coarse(tmp_path):
    lister = FolderLister(tmp_path)
    assert lister.list_if_changed() is not None
    assert lister.list_if_changed(final=True) is not None
    assert lister.list_if_changed() is None


def test_a_folder_that_was_out_of_reach_is_listed_again(tmp_path):
    (tmp_path / "mount" / "job").mkdir(parents=True)
    lister = FolderLister(tmp_path / "mount" / "job")
    lister.list_if_changed(final=True)
    (tmp_path / "mount").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        lister.list_if_changed()
    (tmp_path / "away").rename(tmp_path / "mount")
    assert lister.list_if_changed() is not None


def test_pipes_and_looping_links_are_not_listed_and_block_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    entries = FolderLister(tmp_path).list_if_changed()
    assert (list(entries.files), entries.folders) == (["file"], {"folder": False})
    assert read_head(tmp_path / "pipe", 10) == b""
