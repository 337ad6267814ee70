"""Finds the ranks that are slower at the same work: than their peers, or else than they were."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.load import reason_for
from stream_svc.analysis.detectors.spell import Spell
from stream_svc.analysis.detectors.tracker import Course, Episode
from stream_svc.analysis.detectors.uneven_load import WORK_KEY
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import mean, median, quantile
from stream_svc.analysis.steps.series import MAX_SUSPECTS
from stream_svc.model.columns import Ints, Mask


@dataclass(frozen=True)
class Suspect:
    row: int
    spell: Spell
    before: Episode | None = None
    may_be_load: bool = False
    is_brief: bool = False  # in a profile that is too short to show that it lasts
    baseline: dict[str, float] = field(default_factory=dict)

    @property
    def signal(self) -> str:
        return self.spell.course.signal


def key_of(view: JobView, row: int) -> str:
    return f"slow_rank/{view.comparison.grid.ranks[row]}"


def followed(view: JobView, episode: Episode, course: Course) -> Suspect | None:
    """None while nothing is heard of the rank, which is then not known to have recovered."""
    comparison = view.comparison
    rows = np.flatnonzero(comparison.grid.ranks == episode.finding.culprits[0].rank)
    if not len(rows):
        return None
    if course.signal == "past":
        _, common, series = comparison.past
        values = np.log(comparison.load_free[rows[0]] / episode.baseline["own_ns"]) - common
    else:
        # A signal is worked out only while it tells more than the references do.
        course = course if course.signal in comparison.signals else replace(course, signal="references")
        series = comparison.signals[course.signal]
        values = series.values[rows[0]]
    spell = Spell.follow(view, course, values, series.noise)
    return Suspect(
        int(rows[0]), spell, episode, bool(episode.baseline.get("may_be_load")), baseline=episode.baseline
    )


def new_suspects(view: JobView, held: list[int]) -> list[Suspect]:
    """`held` is the ranks that already have an episode."""
    firsts = _first_columns(view, held)
    suspects: dict[int, Suspect] = {}
    for find in (_beside_peers, _beside_past, _in_short_profile):
        for suspect in find(view, firsts):
            if len(suspects) + len(held) >= MAX_SUSPECTS:
                break
            suspects[suspect.row], firsts[suspect.row] = suspect, view.end
    return list(suspects.values())


def _first_columns(view: JobView, held: list[int]) -> Ints:
    """By row: where the steps begin that no episode has."""
    grid = view.comparison.grid
    firsts = np.zeros(len(grid.ranks), np.int64)
    for row, last_step in view.formerly_slow.items():
        firsts[row] = np.searchsorted(grid.steps, last_step, "right")
    firsts[np.isin(grid.ranks, held)] = view.end
    return firsts


def with_long_gaps(view: JobView) -> list[int]:
    """The ranks whose gaps are far longer than their peers', be it a fault or a wait."""
    if not (series := view.comparison.signals.get("host")):
        return []
    # With no more steps to come, a hint is all that there will be.
    chance, firsts = view.chance * (view.steps_seen if view.is_over else 1), _first_columns(view, [])
    found = series.steady(view.end, firsts, chance) | series.bursting(view.end, firsts, chance, 1)
    recent = dict(zip(found, series.recent(view.end, firsts, rows=np.array([*found], int)), strict=True))
    rows = [row for row, steps in found.items() if mean(recent[row][-steps:]) >= thresholds.BURST_EXCESS]
    return sorted(view.comparison.grid.ranks[rows].tolist())


def _beside_peers(view: JobView, firsts: Ints) -> Iterator[Suspect]:
    comparison = view.comparison
    for signal, series in comparison.signals.items():
        # Pauses and long batches come in bursts on sound ranks too. Longer references do not.
        doubt = 0.3 if comparison.operators and signal == "references" else 2
        found = series.steady(view.end, firsts, view.chance, is_last=view.is_over) | series.bursting(
            view.end, firsts, view.chance, doubt
        )
        for row, steps in found.items():
            spell = Spell.begin(view, key_of(view, row), signal, series.values[row], steps)
            if mean(spell.values[spell.columns]) < series.least:
                continue
            # A fast mate must not make this rank a suspect.
            if signal == "replica" and not _is_above_peers(view, row, spell):
                continue
            if suspect := _unless_load(view, row, spell):
                yield suspect


def _is_above_peers(view: JobView, row: int, spell: Spell) -> bool:
    signals = view.comparison.signals
    series = signals.get("kernels", signals["references"])
    return bool(mean(series.values[row, spell.high]) >= spell.height / 2 - series.noise)


def _unless_load(view: JobView, row: int, spell: Spell, *, is_brief: bool = False) -> Suspect | None:
    signal = spell.course.signal
    reason = "rank" if signal == "host" else reason_for(view, row, spell.high, signal)
    if reason == "load":
        return None
    may_be_load = reason == "either"
    return Suspect(row, spell, None, may_be_load, is_brief, {"may_be_load": 1.0} if may_be_load else {})


def _beside_past(view: JobView, firsts: Ints) -> Iterator[Suspect]:
    """For ranks that have no peers, or most of whose peers slowed too. Else peers judge better."""
    # Work that differs between peers also differs from the past.
    if view.comparison.has_uneven_work or WORK_KEY in view.episodes:
        return
    usual, _, series = view.comparison.past
    found = series.steady(view.end, firsts, view.chance)
    if not found:
        return
    growth, like = median(series.recent(view.end, steps=thresholds.MIN_STEPS)), view.comparison.peers.like
    slowed = growth >= series.least / 2
    for row, steps in found.items():
        stage = like == like[row]
        # No fault makes a peer faster, so then it is the work that has changed.
        if (growth[stage] < -series.least).any():
            continue
        if like[row] >= 0 and 2 * slowed[stage].sum() > stage.sum() and not _is_stage(view, row, slowed):
            spell = Spell.begin(view, key_of(view, row), "past", series.values[row], steps)
            yield Suspect(row, spell, baseline={"own_ns": float(usual[row])})


def _is_stage(view: JobView, row: int, slowed: Mask) -> bool:
    """A stage that slowed as a whole has more to do, unless one node slowed as more layers would not."""
    comparison = view.comparison
    like, nodes = comparison.peers.like, view.node_numbers[comparison.grid.ranks]
    stage, node = like == like[row], nodes == nodes[row]
    if not comparison.peers.is_pipeline or stage.sum() == 1 or not slowed[stage].all():
        return False
    is_node = nodes[row] >= 0 and slowed[node].all() and node[stage].all()
    busy = comparison.busy[row, : view.end]
    only_gaps = comparison.has_kernels and median(busy[-thresholds.MIN_STEPS :]) < 1.05 * quantile(busy, 0.1)
    return not (is_node and (only_gaps or np.ptp(like[node])))


def _in_short_profile(view: JobView, firsts: Ints) -> Iterator[Suspect]:
    """Too few steps can show no persistence, so the excess must be large, or the rank the last to arrive."""
    comparison = view.comparison
    grid, kernels = comparison.grid, comparison.signals["references"]
    # One rank that has few steps in a long recording is no reason to lower the bar.
    if not view.is_over or np.median(np.isfinite(grid.own).sum(axis=1)) > thresholds.SHORT_STEPS:
        return
    in_kernels = comparison.busy * -np.expm1(-kernels.values)
    in_gaps = np.full(in_kernels.shape, np.nan)
    if "host" in comparison.signals:
        in_gaps = np.expm1(comparison.signals["host"].values) * comparison.peers_own
    excess = np.where(np.isnan(in_gaps), in_kernels, np.nan_to_num(in_kernels) + in_gaps)
    excess /= np.fmax(np.fmin.reduce(np.fmin(comparison.peers_own, grid.own), axis=1), 1)[:, None]
    # The profiler's own start and stop can make a step several times as long, and uneven.
    spans = np.where(np.isfinite(excess), grid.span, np.nan)
    excess[spans > thresholds.INTERRUPTED * np.fmin.reduce(spans, axis=1)[:, None]] = np.nan
    steps, level = np.isfinite(excess).sum(axis=1), median(excess)
    by_step = 1.05 * float(median(np.abs(np.diff(excess, axis=1)).ravel()))
    by_rank = 1.48 * float(median(np.abs(excess).ravel())) if len(excess) > 3 else by_step
    size = level * np.sqrt(steps)
    stands_out = (view.share_of_last_arrivals() > 0.5) | ((size >= 5 * by_rank) & (len(grid.steps) > 1))
    is_large = level >= np.where(stands_out, thresholds.SHORT_EXCESS_WHEN_LAST, thresholds.SHORT_EXCESS)
    is_large &= (quantile(excess, 0.2) > level / 3) & ~(size < 3.5 * by_step)
    for row in np.flatnonzero(is_large & (firsts == 0)).tolist():
        signal = "host" if np.nansum(in_gaps[row]) > max(np.nansum(in_kernels[row]), 0) else "references"
        columns, values = np.flatnonzero(np.isfinite(excess[row])), comparison.signals[signal].values[row]
        if suspect := _unless_load(
            view, row, Spell.since(view, signal, np.nan_to_num(values), columns), is_brief=True
        ):
            yield suspect
