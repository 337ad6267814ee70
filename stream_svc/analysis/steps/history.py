"""Each rank's latest steps, and the grid that puts the same step of all ranks in one column."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.step_columns import (
    as_columns,
    as_rows,
    blank,
    joined,
    merged,
    taken,
    with_blank_row,
)
from stream_svc.model.columns import (
    UNKNOWN,
    Columns,
    Floats,
    Ints,
    Mask,
    Rows,
    ranges,
    run_lengths,
    run_starts,
)
from stream_svc.model.summary import STEPS, StepFlag

# Ranks deliver in bursts that can lie hundreds of steps apart, so a small job keeps many. 80 MiB in all.
MAX_ROWS = 400_000
MAX_DEPTH = 512
MIN_DEPTH = 24
# Steps in a window of data time. Fewer tell little that is new; among more, a fault could come and go unseen.
WINDOW_STEPS = (3, 8)
# Earlier attempts whose steps are judged, when a job's files hold several.
MAX_EARLIER_RUNS = 32
# New steps are turned into columns so many at a time, which stay in the cache meanwhile.
_PART_ROWS = 4096


@dataclass(frozen=True)
class StepGrid:
    """A row for each rank with steps and a column for each step, the latest last. Times are ns, or NaN."""

    ranks: Ints
    steps: Ints  # the framework's number, or a count
    span: Floats
    own: Floats
    device: Floats
    overlapped: Floats
    bubble: Floats
    preparing: Floats
    gap_before_calls: Floats
    loader: Floats
    gc: Floats
    tasks: Floats
    calls: Floats
    work: Floats
    received_bytes: Floats
    end_ns: Ints
    flags: Rows
    mix: Rows
    operator_keys: Rows  # these two have a third axis
    operator_ns: Rows

    def step_ns(self) -> float | None:
        """The recent median."""
        spans = self.span[:: max(len(self.ranks) // 64, 1), -2 * MAX_DEPTH :]
        columns = median(spans, axis=0)
        recent = columns[np.isfinite(columns)][-9:]
        return float(np.median(recent)) if len(recent) else None

    def windows(self, new_steps: int, window_s: float) -> Iterator[tuple["StepGrid", list[int]]]:
        """Cuts the last `new_steps` columns into windows of data time.

        Gives a stretch of the grid at a time, with some past before it, and the columns before which its
        windows end. The last stretch reaches the present, whose window is not listed.
        """
        stride = int(np.clip(window_s * 1e9 / (self.step_ns() or 1), *WINDOW_STEPS))
        width, depth = len(self.steps), _depth(len(self.ranks))
        judged = max(width - new_steps, 0)
        for start in range(judged, max(width, judged + 1), 2 * depth):
            first, stop = max(start - depth, 0), min(start + 2 * depth, width)
            stretch = {name: value[:, first:stop] for name, value in vars(self).items() if value.ndim > 1}
            ends = [*range(start + stride, stop - stride // 2, stride), *[stop] * (stop < width)]
            yield StepGrid(self.ranks, self.steps[first:stop], **stretch), [end - first for end in ends]


class StepHistory:
    def __init__(self) -> None:
        self._parts = [as_columns(STEPS.rows())]
        self._fresh: list[Rows] = []  # not yet made into a part
        self._rows = self._fresh_rows = self._rows_after_trim = 0
        self._is_compact = False
        self._forgotten: dict[int, int] = {}  # rank to the number of rows that may hold its old steps
        # By rank: the lowest serial that has not been let go. Snapshots repeat earlier ones.
        self._kept_from: Ints = np.zeros(1, np.int64)
        self._earlier: Rows | None = STEPS.rows()  # see `take_earlier_runs`

    @property
    def is_crowded(self) -> bool:
        return self._rows > MAX_ROWS

    @property
    def is_full(self) -> bool:
        """The very largest jobs keep more than `MAX_ROWS`, and must still have room for what comes."""
        return self._rows > max(self._rows_after_trim, MAX_ROWS) + 2 * MAX_ROWS

    def add(self, steps: Rows) -> None:
        if len(steps):
            self._fresh.append(steps)
            self._rows += len(steps)
            self._fresh_rows += len(steps)
            self._is_compact = False
            if self._fresh_rows >= _PART_ROWS:
                self._make_part()

    def _make_part(self) -> None:
        if self._fresh:
            steps, self._fresh, self._fresh_rows = STEPS.join(self._fresh), [], 0
            is_new = steps["serial"] >= self._kept_from.take(steps["rank"], mode="clip")
            self._parts.append(
                as_columns(steps if is_new.all() else STEPS.take(steps, np.flatnonzero(is_new)))
            )
            self._rows -= len(steps) - self._parts[-1].size

    def add_earlier(self, steps: Rows) -> None:
        if self._earlier is not None and len(steps):
            self._earlier = STEPS.join([self._earlier, steps])[-MAX_ROWS:]

    def forget(self, rank: int) -> None:
        self._make_part()
        self._forgotten[rank] = self._rows
        self._kept_from[min(rank, len(self._kept_from) - 1)] = 0
        self._is_compact = False

    def compact(self) -> Columns:
        """The steps of the present run, by rank and then in order."""
        if self._rows > 3 * MAX_ROWS:
            self.trim()
        elif not self._is_compact:
            self._keep(merged(self._parts, self._present_run()))
        return self._parts[0]

    def trim(self) -> None:
        """Let go of all but each rank's latest steps."""
        if self._is_compact and self._rows == self._rows_after_trim:
            return
        kept = np.arange(self._rows) if self._is_compact else self._present_run()
        ranks = joined(self._parts, "rank")[kept]
        firsts = run_starts(ranks)
        lengths, depth = run_lengths(firsts, len(kept)), _depth(len(firsts))
        if lengths.max(initial=0) > depth or not self._is_compact:
            is_cut, left = lengths > depth, np.minimum(lengths, depth)
            self._keep(merged(self._parts, kept[ranges(firsts + lengths - left, left)]))
            # The last stands for every higher rank.
            room = max(int(ranks.max(initial=0)) + 2 - len(self._kept_from), 0)
            self._kept_from = np.pad(self._kept_from, (0, room))
            self._kept_from[ranks[firsts[is_cut]]] = self._parts[0]["serial"][
                (np.cumsum(left) - left)[is_cut]
            ]
        self._rows_after_trim = self._rows

    def _present_run(self) -> Ints:
        """The places of its steps in the parts laid end to end, by rank and then in order."""
        self._make_part()
        ranks, is_earlier = joined(self._parts, "rank"), np.zeros(self._rows, bool)
        keys = ranks.astype(np.int64) << 40 | joined(self._parts, "serial")
        kept = np.argsort(keys, kind="stable")
        if self._forgotten and self._rows:
            valid_from = np.zeros(max(ranks.max(), *self._forgotten) + 1, np.int64)
            valid_from[list(self._forgotten)] = list(self._forgotten.values())
            is_earlier = np.arange(self._rows) < valid_from[ranks]
            kept = kept[~is_earlier[kept]]
        kept = kept[run_starts(keys[kept])]
        ranks, numbers = ranks[kept], joined(self._parts, "step")[kept]
        if (_goes_back(numbers) & (ranks[1:] == ranks[:-1])).any():
            runs, counts = _runs(ranks, numbers)
            is_earlier[kept[runs < counts - 1]] = True
            kept = kept[runs == counts - 1]
        if self._earlier is not None and is_earlier.any():
            self.add_earlier(as_rows(merged(self._parts, np.flatnonzero(is_earlier))))
        return kept

    def _keep(self, steps: Columns) -> None:
        self._parts, self._rows, self._forgotten, self._is_compact = [steps], steps.size, {}, True

    def take_earlier_runs(self, members: list[int], ended: Iterable[tuple[int, int]]) -> list[Columns]:
        """Attempts that were over before the job was first judged, as in finished files. Oldest first.

        `ended` is the rank and the generation of each process that is known to have ended.
        """
        self.compact()
        steps, self._earlier = self._earlier, None
        if steps is None or not len(steps):
            return []
        # Inferred steps are also replaced when they are cut anew, and then they are no run of their own.
        processes = steps["rank"].astype(np.int64) << 32 | steps["generation"]
        has_ended = np.isin(processes, [rank << 32 | generation for rank, generation in ended])
        steps = steps.compress(has_ended | (steps["step"] != UNKNOWN))
        if not len(steps):
            return []
        # A rank that the present attempt has not got may still hold its last run. Of the others, one step
        # shows where the present run begins.
        ranks = self.compact()["rank"]
        wanted = np.union1d(run_starts(ranks), np.flatnonzero(~np.isin(ranks, members)))
        present = as_rows(taken(self.compact(), wanted))
        is_present = np.isin(present["rank"], members)
        steps = STEPS.join([steps, present])
        order = np.lexsort((steps["serial"], steps["generation"], steps["rank"]))
        order = order[run_starts(*(steps[name][order] for name in ("rank", "generation", "serial")))]
        steps = STEPS.take(steps, order)
        runs, counts = _runs(steps["rank"], steps["step"], steps["generation"])
        runs[(runs == counts - 1) & np.isin(steps["rank"], present["rank"][is_present])] = UNKNOWN
        return [as_columns(steps.compress(runs == run)) for run in range(runs.max() + 1)[-MAX_EARLIER_RUNS:]]


def _runs(ranks: Rows, numbers: Rows, generations: Rows | None = None) -> tuple[Ints, Ints]:
    """Which of its rank's runs each step is of, and their number. A counter that goes back begins one."""
    begins = np.zeros(len(ranks), bool)
    begins[1:] = _goes_back(numbers)
    if generations is not None:
        begins[run_starts(generations)] = True
    firsts = run_starts(ranks)
    lengths, runs = run_lengths(firsts, len(ranks)), np.cumsum(begins)
    runs -= np.repeat(runs[firsts], lengths)
    return runs, np.repeat(runs[firsts + lengths - 1] + 1, lengths)


def _goes_back(numbers: Rows) -> Mask:
    """For each step but the first."""
    goes_back: Mask = (numbers[1:] <= numbers[:-1]) & (numbers[1:] != UNKNOWN)
    return goes_back


def _depth(ranks: int) -> int:
    return int(np.clip(MAX_ROWS // max(ranks, 1), MIN_DEPTH, MAX_DEPTH))


def make_grid(steps: Columns, clocks: Callable[[], Clocks]) -> StepGrid:
    """`steps` is by rank and then in order. The grid shares its memory, and is only to be read."""
    if np.any(steps["flags"] & StepFlag.INFERRED):
        steps = taken(steps, np.flatnonzero(steps["end_ns"] != UNKNOWN))
        keys = _keys_by_time(steps, clocks())
    else:
        keys = np.where(steps["step"] != UNKNOWN, steps["step"], steps["serial"])
    firsts = run_starts(steps["rank"])
    ranks = steps["rank"][firsts].astype(np.int64)
    columns, places = _cells(keys, run_lengths(firsts, len(keys)))
    shape = (len(ranks), len(columns))

    def table(name: str) -> Rows:
        if name not in steps:
            return blank(name, shape)
        values = steps[name] if places is None else with_blank_row(steps, name).take(places, axis=0)
        return values.reshape(*shape, *values.shape[1:])

    def measured(name: str) -> Rows:
        if name not in steps:
            return np.broadcast_to(np.nan, shape)
        values: Rows = table(name).astype(float)
        values[values < 0] = np.nan
        return values

    times = ("span", "own", "device", "overlapped", "bubble", "preparing", "gap_before_calls", "loader", "gc")
    return StepGrid(
        ranks=ranks,
        steps=columns,
        **{name: table(name) for name in ("end_ns", "flags", "mix", "operator_keys", "operator_ns")},
        **{name: measured(name) for name in ("tasks", "calls", "work", "received_bytes")},
        **{name: measured(name + "_ns") for name in times},
    )


def _cells(keys: Ints, lengths: Ints) -> tuple[Ints, Ints | None]:
    """The key of each column, and the step in each cell or -1; None where they fill the grid as they are."""
    longest = int(lengths.max(initial=1))
    first = keys[:longest]
    is_even = len(keys) == longest * len(lengths) and (first[1:] > first[:-1]).all()
    if not len(keys) or (is_even and (keys.reshape(-1, longest) == first).all()):
        return first.copy(), None
    ordered = np.sort(keys)
    columns = ordered[run_starts(ordered)][-2 * longest :]
    cells = np.repeat(np.arange(len(lengths)) * len(columns), lengths) + np.searchsorted(columns, keys)
    shown = np.flatnonzero(keys >= columns[0])
    places = np.full(len(lengths) * len(columns), -1)
    places[cells[shown]] = shown
    return columns, places


def _keys_by_time(steps: Columns, clocks: Clocks) -> Ints:
    """Inferred steps have no numbers: count them along the rank that has got furthest."""
    if not steps.size:
        return np.empty(0, np.int64)
    firsts = run_starts(steps["rank"])
    lengths = run_lengths(firsts, steps.size)
    offsets = [clocks.locate(rank)[1] for rank in steps["rank"][firsts].tolist()]
    ends = steps["end_ns"] + np.repeat(offsets, lengths)
    ends = (ends - ends.max()).astype(float)
    long_enough = lengths >= 0.8 * np.median(lengths)
    guide = np.argmax(np.where(long_enough, ends[firsts + lengths - 1], -np.inf))
    rows = slice(firsts[guide], firsts[guide] + lengths[guide])
    span = max(float(np.median(steps["span_ns"][rows])), 1.0)
    guide_ends, counts = np.sort(ends[rows]), steps["serial"][rows]
    beyond = np.minimum(ends - guide_ends[0], 0) + np.maximum(ends - guide_ends[-1], 0)
    places: Floats = np.interp(ends, guide_ends, counts) + beyond / span
    return np.round(places).astype(np.int64)
