import gzip
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_svc.formats.text import numbered_lines
from stream_svc.model.read_stats import ReadStats
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.sources.files.tail import MAX_LINE_BYTES, LineTail
from tests.support.state import load_state

LINES = [f"行 {number} {'x' * (number % 7)}" for number in range(40)]
TEXT = "".join(line + "\n" for line in LINES)
FORMS = {
    "plain": TEXT.encode(),
    "bom and crlf": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no last newline": TEXT.encode()[:-1],
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode()),
    "members": gzip.compress(TEXT.encode()[:101]) + gzip.compress(TEXT.encode()[101:]) + b"\0" * 9,
}


def drain(tail, stats=None, **options):
    stats, text = stats or ReadStats(), b""
    while True:
        piece = tail.read(stats, **options)
        text += piece.text
        if not piece.behind_bytes:
            return text


def restored(tail):
    other = LineTail(tail.path)
    load_state(other, unpack_state(pack_state(tail.save())))
    return other


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=20)
@given(cuts=st.lists(st.tuples(st.integers(1, 90), st.booleans()), max_size=20), piece=st.integers(5, 300))
def test_any_cutting_and_any_restart_give_the_same_lines(tmp_path_factory, form, cuts, piece):
    path = tmp_path_factory.mktemp("tail") / "log"
    tail, stats, text, written = LineTail(path), ReadStats(), b"", 0
    for size, restart in cuts:
        written += size
        path.write_bytes(FORMS[form][:written])
        text += tail.read(stats, max_bytes=piece).text
        tail = restored(tail) if restart else tail
    path.write_bytes(FORMS[form])
    text += drain(tail, stats, final=True, max_bytes=piece)
    assert text.decode().splitlines() == LINES
    assert not stats.notices


def test_a_replaced_file_is_read_from_its_start(tmp_path):
    path, stats = tmp_path / "log", ReadStats()
    tail = LineTail(path)
    path.write_bytes(b"one\ntwo\nthr")
    assert drain(tail) == b"one\ntwo\n"
    path.write_bytes(b"one\nsomething else\n")
    piece = tail.read(stats)
    assert (piece.text, piece.first_line, piece.restarted) == (b"one\nsomething else\n", 1, True)
    assert [notice.reason for notice in stats.notices] == ["file_replaced"]


@pytest.mark.parametrize("restart", [False, True])
def test_reading_goes_on_in_a_gzipped_copy(tmp_path, restart):
    (tmp_path / "log").write_bytes(b"one\ntw")
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    tail = LineTail(tmp_path / "log")
    drain(tail)
    tail.continue_in(tmp_path / "log.gz")
    assert drain(restored(tail) if restart else tail) == b"two\n"


def test_an_overlong_line_costs_only_itself(tmp_path):
    path, stats = tmp_path / "log", ReadStats()
    path.write_bytes(b"one\n" + b"x" * 2 * MAX_LINE_BYTES + b"\ntwo\n")
    assert drain(LineTail(path), stats).split() == [b"one", b"two"]
    assert stats.rejected == {"line_too_long": 1}
    assert "line 2" in stats.notices[0].message


@pytest.mark.parametrize(("ending", "reason"), [(b"", "cut_file"), (b"\xff" * 200, "damaged_file")])
def test_the_lines_before_a_break_in_a_gzip_file_are_kept(tmp_path, ending, reason):
    packer, path, stats = zlib.compressobj(wbits=31), tmp_path / "log.gz", ReadStats()
    path.write_bytes(packer.compress(TEXT.encode()) + packer.flush(zlib.Z_FULL_FLUSH) + ending)
    assert drain(LineTail(path), stats, final=True).decode().splitlines()[:10] == LINES[:10]
    assert stats.rejected == {reason: 1}


def test_a_gzip_bomb_is_refused(tmp_path):
    path, stats = tmp_path / "log.gz", ReadStats()
    path.write_bytes(gzip.compress(b"\n" * (1 << 20)) * 1000)
    assert len(drain(LineTail(path), stats, final=True)) < 64 << 20
    assert stats.rejected == {"too_large": 1}


@pytest.mark.parametrize(("filler", "rejected"), [(b"\n", {}), (b"x\n", {"too_large": 1})])
def test_a_million_packed_lines_are_a_bomb_unless_they_are_empty(tmp_path, filler, rejected):
    (tmp_path / "a.gz").write_bytes(gzip.compress(filler * 1_000_000 + b"last\n"))
    tail, stats = LineTail(tmp_path / "a.gz"), ReadStats()
    while (chunk := tail.read(stats, final=True)).behind_bytes:
        pass
    assert stats.rejected == rejected
    assert rejected or list(numbered_lines(chunk.text, chunk.first_line)) == [(1_000_001, b"last")]
