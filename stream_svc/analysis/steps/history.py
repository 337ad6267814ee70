"""Each rank's latest steps, and the grid that puts the same step of all ranks in one column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.robust import median
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows, run_lengths, run_starts
from stream_svc.model.summary import STEPS, StepFlag

# Ranks deliver in bursts that can lie hundreds of steps apart, so a small job keeps many. 80 MiB in all.
MAX_ROWS = 400_000
MAX_DEPTH = 512
MIN_DEPTH = 24
# Steps in a window of data time. Fewer tell little that is new; among more, a fault could come and go unseen.
WINDOW_STEPS = (3, 8)
# Earlier attempts whose steps are judged, when a job's files hold several.
MAX_EARLIER_RUNS = 32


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
        self._parts: list[Rows] = []
        self._rows = 0
        self._is_compact = False
        self._forgotten: dict[int, int] = {}  # rank to the number of parts that held its old steps
        self._earlier: Rows | None = STEPS.rows()  # see `take_earlier_runs`

    @property
    def is_crowded(self) -> bool:
        return self._rows > MAX_ROWS

    @property
    def is_full(self) -> bool:
        return self._rows > 3 * MAX_ROWS

    def add(self, steps: Rows) -> None:
        if len(steps):
            self._parts.append(STEPS.copy(steps))
            self._rows += len(steps)
            self._is_compact = False

    def add_earlier(self, steps: Rows) -> None:
        if self._earlier is not None and len(steps):
            # Inferred steps are also replaced when they are cut anew, and then they are no run of their own.
            marked = steps.compress(steps["step"] != UNKNOWN)
            self._earlier = STEPS.join([self._earlier, marked])[-MAX_ROWS:]

    def forget(self, rank: int) -> None:
        self._forgotten[rank] = len(self._parts)
        self._is_compact = False

    def compact(self) -> Rows:
        """The steps of the present run, by rank and then in order."""
        steps = STEPS.join(self._parts)
        if self._is_compact:
            return steps
        kept = np.arange(len(steps))
        if self._forgotten and len(steps):
            ends = np.cumsum([0, *map(len, self._parts)])
            valid_from = np.zeros(max(steps["rank"].max(), *self._forgotten) + 1, np.int64)
            valid_from[list(self._forgotten)] = ends[list(self._forgotten.values())]
            kept = kept[kept >= valid_from[steps["rank"]]]
        keys = (steps["rank"].astype(np.int64) << 40 | steps["serial"] & (1 << 40) - 1)[kept]
        kept = kept[np.unique(keys, return_index=True)[1]]
        runs, counts = _runs(steps["rank"][kept], steps["step"][kept])
        kept = kept[runs == counts - 1]
        if self._earlier is not None and len(kept) < len(steps):
            self.add_earlier(np.delete(steps, kept))
        self._keep(STEPS.take(steps, kept))
        return self._parts[0]

    def trim(self) -> None:
        """Let go of all but each rank's latest steps."""
        steps = self.compact()
        firsts = run_starts(steps["rank"])
        lengths = run_lengths(firsts, len(steps))
        if lengths.max(initial=0) > _depth(len(firsts)):
            from_end = np.repeat(firsts + lengths, lengths) - np.arange(len(steps))
            self._keep(STEPS.take(steps, np.flatnonzero(from_end <= _depth(len(firsts)))))

    def _keep(self, steps: Rows) -> None:
        self._parts, self._rows, self._forgotten, self._is_compact = [steps], len(steps), {}, True

    def take_earlier_runs(self, members: list[int]) -> list[Rows]:
        """Attempts that were over before the job was first judged, as in finished files. Oldest first."""
        present = self.compact()
        steps, self._earlier = self._earlier, None
        if steps is None or not len(steps):
            return []
        # A rank that the present attempt has not got may still hold its last run.
        is_present = np.isin(present["rank"], members)
        steps = STEPS.join([steps, present])
        order = np.lexsort((steps["serial"], steps["generation"], steps["rank"]))
        order = order[run_starts(*(steps[name][order] for name in ("rank", "generation", "serial")))]
        steps = STEPS.take(steps, order)
        runs, counts = _runs(steps["rank"], steps["step"], steps["generation"])
        runs[(runs == counts - 1) & np.isin(steps["rank"], present["rank"][is_present])] = UNKNOWN
        return [steps.compress(runs == run) for run in range(runs.max() + 1)[-MAX_EARLIER_RUNS:]]


def _runs(ranks: Rows, numbers: Rows, generations: Rows | None = None) -> tuple[Ints, Ints]:
    """Which of its rank's runs each step is of, and their number. A counter that goes back begins one."""
    begins = np.zeros(len(ranks), bool)
    begins[1:] = (numbers[1:] <= numbers[:-1]) & (numbers[1:] != UNKNOWN)
    if generations is not None:
        begins[run_starts(generations)] = True
    firsts = run_starts(ranks)
    lengths, runs = run_lengths(firsts, len(ranks)), np.cumsum(begins)
    runs -= np.repeat(runs[firsts], lengths)
    return runs, np.repeat(runs[firsts + lengths - 1] + 1, lengths)


def _depth(ranks: int) -> int:
    return int(np.clip(MAX_ROWS // max(ranks, 1), MIN_DEPTH, MAX_DEPTH))


def make_grid(steps: Rows, clocks: Callable[[], Clocks]) -> StepGrid:
    """`steps` is by rank and then in order."""
    if np.any(steps["flags"] & StepFlag.INFERRED):
        steps = steps.compress(steps["end_ns"] != UNKNOWN)
        keys = _keys_by_time(steps, clocks())
    else:
        keys = np.where(steps["step"] != UNKNOWN, steps["step"], steps["serial"])
    firsts = run_starts(steps["rank"])
    lengths = run_lengths(firsts, len(steps))
    ranks = steps["rank"][firsts].astype(np.int64)
    columns = np.unique(keys)[-2 * int(lengths.max(initial=1)) :]
    shown = keys >= columns[0] if len(keys) else np.empty(0, bool)
    cells = np.repeat(np.arange(len(firsts)), lengths) * len(columns) + np.searchsorted(columns, keys)
    shape = (len(firsts), len(columns))
    if not shown.all() or not np.array_equal(cells, np.arange(shape[0] * shape[1])):
        places = np.full(shape[0] * shape[1], len(steps))
        places[cells[shown]] = np.flatnonzero(shown)
        steps = STEPS.take(STEPS.join([steps, STEPS.rows(1)]), places)
    table = steps.reshape(shape)

    def measured(name: str) -> Rows:
        values: Rows = table[name].astype(float)
        values[values < 0] = np.nan
        return values

    times = ("span", "own", "device", "overlapped", "bubble", "preparing", "gap_before_calls", "loader", "gc")
    return StepGrid(
        ranks=ranks,
        steps=columns,
        **{name: table[name].copy() for name in ("end_ns", "flags", "mix")},
        **{name: table[name] for name in ("operator_keys", "operator_ns")},
        **{name: measured(name) for name in ("tasks", "calls", "work", "received_bytes")},
        **{name: measured(name + "_ns") for name in times},
    )


def _keys_by_time(steps: Rows, clocks: Clocks) -> Ints:
    """Inferred steps have no numbers: count them along the rank that has got furthest."""
    if not len(steps):
        return np.empty(0, np.int64)
    firsts = run_starts(steps["rank"])
    lengths = run_lengths(firsts, len(steps))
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
