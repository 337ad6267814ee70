import gzip

from stream_svc.model.read_stats import ReadStats
from stream_svc.sources.files.listing import list_folder
from stream_svc.sources.files.rotation import follow_rotation
from stream_svc.sources.files.tail import LineTail


def followed(folder, *names):
    """Tails that have read the first of two lines."""
    tails = {}
    for name in names:
        (folder / name).write_text(f"first of {name}\nrest of {name}\n")
        tails[name] = LineTail(folder / name, (folder / name).stat().st_ino)
        tails[name].read(ReadStats(), max_bytes=len(f"first of {name}\n"))
    return tails


def test_each_tail_goes_on_in_its_own_file(tmp_path):
    tails = followed(tmp_path, "log", "log.1", "packed", "deleted", "still")
    (tmp_path / "packed.gz").write_bytes(gzip.compress((tmp_path / "packed").read_bytes()))
    (tmp_path / "log.1").rename(tmp_path / "log.2")
    (tmp_path / "log").rename(tmp_path / "log.1")
    (tmp_path / "log").write_text("new\n")
    (tmp_path / "packed").unlink()
    (tmp_path / "deleted").unlink()
    moves = follow_rotation(tails, list_folder(tmp_path).files)
    assert moves == {"log": "log.1", "log.1": "log.2", "packed": "packed.gz", "deleted": None}
    for name in ("log", "log.1", "packed", "still"):
        assert tails[name].read(ReadStats()).text == f"rest of {name}\n".encode()


def test_a_new_file_that_was_given_the_inode_is_not_followed(tmp_path):
    tails = followed(tmp_path, "log")
    (tmp_path / "log").rename(tmp_path / "log.1")
    (tmp_path / "log.1").write_text("something else altogether\n")
    assert follow_rotation(tails, list_folder(tmp_path).files) == {"log": None}
