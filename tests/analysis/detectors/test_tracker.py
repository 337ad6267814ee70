from stream_svc.analysis.detectors.tracker import FindingTracker
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.state import pack_state, unpack_state
from tests.support.state import load_state

S = 10**9


def finding(subject="1", kind="slow_rank", confidence="high", **fields):
    said = {"culprits": [], "summary": "", "evidence": {}, "confidence": confidence}
    return Finding(id=f"{kind}/{subject}", kind=kind, subject=subject, **said, **fields)


def test_each_spell_closes_with_its_own_start_end_and_cost():
    tracker = FindingTracker(live=True)
    for second in range(1, 41):
        tracker.update(
            [finding(lost_seconds=second % 15)] * (5 <= second < 10 or 20 <= second < 26), second * S
        )
    assert [(each.since, each.until, each.lost_seconds) for each in tracker.take_closed()] == [
        (timestamp(5 * S), timestamp(10 * S), 9),
        (timestamp(20 * S), timestamp(26 * S), 10),
    ]
    assert (tracker.take_closed(), len(tracker.cleared)) == ([], 2)


def test_a_doubtful_finding_leaves_no_record():
    tracker = FindingTracker(live=True)
    tracker.update([finding("1"), finding("2", confidence="low")], S)
    tracker.update([], 2 * S)
    assert [each.id for each in tracker.cleared] == ["slow_rank/1"]


def test_a_fault_that_is_over_is_listed_once_however_often_it_is_reported():
    tracker = FindingTracker(live=True)
    for second in (8, 9):
        tracker.update([finding(since=timestamp(S), until=timestamp(3 * S), lost_seconds=2)], second * S)
    assert (tracker.findings(), len(tracker.cleared)) == ([], 1)


def test_an_open_episode_keeps_its_start_through_a_restart():
    tracker, restarted = FindingTracker(live=True), FindingTracker(live=True)
    tracker.update([finding(lost_seconds=1)], S)
    load_state(restarted, unpack_state(pack_state(tracker.save())))
    restarted.update([finding(lost_seconds=4)], 60 * S)
    assert [each.since for each in restarted.findings()] == [timestamp(S)]
