"""Files that cannot be read, and sources that come and go, in the pipeline of `run`."""

import contextlib
import random
import shutil

import pytest

from stream_svc.formats.capture import streams
from stream_svc.matching.capture import CaptureMatcher
from stream_svc.service.analyze import analyze
from stream_svc.service.node import NodeSettings
from stream_svc.service.run import Pipeline, RunSettings
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.cluster import DEFAULT_EPOCH_NS
from stream_svc.simulator.events import EventFormat
from stream_svc.simulator.output import TRUTH_FILE, write_job
from stream_svc.simulator.spec import Job
from stream_svc.sources import watched_input
from stream_svc.state.store import Store
from tests.support.cluster import copy_in_pieces, simulate
from tests.support.lines import append, steps_events
from tests.support.needs import eventually
from tests.support.permissions import obeying_permissions
from tests.support.services import Metrics


class Run(contextlib.ExitStack):
    def __init__(self, source, state=None):
        super().__init__()
        store = self.enter_context(contextlib.closing(Store(state, "run")))
        self.pipeline = Pipeline(
            RunSettings(node=NodeSettings(paths=(source,), node="n"), listen=None), store
        )

    def until(self, condition):
        """The job's report, once it meets the condition."""

        def met():
            self.pipeline.finish()
            return any(map(condition, self.pipeline.reports))

        eventually(met, "the report")
        [report] = self.pipeline.reports
        return report

    def total(self, name, **labels):
        return Metrics(self.pipeline.windows.latest.metrics.decode()).total(name, **labels)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(watched_input, "RETRY_S", 0)


def simulated(folder, format):
    write_job(Job(name="llama", steps=12, tp=1, dp=4, cards=(4,), microbatches=1), folder, format)
    (folder / TRUTH_FILE).unlink()
    return folder


def rows(report):
    return report.counts.tasks, report.counts.collectives, report.ranks_seen


def write_steps(path, rank, steps):
    path.parent.mkdir(exist_ok=True)
    head = {"kind": "rank", "rank": rank, "job": "llama", "world_size": 4}
    append(path, [head, *steps_events(rank, steps)])
    return path


@pytest.mark.parametrize(
    ("layout", "locked"),
    [("rank{}.jsonl", "rank3.jsonl"), ("{}/events.jsonl", "3/events.jsonl"), ("{}/events.jsonl", "3")],
)
def test_a_rank_that_cannot_be_read_is_named_and_is_read_after_a_chmod(tmp_path, layout, locked):
    for rank in range(4):
        write_steps(tmp_path / layout.format(rank), rank, range(20))
    (tmp_path / "private.pt").touch(0)
    (tmp_path / locked).chmod(0)
    with obeying_permissions(), Run(tmp_path) as run:
        for report in (run.until(lambda report: report.notices), analyze([tmp_path]).report):
            assert report.status == "insufficient_data"
            assert f"{tmp_path / locked}: cannot be read: Permission denied" in report.verdict
        assert run.total("inputs_unreadable") == 1
        (tmp_path / locked).chmod(0o700)
        report = run.until(lambda report: report.ranks_seen == 4)
        assert (report.status, report.notices, report.counts.tasks) == ("healthy", [], 160)
        assert (run.total("inputs_unreadable"), run.total("records_rejected_total")) == (0, 1)


def test_a_file_that_turns_unreadable_is_read_on_once_the_process_may(tmp_path):
    path = write_steps(tmp_path / "events.jsonl", 0, range(5))
    with Run(tmp_path) as run:
        run.until(lambda report: report.counts.tasks == 10)
        write_steps(path, 0, range(5, 9)).chmod(0)
        with obeying_permissions():
            assert run.until(lambda report: report.notices).counts.tasks == 10
        assert run.until(lambda report: not report.notices).counts.tasks == 18


@pytest.mark.parametrize(
    ("sample", "pattern"),
    [
        ("captures/eye-2025", "stars_soc*slice_0"),
        ("captures/eye-2025", "info.json*"),
        ("exports/ddp-2rank-db/level1", "ascend*.db"),
        ("hangs/lock_gil_1st", "*_9"),
    ],
)
def test_a_finished_input_is_read_whole_after_a_chmod(tmp_path, shared, sample, pattern):
    source = shutil.copytree(shared / "data" / sample, tmp_path / "data")
    expected, locked = rows(analyze([source]).report), list(source.rglob(pattern))
    for path in locked:
        path.chmod(0)
    with obeying_permissions(), Run(source) as run:
        report = run.until(lambda report: report.nodes[0].unreadable)
        assert {notice.path for notice in report.notices} & set(map(str, locked))
        for path in locked:
            path.chmod(0o600)
        run.until(lambda report: rows(report) == expected and not report.nodes[0].unreadable)


@pytest.mark.parametrize("format", [EventFormat(), CaptureFormat()], ids=["events", "captures"])
@pytest.mark.parametrize("how", ["gone", "empty", "empty over a restart"])
def test_a_source_that_returns_counts_once(tmp_path, format, how):
    staged, source = simulated(tmp_path / "staged", format), tmp_path / "mount"
    staged = staged / "node0" if isinstance(format, EventFormat) else staged
    expected, pieces = analyze([staged]).report.counts, copy_in_pieces(staged, source, 2, random.Random(0))
    next(pieces)
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(Run(source, tmp_path / "state"))
        run.until(lambda report: report.nodes[0].records)
        source.rename(tmp_path / "away")
        if how != "gone":
            source.mkdir()
        run.until(lambda report: "source_away" in [notice.reason for notice in report.notices])
        assert run.total("mishaps_total", reason="source_away") == 1
        if how.endswith("restart"):
            run.close()
            run = stack.enter_context(Run(source, tmp_path / "state"))
            run.until(bool)
        (tmp_path / "away").rename(source)
        list(pieces)
        report = run.until(lambda report: report.counts.collectives >= expected.collectives)
        assert report.counts.collectives == expected.collectives
        run.until(lambda report: report.counts == expected and not report.nodes[0].unreadable)


def test_a_source_that_vanishes_in_the_middle_of_a_poll_loses_no_count(tmp_path, monkeypatch):
    source = simulated(tmp_path / "mount", CaptureFormat())
    expected, feed = analyze([source]).report.counts, CaptureMatcher.feed

    def feed_and_vanish(matcher, stream, *rest, **options):
        feed(matcher, stream, *rest, **options)
        if stream == streams.TASK_LOG:
            source.rename(tmp_path / "away")
            monkeypatch.setattr(CaptureMatcher, "feed", feed)

    monkeypatch.setattr(CaptureMatcher, "feed", feed_and_vanish)
    with Run(source) as run:
        run.until(lambda report: "source_away" in [notice.reason for notice in report.notices])
        (tmp_path / "away").rename(source)
        assert run.until(lambda report: report.counts.tasks == expected.tasks).counts == expected


def test_one_file_that_returns_counts_once_and_another_in_its_place_is_read(tmp_path):
    kept, path = (write_steps(tmp_path / f"data/rank{rank}.jsonl", rank, range(5)) for rank in range(2))
    with Run(kept.parent) as run:
        run.until(lambda report: report.counts.tasks == 20)
        for name, steps in [("away", range(5, 7)), ("other", range(7, 9))]:
            path.rename(tmp_path / "away")
            run.until(bool)
            write_steps(tmp_path / name, 1, steps).rename(path)
            report = run.until(lambda report, steps=steps: report.counts.tasks >= 10 + 2 * steps.stop)
            assert (report.counts.tasks, report.notices) == (10 + 2 * steps.stop, [])


def test_captures_of_a_smaller_job_with_the_same_process_ids_are_a_restart(tmp_path):
    simulate(tmp_path / "first", raw=True, steps=20, slow_rank=7)
    simulate(tmp_path / "second", raw=True, steps=20, dp=2, slow_rank=1, epoch_ns=DEFAULT_EPOCH_NS + 10**11)
    report = analyze([tmp_path]).report
    assert (report.ranks_seen, report.world_size) == (4, 4)
    assert [culprit.rank for finding in report.findings for culprit in finding.culprits] == [1]
