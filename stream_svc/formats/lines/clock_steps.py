"""Keeps a rank's times running forward when its clock is set back, or has run ahead for a moment.

Lines may stand in any order, so a fall in time alone proves nothing. The proof is a step or call whose
number is higher, and whose time is lower, than that of the one before it. The lines from the fall on are
then moved forward, to go on where the earlier ones ended. If the same lines also show the leap ahead,
those that leapt are moved back instead.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stream_svc.formats.lines.schema import CollectiveLine, GroupLine, RankLine, StepLine
from stream_svc.formats.lines.time_check import MAX_SPAN_NS
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.state import Shape

# A smaller fall costs only the steps that then overlap. One above `MAX_SPAN_NS` is a wrong unit.
MIN_FALL_NS = 5 * 10**9
# A rank's steps and its first groups. One of them is enough to show a fall.
MAX_COUNTERS = 8

_STEPS = ""
_TIMES = ("start_ns", "end_ns", "time_ns")


class RankClock(Shape):
    """Of one rank in one file."""

    family: str  # see `SourceState`
    shift_ns: int = 0
    fall_ns: int = 0  # the last one
    marks: dict[str, tuple[int, int, int]] = {}  # by counter: its last number, start and end, as written
    is_inherited: bool = False  # from another file, which this one is not yet known to follow
    is_shuffled: bool = False  # the order of its lines says nothing

    @property
    def latest_ns(self) -> int:
        return max((end_ns for _, _, end_ns in self.marks.values()), default=0)

    def is_steady(self, earliest_ns: int) -> bool:
        """Whether lines from this time on need no correction, unless they fall among themselves."""
        return not (self.shift_ns or self.is_inherited) and earliest_ns >= self.latest_ns - MIN_FALL_NS

    def correct(self, lines: Sequence[Any]) -> list[int]:
        """Changes the times of the rank's next lines in place. Returns the size of each fall."""
        if self.is_inherited:
            self._check_inheritance(lines)
        marks, falls, done, reported_ns = self.marks, [], 0, self.latest_ns
        for index, counter, number, start_ns, end_ns in _counted(lines):
            mark = marks.get(counter)
            if mark and MIN_FALL_NS < mark[1] - end_ns < MAX_SPAN_NS:
                self.is_shuffled |= number < mark[0]
                if number > mark[0] and not self.is_shuffled:
                    first = index
                    while first > done and max(_times(lines[first - 1]), default=0) < mark[1] - MIN_FALL_NS:
                        first -= 1
                    falls.append(self._mend(lines[done:first], lines[first : index + 1], mark, reported_ns))
                    marks.clear()
                    done, reported_ns = first, end_ns
            if mark or len(marks) < MAX_COUNTERS:
                marks[counter] = number, min(start_ns, end_ns), end_ns
        self._move(lines[done:])
        return falls

    def _check_inheritance(self, lines: Sequence[Any]) -> None:
        """Files are read in the order of their times, which is not that of their writing after a fall."""
        gains = [number - self.marks[key][0] for _, key, number, *_ in _counted(lines) if key in self.marks]
        self.is_inherited = not gains
        if gains and max(gains) < 0:
            self.shift_ns, self.fall_ns, self.marks = 0, 0, {}

    def _mend(
        self, before: Sequence[Any], after: Sequence[Any], mark: tuple[int, int, int], reported_ns: int
    ) -> int:
        def near(times: Iterable[int]) -> list[int]:
            return [time_ns for time_ns in times if abs(time_ns - mark[1]) <= MAX_SPAN_NS]

        earlier = near((reported_ns, *(time_ns for line in before for time_ns in _times(line))))
        resumed_ns = min(near(time_ns for line in after for time_ns in _times(line)))
        fall_ns = max(near((*mark[1:], *earlier))) - resumed_ns
        middle_ns = resumed_ns + fall_ns // 2
        sound_ns = max((time_ns for time_ns in earlier if time_ns <= middle_ns), default=0)
        has_leapt = reported_ns <= middle_ns and -fall_ns // 2 < sound_ns - resumed_ns <= MIN_FALL_NS
        for line in before if has_leapt else ():
            for name in _TIMES:
                if (time_ns := getattr(line, name, None) or 0) > middle_ns:
                    setattr(line, name, time_ns - fall_ns)
        self._move(before)
        if not has_leapt:
            self.shift_ns, self.fall_ns = min(self.shift_ns + fall_ns, 1 << 60), fall_ns
        return fall_ns

    def _move(self, lines: Sequence[Any]) -> None:
        for line in lines if self.shift_ns else ():
            if (getattr(line, "end_ns", None) or 1 << 62) < getattr(line, "start_ns", 0):
                line.start_ns -= self.fall_ns  # it began before the fall
            for name in _TIMES:
                if (time_ns := getattr(line, name, None)) is not None:
                    setattr(line, name, time_ns + self.shift_ns)


def correct_clocks(
    clocks: Mapping[int, RankClock], lines: Sequence[Any], calls: list[CollectiveLine], steps: list[StepLine]
) -> list[int]:
    """`lines` are those of the ranks in `clocks`, in their order. Returns the size of each fall."""
    starts = [[line.start_ns for line in kind] for kind in (calls, steps) if kind]
    earliest_ns = min(map(min, starts), default=MAX_TIME)
    if all(map(_is_rising, starts)) and all(clock.is_steady(earliest_ns) for clock in clocks.values()):
        # As nearly always. Only each rank's last numbers need be noted.
        collectives = (line for line in reversed(calls) if line.peer is None)
        lines = [*_first_of_each(collectives, len(clocks)), *_first_of_each(reversed(steps), len(clocks))]
    by_rank: dict[int, list[Any]] = defaultdict(list)
    for line in lines:
        if type(line) not in (GroupLine, RankLine):
            by_rank[line.rank].append(line)
    return [fall_ns for rank, own in by_rank.items() for fall_ns in clocks[rank].correct(own)]


def are_out_of_step(clocks: Collection[RankClock]) -> bool:
    """Whether a rank's kinds lie in several files, which each find their own shift, or none."""
    return any(each.shift_ns for each in clocks) and len({each.family for each in clocks}) > 1


def next_clock(family: str, others: Iterable[RankClock]) -> RankClock:
    """For a new file of a rank, which after a rotation goes on from the furthest of its other files."""
    alike = [clock for clock in others if clock.family == family and clock.marks]
    if not alike:
        return RankClock(family)
    clock = copy.deepcopy(max(alike, key=lambda clock: clock.latest_ns + clock.shift_ns))
    clock.is_inherited = True
    return clock


def _is_rising(times: list[int]) -> bool:
    """But for small falls. Sorting is the quickest test of what is in order already."""
    return times == sorted(times) or bool((np.maximum.accumulate(times) - times).max() <= MIN_FALL_NS)


def _first_of_each(lines: Iterable[Any], ranks: int) -> Iterable[Any]:
    by_rank: dict[int, Any] = {}
    for line in lines:
        by_rank.setdefault(line.rank, line)
        if len(by_rank) == ranks:
            break
    return by_rank.values()


def _counted(lines: Sequence[Any]) -> Iterable[tuple[int, str, int, int, int]]:
    """Of each line that has a number: its index, counter, number, start and end."""
    for index, line in enumerate(lines):
        if type(line) is CollectiveLine:
            if line.seq is not None and line.seq >= 0 and line.peer in (None, -1) and line.group:
                yield index, line.group, line.seq, line.start_ns, line.end_ns or line.start_ns
        elif type(line) is StepLine:
            yield index, _STEPS, line.step, line.start_ns, line.end_ns


def _times(line: Any) -> list[int]:
    return [time_ns for name in _TIMES if (time_ns := getattr(line, name, None)) is not None]
