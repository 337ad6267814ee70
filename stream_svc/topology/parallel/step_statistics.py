"""Step statistics folded to each dimension, and the advice that follows from their spread."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from stream_svc.model.errors import InputError
from stream_svc.topology.parallel.dimensions import Dimension, dimensions_of, element_of, folded_axes
from stream_svc.topology.parallel.layout import Floats, Ints, Layout, split
from stream_svc.topology.parallel.rounding import round3

# With no layout there is no grid to fold, and the vendor shows this many ranks.
MAX_RANKS_WITHOUT_LAYOUT = 64
# The share of the mean step that a category's spread must exceed to be mentioned.
ADVICE_THRESHOLD = 0.05


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    """One row for each rank that has data, in microseconds. A column that is not known stays None."""

    ranks: Ints
    computing: Floats
    communication_not_overlapped: Floats
    overlapped: Floats
    communication: Floats
    free: Floats
    preparing: Floats | None = None  # negative where a rank has none
    excluding_receive: Floats | None = None
    stage: Floats | None = None
    bubble: Floats | None = None

    @property
    def total(self) -> Floats:
        preparing = 0.0 if self.preparing is None else np.maximum(self.preparing, 0)
        return self.computing + self.communication_not_overlapped + self.free + preparing

    def rows(self, chosen: Ints) -> "StepTimes":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return StepTimes(**{name: column[chosen] for name, column in columns.items() if column is not None})


class Indicator(NamedTuple):
    name: str
    vendor_key: str  # the vendor's `overlapped` and `notOverlapped` mean each other; `name` is right
    label: str
    # H: can colour the grid. K: charted. V: visible by default. S: stacked. R: a line on a ratio axis.
    flags: str


class Statistics(NamedTuple):
    indexes: Ints  # of the elements that have data, ascending
    columns: dict[Indicator, Floats]  # in the order of display


def step_statistics(layout: Layout, dimension: Dimension, times: StepTimes) -> Statistics:
    if dimension not in dimensions_of(layout):
        raise InputError(f"{layout.algorithm.framework} has no {dimension.level} level")
    times = times.rows(np.argsort(times.ranks))
    if dimension is Dimension.TP:
        if layout.world_size == 1:
            times = times.rows(np.arange(len(times.ranks))[:MAX_RANKS_WITHOUT_LAYOUT])
        return _by_rank(times)
    if dimension is Dimension.DP:
        return _by_replica(layout, times)
    return _extremes(layout, dimension, times)


def text_advice(times: StepTimes) -> dict[str, float]:
    """The spread between ranks, in microseconds, of each category in which it is large."""
    categories = {
        "computing": round3(times.computing),
        "communication": round3(times.communication_not_overlapped),
        "free": round3(times.free),
    }
    mean = round3(times.total).mean() if len(times.ranks) else 0.0
    if mean == 0:
        return {}
    spreads = {name: np.ptp(column) for name, column in categories.items()}
    return {name: float(round3(gap)) for name, gap in spreads.items() if gap / mean > ADVICE_THRESHOLD}


def _by_rank(times: StepTimes) -> Statistics:
    total = times.total

    def percent(column: Floats) -> Floats:
        return np.divide(100 * column, total, out=np.zeros(len(total)), where=total != 0)

    columns = {
        Indicator("computing", "computing", "Computing", "HV"): times.computing,
        Indicator("communication", "communication", "Communication", "HV"): times.communication,
        Indicator("computing_not_overlapped", "pureComputing", "Computing(Not Overlapped)", "HKVS"): (
            times.computing - times.overlapped
        ),
        Indicator("overlapped", "notOverlapped", "Computing/Communication Overlapped", "HKVS"): (
            times.overlapped
        ),
        Indicator("communication_not_overlapped", "overlapped", "Communication(Not Overlapped)", "HKVS"): (
            times.communication_not_overlapped
        ),
        Indicator("free", "free", "Free", "HKVS"): times.free,
        Indicator("preparing", "preparing", "Preparing", "HKVS"): times.preparing,
        Indicator(
            "excluding_receive", "excludeReceive", "Communication(Not Overlapped and Exclude Receive)", "H"
        ): times.excluding_receive,
        Indicator("stage", "stage", "Stage", "H"): times.stage,
        Indicator("bubble", "bubble", "Bubble", "H"): times.bubble,
        Indicator("computing_percent", "computingRatio", "Computing Ratio", "KVR"): percent(times.computing),
        Indicator("communication_percent", "communicationRatio", "Communication Ratio", "KVR"): (
            percent(times.communication)
        ),
    }
    return Statistics(times.ranks, {key: round3(each) for key, each in columns.items() if each is not None})


_TOTAL_LABEL = "Computing + Communication(Not Overlapped) + Free"
_COMPUTING = Indicator("computing", "computing", "Computing", "")
_COMMUNICATION = Indicator("communication", "communication", "Communication", "")
_FREE = Indicator("free", "free", "Free", "")
_TOTAL = Indicator("total", "npuTime", _TOTAL_LABEL, "")
_EXPOSED = Indicator("communication_not_overlapped", "overlapped", "Communication(Not Overlapped)", "")

# What is taken of which field, with its flags, in the order of display.
_EXTREMES = (
    *(("Max", base, "HKV") for base in (_COMPUTING, _COMMUNICATION, _FREE)),
    ("Max", _TOTAL, "HK"),
    ("Min", _COMPUTING, "HV"),
    *(("Min", base, "H") for base in (_COMMUNICATION, _FREE, _TOTAL)),
    ("Range", _COMPUTING, "HV"),
    *(("Range", base, "H") for base in (_COMMUNICATION, _FREE, _TOTAL)),
    ("Max", _EXPOSED, "H"),
    ("Min", _EXPOSED, "H"),
)
_SUMS = {_COMPUTING: "HKV", _COMMUNICATION: "HKV", _FREE: "HKV", _EXPOSED: "H"}


def _runs(layout: Layout, dimension: Dimension, times: StepTimes) -> tuple[StepTimes, Ints, Ints]:
    """The rows that count, and the index and first row of each element. `times` is in rank order."""
    times = times.rows(np.flatnonzero(times.ranks < layout.world_size))
    tensor_groups = times.ranks // layout.tp
    times = times.rows(np.flatnonzero(np.isin(tensor_groups, tensor_groups[times.computing > 0])))
    indexes, starts = np.unique(element_of(layout, dimension, times.ranks), return_index=True)
    return times, indexes, starts


def _extremes(layout: Layout, dimension: Dimension, times: StepTimes) -> Statistics:
    times, indexes, starts = _runs(layout, dimension, times)
    columns = {}
    for what, base, flags in _EXTREMES:
        column = getattr(times, base.name)
        most, least = np.maximum.reduceat(column, starts), np.minimum.reduceat(column, starts)
        label = f"{base.label} Range" if what == "Range" else f"{what} {base.label}"
        indicator = Indicator(f"{base.name}_{what.lower()}", base.vendor_key + what, label, flags)
        columns[indicator] = round3({"Max": most, "Min": least, "Range": most - least}[what])
    return Statistics(indexes, columns)


def _by_replica(layout: Layout, times: StepTimes) -> Statistics:
    times, stages, starts = _runs(layout, Dimension.PP, times)
    replicas, owner = np.unique(split(stages, folded_axes(layout, Dimension.PP)).dp, return_inverse=True)
    columns = {}
    for base, flags in _SUMS.items():
        maxima = round3(np.maximum.reduceat(getattr(times, base.name), starts))
        key, label = f"Sum of Max {base.vendor_key}", f"Sum of Max {base.label}"
        indicator = Indicator(f"{base.name}_sum_of_max", key, label, flags)
        columns[indicator] = round3(np.bincount(owner, weights=maxima))
    return Statistics(replicas, columns)
