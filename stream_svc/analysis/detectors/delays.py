"""What each suspect adds to its steps, and what that costs the job. A gap that delays nobody is a wait."""

from dataclasses import dataclass, replace

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.suspects import Suspect
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import mean, median, median_of_others
from stream_svc.analysis.steps.replay import HOST, without_hidden_waits
from stream_svc.model.columns import Floats, Ints, Mask


@dataclass(frozen=True)
class Delay:
    """In ns, for each step of the suspect's spell."""

    suspect: Suspect
    added: Floats  # by step and part
    usual: Floats  # its own time without that
    to_job: Floats  # what mending it would win back
    alone: Floats  # were it the only slow rank

    @property
    def is_in_host(self) -> bool:
        return bool(2 * self.added[:, HOST].sum() > self.added.sum())

    @property
    def mean_ns(self) -> float:
        return float(self.added.sum() / len(self.added))


def delays_of(view: JobView, suspects: list[Suspect]) -> list[Delay]:
    """Without the new suspects that only wait."""
    replay, delays = view.stretch.replay, []
    for suspect in suspects:
        added = _added(view, suspect)
        usual = (replay.times[suspect.row, suspect.spell.columns] - added).sum(axis=1)
        if suspect.before or added.sum() >= thresholds.MIN_EVIDENCE_NS:
            delays.append(Delay(suspect, added, usual, usual * 0, usual * 0))
    # Long kernels are never a wait. Anything else can be one that nothing recorded.
    cards = [each for each in delays if view.comparison.has_kernels and not each.is_in_host]
    doubtful = [each for each in delays if not view.comparison.has_kernels or each.is_in_host]
    if any(not each.suspect.before for each in doubtful):
        holds_up = zip(doubtful, _hold_the_job_up(view, doubtful), strict=True)
        doubtful = [
            each
            for each, is_so in holds_up
            if each.suspect.before or (is_so and not _only_waits(view, each, cards))
        ]
    return _priced(view, cards + doubtful) if cards or doubtful else []


def _added(view: JobView, suspect: Suspect) -> Floats:
    comparison, row, columns = view.comparison, suspect.row, suspect.spell.columns
    times, signals = view.stretch.replay.times[row, columns], comparison.signals
    if suspect.signal == "past":
        early = median(view.stretch.replay.times[row, : max(columns[0], 1)], axis=0)
        grown = np.maximum(times.mean(axis=0) - early, 0) + 1e-6 * times.mean(axis=0)
        return np.outer(times.sum(axis=1) * -np.expm1(-suspect.spell.values[columns]), grown / grown.sum())
    added, references = np.zeros(times.shape), signals["references"]
    slowed = np.nan_to_num(references.values[row, columns])
    if suspect.signal != "host":
        if suspect.signal == "replica" or "kernels" in signals:
            # Few references understate a slow card, but only so far. All its kernels tell the size.
            in_all = np.nan_to_num((signals.get("replica") or signals["kernels"]).values[row, columns])
            size = np.clip(
                in_all.mean(), slowed.mean(), np.inf if "replica" in signals else 4 * slowed.mean()
            )
            slowed = in_all - in_all.mean() + size
        added[:, :HOST] = times[:, :HOST] * -np.expm1(-slowed[:, None])
    if (gaps := signals.get("host")) and (
        suspect.signal == "host" or median(gaps.values[row, columns]) >= gaps.least
    ):
        added[:, HOST] = _longer_gaps(view, row, columns)
    return added


def _longer_gaps(view: JobView, row: int, columns: Ints) -> Floats:
    comparison = view.comparison
    excess = np.expm1(comparison.signals["host"].values[row, columns])
    gaps: Floats = np.nan_to_num(excess * comparison.peers_own[row, columns])
    return gaps


def _extra(view: JobView, delays: list[Delay], steps: int) -> Floats:
    """What each adds, by delay, step and part, in the window's last `steps`."""
    extra = np.zeros((len(delays), steps, HOST + 1))
    for index, each in enumerate(delays):
        places = each.suspect.spell.columns - view.end
        extra[index, places[places >= -steps]] = each.added[places >= -steps]
    return extra


def _without(view: JobView, delays: list[Delay], extra: Floats) -> tuple[Floats, Ints]:
    """The times of a job with none of these delays, and their rows."""
    rows = np.array([each.suspect.row for each in delays])
    base = view.stretch.replay.times[:, view.end - extra.shape[1] : view.end].copy()
    base[rows] -= extra
    return without_hidden_waits(base), rows


def _priced(view: JobView, delays: list[Delay]) -> list[Delay]:
    """The slowest ranks are taken out together, since mending one of several alike would gain nothing."""
    replay = view.stretch.replay
    extra = _extra(view, delays, view.end - min(each.suspect.spell.columns[0] for each in delays))
    base, rows = _without(view, delays, extra)

    base = replay.schedule.with_mates_pauses(base)
    as_found = base.copy()
    as_found[rows] += extra
    window = slice(view.end - extra.shape[1], view.end)
    schedule = replay.schedule_of(as_found, window)
    slowed, _, job = schedule.with_each(base, rows, extra)
    alone = np.maximum(slowed - job, 0)
    if view.comparison.peers.is_pipeline and extra[..., HOST].any():
        # The replay spreads a gap over all micro-batches. One long gap passes through the pipeline whole.
        finish = view.comparison.own[:, window] + view.comparison.grid.bubble[:, window]
        alone = np.maximum(alone, np.minimum(schedule.leads(finish, rows), extra[..., HOST]))
    excess = np.array([each.mean_ns / max(each.usual.mean(), 1) for each in delays])
    is_slowest = excess + thresholds.HEALTHY_SPREAD >= thresholds.ALIKE * excess.max()
    slowest, others = (alone[some].max(axis=0, initial=0) for some in (is_slowest, ~is_slowest))
    to_job = np.maximum(alone - np.where(is_slowest[:, None], others, slowest), 0)
    places = (each.suspect.spell.columns - view.end for each in delays)
    return [
        replace(each, to_job=to_job[index, columns], alone=alone[index, columns])
        for index, (each, columns) in enumerate(zip(delays, places, strict=True))
    ]


def _hold_the_job_up(view: JobView, delays: list[Delay]) -> Mask:
    """A wait ends when somebody else arrives: it delays nobody, and its length follows theirs.

    All of a rank's recent gaps count, since a few steps of a wait can look like anything.
    """
    replay, first = view.stretch.replay, min(each.suspect.spell.recent[0] for each in delays)
    columns = np.arange(min(max(view.end - thresholds.RECENT_STEPS, 0), first), view.end)
    extra = _extra(view, delays, len(columns))
    in_spell = extra.any(axis=-1)
    for index, each in enumerate(delays):
        if each.suspect.signal == "host" and not each.suspect.is_brief:
            extra[index, :, HOST] = _longer_gaps(view, each.suspect.row, columns)
    slowed, replica, job = replay.arrivals.with_each(*_without(view, delays, extra), extra)
    gaps = extra.sum(axis=-1)
    gaps[gaps < np.array([each.mean_ns / 10 for each in delays])[:, None]] = np.nan
    # A lighter stage passes on only the part that lengthens the filling of its pipeline.
    could_delay = np.maximum(
        slowed - replica, gaps * (replay.fill if view.comparison.peers.is_pipeline else 1)
    )
    delayed = slowed - job
    if view.comparison.peers.experts > 1 and (operators := view.comparison.operators):
        # Replicas that meet at their experts wait in turn, so even the busiest can have time to spare.
        spare = np.array([operators.time_to_spare(each.suspect.row, columns) for each in delays])
        delayed = np.minimum(delayed, gaps - spare)
    # In most steps, lately and in the spell itself: a rank that waits also has its ordinary pauses.
    shares = delayed / np.maximum(could_delay, 1)
    delays_it = (
        np.fmin(median(shares), median(np.where(in_spell, shares, np.nan))) >= thresholds.MIN_DELAY_SHARE
    )
    # A gap that stays the same whoever is late, and leaves time to spare, is the rank's own as well.
    usual = median(gaps)
    steady = thresholds.STEADY_GAP if view.comparison.has_kernels else thresholds.STEADY_OWN_EXCESS
    is_steady = median(np.abs(gaps - usual[:, None])) <= steady * usual
    is_steady &= np.isfinite(gaps).sum(axis=1) >= 2 * thresholds.MIN_STEPS
    found: Mask = delays_it | (
        is_steady & (mean(np.abs(job - slowed) + 0 * gaps) > 2 * thresholds.STEADY_GAP * usual)
    )
    return found


def _only_waits(view: JobView, delay: Delay, cards: list[Delay]) -> bool:
    pipelines = view.comparison.peers.pipelines
    mates = (card for card in cards if pipelines[card.suspect.row] == pipelines[delay.suspect.row])
    if any(card.mean_ns >= thresholds.ALIKE * delay.mean_ns for card in mates):
        return True
    return delay.suspect.is_brief and not _is_waited_for(view, delay)


def _is_waited_for(view: JobView, delay: Delay) -> bool:
    """In a short profile, a rank may only have begun it earlier than the others, or be one of the waiters."""
    comparison, row, columns = view.comparison, delay.suspect.row, delay.suspect.spell.columns
    if view.share_of_last_arrivals()[row] > 0.5:
        return True
    waited, for_it = view.waited_ns, view.waited_for_ns(int(comparison.grid.ranks[row]))
    if waited is not None and 10 * for_it < delay.mean_ns < waited.max():
        return False
    waits = (comparison.grid.span - comparison.grid.own)[:, columns]
    saved = median_of_others(waits, comparison.peers.like)[row] - waits[row]
    return bool(mean(saved) >= delay.mean_ns / 2)
