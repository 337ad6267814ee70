import gzip
import re
import shutil

import pytest

from stream_svc.model.errors import InputError
from stream_svc.service.analyze import analyze
from stream_svc.sources.unread import why_unclaimed
from tests.support.lines import jsonl, read_all, step_events


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_to_be_unpacked(tmp_path, format):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "events.jsonl").write_text(jsonl(step_events(0, 0)))
    assert "unpack it" in why_unclaimed(shutil.make_archive(tmp_path / "job", format, tmp_path / "job"))


@pytest.mark.parametrize(
    "line",
    [
        "{'kind': 'exit', 'rank': 0}",
        'INFO {"kind": "exit", "rank": 0}',
        '{"kind": "step", "step": 1}',
        "kind,rank,start_ns,end_ns",
    ],
)
def test_what_was_meant_as_event_lines_is_told_their_form(tmp_path, line):
    (tmp_path / "events.jsonl").write_text(line + "\n")
    assert "a known `kind` and a `rank`" in why_unclaimed(str(tmp_path / "events.jsonl"))


def test_a_gzipped_export_is_reported_though_its_neighbours_are_read(tmp_path):
    (tmp_path / "events.jsonl").write_text(jsonl(step_events(0, 0)))
    (tmp_path / "notes.md").write_text("left alone")
    (tmp_path / "kernel_details.csv.gz").write_bytes(gzip.compress(b"Name,Duration(us)\n"))
    [note] = [note for note in read_all(tmp_path).stats.inputs if note.state == "skipped"]
    assert note.path.endswith("kernel_details.csv.gz")
    assert "unpack it" in note.detail


def test_utf16_without_a_mark_is_refused_with_its_cause(tmp_path):
    (tmp_path / "0.jsonl").write_text(jsonl(step_events(0, 0)))
    (tmp_path / "1.jsonl").write_text(jsonl(step_events(1, 0)), "utf-16-le")
    stats = read_all(tmp_path).stats
    assert stats.rejected == {"bad_file": 1}
    assert "byte order mark" in stats.notices[0].message
    assert "byte order mark" in why_unclaimed(str(tmp_path / "1.jsonl"))


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("trace_view.json", "[]", "kernel_details.csv"),
        ("renamed.json", '[{"ph": "M", "args": {"name": "Ascend Hardware"}}]', "kernel_details.csv"),
        ("op_statistic_20260101.csv", "OP Type,Count\n", "op_summary_*.csv"),
        ("run.nsys-rep", "\0", "torch.profiler"),
        ("other.json", '{"traceEvents": [{"ph": "X"}]}', "torch.profiler"),
    ],
)
def test_a_profile_that_is_not_read_is_told_which_file_to_bring(tmp_path, name, content, remedy):
    (tmp_path / "a.md").write_text("no remedy is known for this one")
    (tmp_path / name).write_text(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=f"is not read; bring .*{re.escape(remedy)}"):
            analyze([path])
