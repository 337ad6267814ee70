"""Finds a rank's steps in the repeating pattern of its collectives.

Layers and micro-batches repeat too, so a step is the longest cycle that recurs regularly.
It ends with its anchor: a call made once a step, or the first of its kind after a long absence.
Distance is counted in calls and kernels, never in time, which a fault would stretch.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from stream_svc.model.arrays import median
from stream_svc.model.columns import Ints, Rows, Table, run_lengths, run_starts
from stream_svc.model.ops import IS_POINT_TO_POINT
from stream_svc.model.state import Shape

# `work` counts the kernels and calls that came before.
PATTERN_CALLS = Table(end_ns="i8", work="i8", group="u8", bytes="i8", op="u1")

# Three steps must fit in the calls that are remembered.
MAX_PATTERN_CALLS = 32_768
# Anchors are rare calls, so only the rarest kinds are tried.
MAX_KINDS_TRIED = 32
# A regular cycle of at least this length may be the step; a much longer one is logging or a checkpoint.
SHORTEST_PLAUSIBLE_STEP_NS = 100_000_000
LONGEST_PLAUSIBLE_STEP_NS = 120_000_000_000
# Kernels and calls that logging a few numbers may take.
MOST_LOGGING_WORK = 8
# A gradient norm or a loss is no larger than this. A layer's calls are.
MOST_SCALAR_BYTES = 1024
# A forward pass is over sooner, and the backward pass's layers take about twice as long.
LONGEST_FORWARD_NS = 10_000_000_000
STEADY_RATIO = 1.5
# A stage receives and sends once in each direction.
MOST_TRANSFERS_OF_A_MICRO_BATCH = 4


class Anchor(msgspec.Struct, frozen=True):
    group: int
    op: int
    bytes: int | None  # None: of any size
    absence: int  # the work that must lie between the last call of this kind and one that ends a step
    period: int  # calls in a step


class _Cycle(msgspec.Struct):
    anchor: Anchor
    bytes: int
    regularity: float
    work: Ints  # at each of its ends
    ends_ns: Ints

    @property
    def duration_ns(self) -> int:
        return int(median(np.diff(self.ends_ns)))


class StepPatternState(Shape):
    anchor: Anchor | None
    calls: Annotated[Rows, PATTERN_CALLS]
    seen: int
    reviewed_at: int


class StepPattern:
    def __init__(self) -> None:
        self.anchor: Anchor | None = None
        self._calls = PATTERN_CALLS.rows()
        self._seen = 0
        self._reviewed_at = 0

    def extend(self, calls: Rows, *, final: bool) -> Ints:
        """Take further calls, in order of end, and return the step ends among all that are remembered."""
        self._calls = PATTERN_CALLS.join([self._calls, calls])
        self._seen += len(calls)
        ends = self._step_ends()
        overdue = self._is_overdue(ends)
        new_calls = self._seen - self._reviewed_at
        due = min(self._reviewed_at, MAX_PATTERN_CALLS) // 10 if overdue else self._reviewed_at // 2
        if new_calls > due or (final and overdue and new_calls):
            self._review()
            ends = self._step_ends()
        times: Ints = self._calls["end_ns"][ends]
        settled = self.anchor is not None and self._seen > 4 * MAX_PATTERN_CALLS
        keep = 8 * self.anchor.period + 256 if settled and self.anchor else MAX_PATTERN_CALLS
        if len(self._calls) > (keep := min(keep, MAX_PATTERN_CALLS)):
            self._calls = PATTERN_CALLS.copy(self._calls[-keep:])
        return times

    def may_be_part_of_a_step(self, *, can_wait: bool) -> bool:
        """Until the third step ends, the longest cycle is a layer or a micro-batch.

        Judged as steps, they would show a slowdown at each backward pass, and stages that differ.
        """
        ends = self._step_ends()
        if len(ends) < 2:
            return True
        calls, times = self._calls[ends[0] + 1 : ends[-1] + 1], self._calls["end_ns"][ends]
        durations, lasted_ns = np.diff(times), times[-1] - times[0]
        is_transfer = IS_POINT_TO_POINT[calls["op"]]
        is_scalar = (calls["bytes"] > 0) & (calls["bytes"] <= MOST_SCALAR_BYTES) & ~is_transfer
        if lasted_ns > 3 * LONGEST_PLAUSIBLE_STEP_NS:
            return False
        if np.count_nonzero(is_scalar) >= 0.9 * len(durations):
            if median(durations) >= SHORTEST_PLAUSIBLE_STEP_NS:
                return False
        elif 0 < np.count_nonzero(is_transfer) <= MOST_TRANSFERS_OF_A_MICRO_BATCH * len(durations):
            return True
        short, long = np.quantile(durations, (0.1, 0.9))
        return bool(long > STEADY_RATIO * short or (can_wait and lasted_ns < LONGEST_FORWARD_NS))

    def _is_overdue(self, ends: Ints) -> bool:
        return self.anchor is None or not len(ends) or len(self._calls) - ends[-1] > 3 * self.anchor.period

    def _review(self) -> None:
        self._reviewed_at = self._seen
        found = find_anchor(self._calls[-MAX_PATTERN_CALLS:])
        if found is None:
            return
        same_cycle = self.anchor is not None and abs(found.period - self.anchor.period) <= found.period // 10
        ends = self._step_ends()
        is_common = len(ends) * found.period > len(self._calls) // 2
        if not (same_cycle and is_common and not self._is_overdue(ends)):
            self.anchor = found

    def _step_ends(self) -> Ints:
        anchor, calls = self.anchor, self._calls
        if anchor is None:
            return np.empty(0, np.int64)
        same = (calls["group"] == anchor.group) & (calls["op"] == anchor.op)
        if anchor.bytes is not None:
            same &= calls["bytes"] == anchor.bytes
        return _after_absence(np.flatnonzero(same), calls["work"], anchor.absence)

    def save(self) -> StepPatternState:
        return StepPatternState(self.anchor, self._calls, self._seen, self._reviewed_at)

    def load(self, state: StepPatternState) -> None:
        self.anchor, self._calls = state.anchor, state.calls
        self._seen, self._reviewed_at = state.seen, state.reviewed_at


def find_anchor(calls: Rows) -> Anchor | None:
    cycles = sorted(
        (*_cycles(calls, sized=True), *_cycles(calls, sized=False)), key=lambda c: c.anchor.period
    )
    chosen: list[_Cycle] = []
    while cycles:
        alike = [cycle for cycle in cycles if cycle.anchor.period <= 1.1 * cycles[0].anchor.period]
        cycles = cycles[len(alike) :]
        if not chosen or _supersedes(alike, chosen):
            chosen = alike
    if not chosen:
        return None
    # A small call that is made once, such as the gradient norm, lies at the true end of the step.
    return min(
        chosen,
        key=lambda c: (c.anchor.absence > 0, bool(IS_POINT_TO_POINT[c.anchor.op]), c.bytes, c.anchor.op),
    ).anchor


def _supersedes(longer: list[_Cycle], shorter: list[_Cycle]) -> bool:
    if shorter[0].duration_ns < SHORTEST_PLAUSIBLE_STEP_NS or max(c.regularity for c in shorter) < 0.9:
        return True
    carries_data = 100 * max(c.bytes for c in longer) >= max(c.bytes for c in shorter)
    # A pipeline sends once in each micro-batch.
    is_micro_batch = any(IS_POINT_TO_POINT[c.anchor.op] and not c.anchor.absence for c in shorter)
    is_step = carries_data or is_micro_batch or _ends_with_optimizer(longer[0], shorter[0])
    return is_step and longer[0].duration_ns <= LONGEST_PLAUSIBLE_STEP_NS


def _ends_with_optimizer(longer: _Cycle, shorter: _Cycle) -> bool:
    """Whether the shorter cycles in which the longer one ends have more work than logging would add."""
    work = np.diff(shorter.work)
    at = np.searchsorted(shorter.work, longer.work) - 1
    at = at[(at >= 0) & (at < len(work))]
    return bool(len(at) and median(work[at]) > 1.05 * median(work) + MOST_LOGGING_WORK)


def _cycles(calls: Rows, *, sized: bool) -> Iterator[_Cycle]:
    kinds = calls["group"] * np.uint64(0x9E3779B97F4A7C15) + calls["op"].astype(np.uint64)
    if sized:
        kinds = kinds * np.uint64(0xC2B2AE3D27D4EB4F) + calls["bytes"].astype(np.uint64)
    order, work = np.argsort(kinds, kind="stable"), calls["work"].copy()
    firsts = run_starts(kinds[order])
    counts = run_lengths(firsts, len(order))
    rarest = [kind for kind in np.argsort(counts, kind="stable") if counts[kind] >= 3][:MAX_KINDS_TRIED]
    for kind in rarest:
        places = order[firsts[kind] : firsts[kind] + counts[kind]]
        call = calls[places[0]]
        distances = np.sort(np.diff(work.take(places)))
        # The second longest, as the longest may be start-up or a lost record.
        long_absence = int(distances[-2] * 0.7)
        for absence in (0, long_absence) if long_absence > distances[0] else (0,):
            ends = _after_absence(places, work, absence)
            period, regularity = _regularity(ends, kinds, work)
            if regularity >= 0.7:
                size = int(call["bytes"])
                anchor = Anchor(int(call["group"]), int(call["op"]), size if sized else None, absence, period)
                yield _Cycle(anchor, size, regularity, work.take(ends), calls["end_ns"][ends])


def _after_absence(places: Ints, work: Ints, absence: int) -> Ints:
    if not absence or not len(places):
        return places
    after: Ints = places[np.diff(work[places], prepend=work[0]) >= absence]
    return after


def _regularity(ends: Ints, kinds: Rows, work: Ints) -> tuple[int, float]:
    """The usual number of calls between `ends`, and the share of cycles that have about that many."""
    if len(ends) < 3:
        return 0, 0.0
    lengths = np.diff(ends)
    period = int(np.sort(lengths)[len(lengths) // 2])
    if len(kinds) - ends[-1] > 2.2 * period or ends[-1] - ends[0] < len(kinds) // 3:
        return period, 0.0
    distances = np.diff(work[ends])
    usual = median(distances)
    like_work = np.abs(distances - usual) <= 0.3 * usual
    if len(ends) < 5:
        # So few can be evenly spaced by chance: the cycles must also hold the same calls.
        contents = np.diff(np.cumsum(kinds)[ends])
        # Gradient buckets that queue up behind a backward pass have next to no work between them.
        are_buckets = period == 1 and 10 * distances.sum() < work[0]
        return period, float(np.all((contents == contents[0]) & like_work) and not are_buckets)
    # One call more, with no more work, is logging.
    like_length = (lengths >= period - period // 10) & (lengths <= period + max(period // 10, 1))
    return period, float(np.mean(like_length & like_work))
