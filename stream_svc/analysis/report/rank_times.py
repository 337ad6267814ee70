"""Ranks' times for people: the table of ranks, one rank's history, and the vendor's view."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stream_svc.analysis.calls.calls import Calls
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.job.topology import JobTopology
from stream_svc.analysis.robust import mean, median, right_justified
from stream_svc.analysis.steps.comparison import RECENT, Comparison
from stream_svc.model.columns import Floats
from stream_svc.model.job import Group
from stream_svc.model.report import RankState, RankTable
from stream_svc.topology.parallel.drill_down import Times
from stream_svc.topology.parallel.step_statistics import StepTimes
from stream_svc.topology.parallel.view import vendor_view

HISTORY_STEPS = 128
VENDOR_VIEW_STEPS = 16
VENDOR_VIEW_ROWS = 1024


def rank_table(view: JobView, now_s: float, patience_s: float) -> RankTable:
    comparison = view.comparison
    grid, members = comparison.grid, list(view.members.values())
    rows = np.searchsorted(list(view.members), grid.ranks)

    def column(values: Floats, scale: float = 1e9) -> list[Any]:
        spread = np.full(len(members), np.nan)
        spread[rows] = values
        return _plain(spread / scale)

    own, span, device = (each[:, -RECENT:] for each in right_justified(grid.own, grid.span, grid.device))
    stages = np.where(
        comparison.peers.like >= 0, comparison.peers.like * comparison.peers.is_pipeline, np.nan
    )
    states: list[RankState] = [
        "exited"
        if member.progress.exit
        else "silent"
        if member.sender in view.silent_senders or now_s - member.heard_s > patience_s
        else "reporting"
        for member in members
    ]
    return RankTable(
        rank=list(view.members),
        node=[member.info.node for member in members],
        device=[member.info.device for member in members],
        stage=[None if stage is None else int(stage) for stage in column(stages, 1)],
        state=states,
        slowdown=column(comparison.slowdown, 1),
        device_seconds=column(median(device)),
        host_seconds=column(median(own - device)),
        own_seconds=column(median(own)),
        wait_seconds=column(median(span - own)),
    )


class RankHistory:
    """Step by step, for the page. It is read on the event loop, so it holds only what no longer changes."""

    def __init__(self, comparison: Comparison) -> None:
        grid = comparison.grid
        self._ranks, self._like, self._steps = grid.ranks, comparison.peers.like, grid.steps
        self._span, self._own, self._device = grid.span, grid.own, grid.device
        self._is_pipeline = comparison.peers.is_pipeline

    def of(self, rank: int) -> dict[str, Any] | None:
        rows = np.flatnonzero(self._ranks == rank)
        if not len(rows):
            return None
        columns = np.flatnonzero(np.isfinite(self._own[rows[0]]))[-HISTORY_STEPS:]
        is_alike = self._like == self._like[rows[0]]
        others = {"peers": np.flatnonzero(is_alike & (self._ranks != rank))}
        if self._is_pipeline:
            others["other_stages"] = np.flatnonzero(~is_alike & (self._like >= 0))

        def times(chosen: Any) -> dict[str, list[Any]]:
            span, own, device = (
                each[chosen][:, columns] / 1e9 for each in (self._span, self._own, self._device)
            )
            parts = {"device": device, "host": own - device, "own": own, "wait": span - own}
            return {f"{name}_seconds": _plain(median(values, axis=0)) for name, values in parts.items()}

        medians = {name: times(each[:: max(len(each) // 256, 1)]) for name, each in others.items()}
        return {"rank": rank, "steps": self._steps[columns].tolist(), **times(rows), **medians}


def vendor_view_of(view: JobView, topology: JobTopology, calls: Calls) -> dict[str, Any] | None:
    grid = view.comparison.grid
    if not len(grid.ranks):
        return None
    parts = right_justified(grid.own, grid.span, grid.device, grid.overlapped, grid.bubble, grid.preparing)
    own, span, device, overlapped, bubble, preparing = (
        mean(part[:, -VENDOR_VIEW_STEPS:]) / 1e3 for part in parts
    )
    overlapped, bubble = np.nan_to_num(overlapped), np.nan_to_num(bubble)
    steps = StepTimes(
        ranks=grid.ranks,
        computing=device,
        communication_not_overlapped=span - own,
        overlapped=overlapped,
        communication=span - own + overlapped,
        free=own - device,
        preparing=np.nan_to_num(preparing, nan=-1),
        excluding_receive=span - own - bubble,
        stage=span - bubble,
        bubble=bubble,
    ).rows(np.flatnonzero(np.isfinite(device)))
    by_role = _times_by_role(calls, topology.groups)
    return vendor_view(
        topology.resolution.reported_layout, steps if len(steps.ranks) else None, by_role, VENDOR_VIEW_ROWS
    )


def _times_by_role(calls: Calls, groups: Mapping[int, Group]) -> dict[str, Times]:
    """A rank's time in each of its groups, with all lanes of the group added up."""
    endpoints = calls.lanes.endpoints
    keys, group_of = np.unique(calls.lanes.lanes["group"][endpoints["lane"]], return_inverse=True)
    places, place_of = np.unique(group_of.astype(np.int64) << 32 | endpoints["rank"], return_inverse=True)
    microseconds = np.bincount(place_of, calls.recent_duration_ns(), len(places)) / 1e3
    roles = np.array([(groups[key].role or "") if key in groups else "" for key in keys.tolist()])[
        places >> 32
    ]
    return {
        str(role): Times(places[roles == role] & 0xFFFFFFFF, microseconds[roles == role])
        for role in np.unique(roles)[:32]
        if role
    }


def _plain(values: Floats) -> list[Any]:
    plain: list[Any] = np.round(values, 6).tolist()
    for place in np.flatnonzero(np.isnan(values)).tolist():
        plain[place] = None
    return plain
