"""Each rank's latest steps, and the grid that puts the same step of all ranks in one column."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stream_svc.analysis.calls.clocks import Clocks
from stream_svc.analysis.robust import median
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Rows, run_lengths, run_starts
from stream_svc.model.summary import STEPS, StepFlag

# Ranks deliver in bursts that can lie hundreds of steps apart, so a small job keeps many. 40 MiB in all.
MAX_ROWS = 400_000
MAX_DEPTH = 512
MIN_DEPTH = 24
# Steps in a window of data time. Fewer tell little that is new; among more, a fault could come and go unseen.
WINDOW_STEPS = (6, 32)
# A short recording is cut finer, as that costs little.
MIN_WINDOWS = 12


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
    tasks: Floats
    calls: Floats
    end_ns: Ints
    flags: Rows
    mix: Rows  # for each rank

    def window(self, end: int) -> "StepGrid":
        """The columns before `end` that a judgement at that moment has in hand."""
        columns = slice(max(end - 2 * _depth(len(self.ranks)), 0), end)
        sliced = {name: value[..., columns] for name, value in vars(self).items()}
        return StepGrid(**sliced | {"ranks": self.ranks, "mix": self.mix})

    def window_ends(self, new_steps: int, window_s: float) -> range:
        """Cuts the last `new_steps` columns into windows of data time. The last one's end is left out."""
        width = len(self.steps)
        stride = int(
            np.clip(min(window_s * 1e9 / (self.step_ns() or 1), width // MIN_WINDOWS), *WINDOW_STEPS)
        )
        return range(max(width - new_steps, 0) + stride, width - stride // 2, stride)

    def step_ns(self) -> float | None:
        """The recent median."""
        spans = self.span[:: max(len(self.ranks) // 64, 1)]
        columns = median(spans, axis=0)
        recent = columns[np.isfinite(columns)][-9:]
        return float(np.median(recent)) if len(recent) else None


class StepHistory:
    def __init__(self) -> None:
        self._parts: list[Rows] = []
        self._rows = 0
        self._is_compact = False
        self._forgotten: dict[int, int] = {}  # rank to the number of parts that held its old steps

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

    def forget(self, rank: int) -> None:
        self._forgotten[rank] = len(self._parts)
        self._is_compact = False

    def compact(self) -> Rows:
        """The steps that are held, by rank and then in order."""
        steps = STEPS.join(self._parts)
        if self._is_compact:
            return steps
        self._is_compact = True
        if self._forgotten and len(steps):
            ends = np.cumsum([0, *map(len, self._parts)])
            valid_from = np.zeros(max(steps["rank"].max(), *self._forgotten) + 1, np.int64)
            valid_from[list(self._forgotten)] = ends[list(self._forgotten.values())]
            steps = steps.compress(np.arange(len(steps)) >= valid_from[steps["rank"]])
        order = np.argsort(
            steps["rank"].astype(np.int64) << 40 | steps["serial"] & (1 << 40) - 1, kind="stable"
        )
        order = order[run_starts(steps["rank"][order], steps["serial"][order])]
        ranks, numbers = steps["rank"][order], steps["step"][order]
        # A step counter that goes back begins a new run.
        begins = np.ones(len(order), bool)
        begins[1:] = (ranks[1:] != ranks[:-1]) | ((numbers[1:] <= numbers[:-1]) & (numbers[1:] != UNKNOWN))
        firsts = run_starts(ranks)
        lengths = run_lengths(firsts, len(ranks))
        places = np.arange(len(order))
        latest_run = np.maximum.reduceat(np.where(begins, places, 0), firsts) if len(order) else firsts
        steps = steps.take(order[places >= np.repeat(latest_run, lengths)])
        self._parts, self._rows, self._forgotten = [steps], len(steps), {}
        return steps

    def trim(self) -> None:
        """Let go of all but each rank's latest steps."""
        steps = self.compact()
        firsts = run_starts(steps["rank"])
        lengths = run_lengths(firsts, len(steps))
        from_end = np.repeat(firsts + lengths, lengths) - np.arange(len(steps))
        steps = steps.compress(from_end <= _depth(len(firsts)))
        self._parts, self._rows = [steps], len(steps)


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
    columns = np.unique(keys)[-2 * int(lengths.max(initial=1)) :]
    shown = keys >= columns[0] if len(keys) else np.empty(0, bool)
    cells = np.repeat(np.arange(len(firsts)), lengths) * len(columns) + np.searchsorted(columns, keys)
    cells = cells[shown]

    def spread(name: str, blank: float) -> Rows:
        values = steps[name][shown]
        if np.isnan(blank):
            values = np.where(values >= 0, values, np.nan)
        grid = np.full(len(firsts) * len(columns), blank, values.dtype)
        grid[cells] = values
        return grid.reshape(len(firsts), len(columns))

    times = ("span", "own", "device", "overlapped", "bubble", "preparing", "gap_before_calls")
    return StepGrid(
        ranks=steps["rank"][firsts].astype(np.int64),
        steps=columns,
        tasks=spread("tasks", np.nan),
        calls=spread("calls", np.nan),
        end_ns=spread("end_ns", UNKNOWN),
        flags=spread("flags", 0),
        mix=np.bitwise_or.reduceat(steps["mix"], firsts) if len(steps) else steps["mix"],
        **{name: spread(name + "_ns", np.nan) for name in times},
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
