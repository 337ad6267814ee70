"""What each suspect adds to its steps, and what that costs the job. A gap that delays nobody is a wait."""

from dataclasses import dataclass, replace

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.suspects import Suspect
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.robust import correlation, mean, median, median_of_others
from stream_svc.analysis.steps.replay import HOST, Schedule, without_hidden_waits
from stream_svc.model.columns import Floats, Ints


@dataclass(frozen=True)
class Delay:
    """In ns, for each step of the suspect's spell."""

    suspect: Suspect
    added: Floats  # by step and part
    usual: Floats  # its own time without that
    to_job: Floats  # while ranks that are far slower stay so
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
        replayed = zip(doubtful, *_replayed(view, replay.arrivals, doubtful), strict=True)
        doubtful = [
            each
            for each, *times in replayed
            if each.suspect.before or _is_at_fault(view, each, cards, *times)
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
    if suspect.signal != "host" or slowed.mean() >= references.least + references.noise:
        if "kernels" in signals or (suspect.signal == "replica" and "replica" in signals):
            # Few references understate a slow card, but only so far. All its kernels tell the size.
            in_all = np.nan_to_num((signals.get("replica") or signals["kernels"]).values[row, columns])
            size = (
                in_all.mean()
                if "replica" in signals
                else np.clip(in_all.mean(), slowed.mean(), 4 * slowed.mean())
            )
            slowed = in_all - in_all.mean() + size
        added[:, :HOST] = times[:, :HOST] * -np.expm1(-slowed[:, None])
    if (gaps := signals.get("host")) and (
        suspect.signal == "host" or median(gaps.values[row, columns]) >= gaps.least
    ):
        added[:, HOST] = np.nan_to_num(
            np.expm1(gaps.values[row, columns]) * comparison.peers_own[row, columns]
        )
    return added


def _replayed(view: JobView, schedule: Schedule, delays: list[Delay]) -> list[Floats]:
    """As `Schedule.with_each`, in a job without any of these delays. Columns end with the window."""
    rows = np.array([each.suspect.row for each in delays])
    base = view.stretch.replay.times[
        :, min(each.suspect.spell.columns[0] for each in delays) : view.end
    ].copy()
    extra = np.zeros(base[rows].shape)
    for index, each in enumerate(delays):
        extra[index, _places(view, each)] = each.added
    base[rows] -= extra
    return list(np.broadcast_arrays(*schedule.with_each(without_hidden_waits(base), rows, extra)))


def _places(view: JobView, delay: Delay) -> Ints:
    return delay.suspect.spell.columns - view.end


def _priced(view: JobView, delays: list[Delay]) -> list[Delay]:
    """Ranks that are about equally slow each get the whole cost, since mending one would gain nothing."""
    slowed, _, job = _replayed(view, view.stretch.replay.schedule, delays)
    alone = np.maximum(slowed - job, 0)
    priced = []
    for index, each in enumerate(delays):
        costs = alone[:, _places(view, each)]
        far_slower = costs[thresholds.ALIKE * costs.sum(axis=1) > costs[index].sum()]
        to_job = np.maximum(costs[index] - far_slower.max(axis=0, initial=0), 0)
        priced.append(replace(each, to_job=to_job, alone=costs[index]))
    return priced


def _is_at_fault(view: JobView, delay: Delay, cards: list[Delay], *replayed: Floats) -> bool:
    suspect, pipelines = delay.suspect, view.comparison.peers.pipelines
    mates = (card for card in cards if pipelines[card.suspect.row] == pipelines[suspect.row])
    if any(card.mean_ns >= thresholds.ALIKE * delay.mean_ns for card in mates):
        return False
    if suspect.is_brief and not _is_waited_for(view, delay):
        return False
    slowed, replica, job = (times[_places(view, delay)] for times in replayed)
    gaps, slack = slowed - replica, job - replica
    varies = len(gaps) > thresholds.MIN_STEPS and 2 * gaps.std() > slack.std()
    if varies and correlation(gaps, slack) > thresholds.WAIT_CORRELATION:
        return False
    if np.maximum(slowed - job, 0).sum() >= thresholds.MIN_DELAY_SHARE * gaps.sum():
        return True
    # A wait lasts until somebody else arrives. A gap that stays the same whoever is late is the rank's own.
    left_over = np.sqrt(np.mean((job - slowed) ** 2))
    return bool(left_over > 2 * gaps.std() + (1 - thresholds.ALIKE) * gaps.mean())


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
