import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.capture.control import Clock
from stream_svc.formats.capture.task_log import END
from stream_svc.matching.pairing import pairs
from stream_svc.model.columns import Columns
from stream_svc.model.state import as_shape, pack_state, unpack_state

CLOCK = Clock(mhz=50, tick=0, unix_ns=0)


def reference(records):
    """Records are (tick, key, is_end)."""
    waiting, tasks = {}, []
    for (tick, key), tied in itertools.groupby(sorted(records), lambda record: record[:2]):
        kinds = [is_end for *_, is_end in tied]
        starts, ends = kinds.count(False), kinds.count(True)
        while starts or ends:
            if ends and key in waiting:
                tasks.append((key, waiting.pop(key), tick))
                ends -= 1
            elif starts:
                waiting[key] = tick
                starts -= 1
            else:
                ends -= 1
    return sorted(tasks)


def columns(records):
    ticks, keys, ends = np.array(records, np.int64).reshape(-1, 3).T.copy()
    return Columns(key=keys, tick=ticks, code=(ends * END).astype(np.uint8))


def match(records, cuts=()):
    matcher, found, unmatched = pairs.PairMatcher(CLOCK), [], 0
    for begin, end in itertools.pairwise([0, *sorted(cuts), len(records)]):
        found.append(matcher.add(columns(records[begin:end])))
        unmatched += matcher.unmatched_starts + matcher.unmatched_ends
        assert end == 2 * sum(tasks.size for tasks in found) + unmatched + matcher.pending
        saved = unpack_state(pack_state(matcher.state))
        matcher = pairs.PairMatcher(CLOCK, as_shape(saved, pairs.PairMatcherState))
    found.append(matcher.finish())
    tasks = [
        row
        for each in found
        for row in zip(*(each[name].tolist() for name in ("key", "start", "end")), strict=True)
    ]
    assert len(records) == 2 * len(tasks) + unmatched + matcher.unmatched_starts + matcher.unmatched_ends
    return sorted(tasks)


@pytest.mark.parametrize(
    ("starts", "ends", "expected"),
    [
        ([1, 5, 9, 13, 25], [3, 7, 10, 15], [(1, 3), (5, 7), (9, 10), (13, 15)]),
        ([4, 6, 9, 13], [3, 5, 8, 10, 15], [(4, 5), (6, 8), (9, 10), (13, 15)]),
        ([3], [3], [(3, 3)]),
        ([1], [3, 4], [(1, 3)]),
        ([1, 5], [7], [(5, 7)]),
        ([1, 5], [5, 8], [(1, 5), (5, 8)]),
        ([1, 5], [7, 9], [(5, 7)]),
        ([5, 9], [3, 7], [(5, 7)]),
    ],
)
@pytest.mark.parametrize("ends_first", [False, True])
def test_the_window_rule(starts, ends, expected, ends_first):
    records = [(tick, 7, False) for tick in starts] + [(tick, 7, True) for tick in ends]
    records.sort(key=lambda record: (record[0], record[2] != ends_first))
    assert match(records) == [(7, *task) for task in expected]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2), st.booleans()), max_size=40))
def test_ties_and_disorder_match_the_reference(records):
    assert match(records, range(len(records))) == reference(records)


@pytest.mark.parametrize("seed", range(25))
def test_long_lossy_logs_match_the_reference_however_they_are_cut(seed):
    chance = random.Random(seed)
    records, ids = [], chance.choice([1, 5, 300])
    for stream in range(4):
        tick = 0
        for number in range(600):
            start = tick + chance.choice([0, 0, 1, 9])
            tick = start + chance.choice([0, 1, 2, 30])
            key = stream << 16 | number % ids
            records += [(start, key, False), (tick, key, True)]
    records = [record for record in sorted(records) if chance.random() > 0.03]
    for at in range(0, len(records), 100):
        records[at : at + 100] = chance.sample(records[at : at + 100], len(records[at : at + 100]))
    assert match(records, chance.sample(range(len(records)), 30)) == reference(records)


def test_a_start_that_comes_far_too_late_still_finds_its_end():
    filler = [(10 + tick, 1, bool(tick % 2)) for tick in range(4 * pairs.REORDER_RECORDS)]
    records = [(8, 2, True), *filler, (5, 2, False)]
    assert (2, 5, 8) in match(records, [len(records) - 1])


def test_leftovers_expire_before_the_log_ends():
    later = CLOCK.ticks_in(pairs.MAX_TASK_NS) + 10
    matcher = pairs.PairMatcher(CLOCK)
    matcher.add(columns([(1, 1, False), (2, 2, True), (later, 3, False)]))
    matcher.flush()
    assert (matcher.unmatched_starts, matcher.unmatched_ends, matcher.pending) == (1, 1, 1)


def test_waiting_starts_are_bounded():
    matcher = pairs.PairMatcher(CLOCK)
    matcher.add(columns([(key, key, False) for key in range(pairs.MAX_WAITING_RECORDS + 500)]))
    matcher.flush()
    assert (matcher.unmatched_starts, matcher.pending) == (500, pairs.MAX_WAITING_RECORDS)
