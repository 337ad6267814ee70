"""Finds the times of one file that cannot be nanoseconds on the clock of its other lines."""

import itertools

import numpy as np

from stream_svc.model.columns import Mask, Rows
from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.model.state import Shape

_DAY_NS = 86_400 * 10**9
MAX_SPAN_NS = 30 * _DAY_NS  # of one task, call or step
MAX_DISTANCE_NS = 1000 * _DAY_NS  # from a file's other times: above any uptime, far below a mix of units

_UNIX_SECONDS = (1_600_000_000, 2_100_000_000)  # the years 2020 to 2036
# A clock that counts from boot passes through the same numbers, so the spans must look wrong too.
# For each unit: its ticks a second, and a span that nearly any data in nanoseconds would reach.
_OTHER_UNITS = {"seconds": (1, 10**3), "milliseconds": (10**3, 10**5), "microseconds": (10**6, 10**7)}


class TimeCheck(Shape):
    usual_ns: int | None = None

    def plausible(self, tables: list[Rows], path: str, stats: ReadStats) -> list[Mask]:
        """For each table, the rows to keep."""
        starts = np.concatenate([rows["start_ns"] for rows in tables])
        ends = np.concatenate([rows["end_ns"] for rows in tables])
        spans = np.where(ends < 0, 0, ends - starts)
        keep = np.ones(len(starts), bool)

        def refuse(wrong: Mask, reason: str, cause: str) -> None:
            if np.count_nonzero(wrong) and (wrong := wrong & keep).any():
                first = int(wrong.argmax())
                message = f"the line whose start is {starts[first]} {cause}"
                stats.reject(path, reason, message, int(wrong.sum()))
                keep[wrong] = False

        refuse(spans < 0, "bad_time", "ends before it starts")
        refuse(spans > MAX_SPAN_NS, "bad_time", "lasts over 30 days; are both its times nanoseconds?")
        if len(known := starts[keep]):
            if self.usual_ns is None and (unit := _other_unit(known, spans[keep], path, stats)):
                refuse(keep, "wrong_unit", f"has Unix {unit}; write integer nanoseconds")
            else:
                known = known if self.usual_ns is None else np.append(known, self.usual_ns)
                known.partition(len(known) // 2)
                self.usual_ns = int(known[len(known) // 2])
                far = np.abs(starts - self.usual_ns) > MAX_DISTANCE_NS
                refuse(far, "wrong_unit", "is years from the others; write nanoseconds of one clock")
        bounds = itertools.accumulate(map(len, tables), initial=0)
        return [keep[first:end] for first, end in itertools.pairwise(bounds)]


def _other_unit(starts: Rows, spans: Rows, path: str, stats: ReadStats) -> str | None:
    first, last = int(starts.min()), int(starts.max())
    for unit, (ticks, long_span) in _OTHER_UNITS.items():
        if _UNIX_SECONDS[0] * ticks <= first and last <= _UNIX_SECONDS[1] * ticks:
            if spans.max() < long_span and (spans.any() or ticks == 1):
                return unit
            if unit == "microseconds":
                message = (
                    "its times are taken as nanoseconds since boot, but would also fit Unix microseconds"
                )
                stats.notices.append(Notice(path, "doubtful_unit", message, "advice"))
    return None
