import gzip
from collections import Counter

import pytest

from stream_svc.model.read_stats import ReadStats
from stream_svc.model.state import pack_state, unpack_state
from stream_svc.simulator.kernels import FAULTS, write_canary
from stream_svc.sources.files import whole
from stream_svc.sources.kernels import files as kernel_files
from stream_svc.sources.kernels.recognise import KIND
from stream_svc.sources.reader import Folder, ReadOptions
from stream_svc.sources.watcher import Watcher
from tests.support.needs import eventually
from tests.support.state import load_state

WRITE, FLAG = "kernel_error/canary_copy/illegal_write/0x1c0", "kernel_error/canary_copy/unpaired_flag/0x1e0"


def claims(folder):
    return list(KIND.claim(Folder(folder, tuple(p.name for p in folder.iterdir() if p.is_file()), ())))


class Follower:
    """Polls one input as the service does, and restarts from its saved state after every look."""

    def __init__(self, path):
        (self.claim,) = [claim for claim in claims(path.parent) if claim.path == path]
        self.reader = self.claim.open(ReadOptions())
        self.findings, self.stats = {}, ReadStats()

    def look(self, final=False, restart=True):
        polls = 0
        while True:
            result, polls = self.reader.poll(final=final), polls + 1
            self.findings |= {finding.id: finding for finding in result.findings}
            self.stats.add(result.stats)
            if result.finished or (polls > 1 and not result.behind_bytes):  # a whole file must first settle
                break
        if restart:
            state = unpack_state(pack_state(self.reader.save()))
            self.reader = self.claim.open(ReadOptions())
            load_state(self.reader, state)
        return self


@pytest.fixture
def canary(tmp_path):
    return write_canary(tmp_path, FAULTS)


@pytest.mark.parametrize("form", ["record_log", "report"])
def test_a_growing_log_gives_the_same_result_before_it_ends(canary, form):
    path = getattr(canary, form)
    at_once, data = Follower(path).look(final=True), path.read_bytes()
    live = Follower(path)
    for size in [*range(0, len(data), 23), len(data)]:
        path.write_bytes(data[:size])
        live.look()
        assert live.findings.keys() <= {WRITE, FLAG}
    assert live.findings.keys() == {WRITE, FLAG}
    assert live.findings == at_once.findings
    assert live.stats.kernel_errors == {"illegal_write": 1, "unpaired_flag": 1}
    assert (live.stats.kernel_checks, live.stats.notices) == ({"faulty": 1}, [])


def test_a_bad_access_is_reported_while_its_kernel_still_runs(canary):
    canary.record_log.write_text(canary.record_log.read_text().partition("SET_FLAG, 11")[0])
    assert Follower(canary.record_log).look().findings.keys() == {WRITE}


@pytest.mark.parametrize("live", [True, False])
def test_a_rotated_log_is_one_input(canary, live):
    log = canary.record_log
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:2]))
    follower = Follower(log).look() if live else None
    log.write_text("".join(lines[:6]))
    log.rename(f"{log}.old.2")
    log.with_name(log.name + ".old.1").write_text("".join(lines[6:11]))
    log.write_text("".join(lines[11:]))
    follower = (follower or Follower(log)).look()
    assert len(claims(log.parent)) == 1
    assert follower.findings.keys() == {WRITE, FLAG}
    assert (follower.stats.records, follower.stats.notices) == ({"kernel": 9}, [])


def test_a_garbled_wait_does_not_get_its_set_blamed(tmp_path):
    log = write_canary(tmp_path).record_log
    log.write_text(log.read_text().replace("WAIT_FLAG, 4, aiv-0, loc", "WAIT_FLAG, 4, aiv-0, ###"))
    follower = Follower(log).look(final=True)
    assert (follower.findings, follower.stats.kernel_checks) == ({}, {"incomplete": 1})
    assert follower.stats.notices[0].message == "line 7 is skipped: it has no location"


@pytest.mark.parametrize(("form", "error"), [("graph", "assemble_overlap"), ("buffer", "unpaired_flag")])
def test_a_half_written_file_is_retried_and_counted_once(canary, form, error):
    path = getattr(canary, form)
    data = path.read_bytes()
    follower = Follower(path)
    for size in (0, len(data) // 2):
        path.write_bytes(data[:size])
        assert follower.look().stats == ReadStats()
    path.write_bytes(data)
    follower.look().look()
    assert (len(follower.findings), follower.stats.kernel_errors) == (1, {error: 1})


def test_a_dump_that_stays_broken_is_reported_once_and_may_still_be_mended(canary, monkeypatch):
    monkeypatch.setattr(whole, "PATIENCE_S", 0)
    data = canary.graph.read_bytes()
    canary.graph.write_bytes(data[:100])
    follower = Follower(canary.graph).look().look()
    assert follower.stats.rejected == {"unreadable": 1}
    canary.graph.write_bytes(data)
    assert follower.look().findings.keys() == {"assemble_overlap/TENSOR_canary/0"}


def test_a_cut_buffer_keeps_its_findings_over_many_polls(canary, monkeypatch):
    monkeypatch.setattr(kernel_files, "RECORDS_PER_POLL", 2)
    canary.buffer.write_bytes(gzip.decompress(canary.buffer.read_bytes())[:4_000_000])
    follower = Follower(canary.buffer).look(final=True)
    assert Counter(each.evidence["error"] for each in follower.findings.values()) == {"unpaired_flag": 1}
    assert follower.stats.notices[0].message == "the buffer is cut short at byte 4000000"


def test_inputs_are_known_by_content_and_other_stages_are_left(canary, tmp_path):
    folder = tmp_path / "renamed"
    folder.mkdir()
    for name, path in zip("abcd", vars(canary).values(), strict=True):
        (folder / name).write_bytes(path.read_bytes())
    (folder / "ci.log").write_text("compiling\n" * 10_000 + canary.report.read_text())
    (folder / "notes.md").write_text(canary.report.read_text())
    (folder / "Before_001_ExpandFunction_f.json").write_text(canary.graph.read_text())
    (folder / "trace.json").write_text('{"functions": [], "traceEvents": []}')
    (folder / "z.txt").write_text("Z" * 100)
    assert sorted(claim.path.name for claim in claims(folder)) == ["a", "b", "c", "ci.log", "d"]


def test_the_watcher_finds_a_canary_that_starts_later(tmp_path):
    (tmp_path / "sanitizer_report.log").touch()
    watcher, ids = Watcher([tmp_path], [KIND], ReadOptions(), live=True), set()
    assert not list(watcher.round())
    canary = write_canary(tmp_path, FAULTS)

    def all_inputs_found():
        ids.update((update.path, each.kind) for update in watcher.round() for each in update.result.findings)
        return len(ids) == 4

    eventually(all_inputs_found, "a finding from each input")
    assert {(canary.report, "kernel_error"), (canary.graph, "assemble_overlap")} <= ids
