"""`uneven_load`: like ranks have different amounts to do, so each step waits for one. No card is at fault."""

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.load import reason_for
from stream_svc.analysis.detectors.spell import Spell
from stream_svc.analysis.detectors.tracker import Course, Episode
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.robust import by_label, correlation, mean, over_peers
from stream_svc.analysis.steps.imbalance import Imbalance
from stream_svc.analysis.steps.peers import ALL_TO_ALL_MIX, is_usual
from stream_svc.analysis.steps.replay import HOST
from stream_svc.model.columns import Floats, Ints
from stream_svc.model.findings import Detail, Finding

WORK_KEY = "uneven_load/job"
# Work and pauses have different remedies, so each has its own finding: its id, and the cost that raises it.
_SORTS = {
    "load": (WORK_KEY, thresholds.UNEVEN_COST),
    "pauses": ("uneven_load/job/pauses", thresholds.PAUSES_COST),
}
_WORDS: dict[Detail | None, tuple[str, str]] = {
    "batches": ("some replicas get longer batches", "Balance batches by sequence length, or pack them."),
    "experts": ("some experts draw more tokens", "Balance the routing, or spread the popular experts out."),
    "context": (
        "later places in the context have more attention to compute",
        "Split sequences in a zigzag, so that each rank has early and late tokens.",
    ),
    "pauses": (
        "now one rank pauses and now another",
        "Collect garbage on all ranks at the same step, and check the data loaders.",
    ),
    None: ("some ranks have more to do", "Check the lengths of batches, the routing to experts, and pauses."),
}


def imbalance_of(view: JobView, found: list[Finding]) -> Imbalance | None:
    """Apart from the ranks that are or were slow. None where work cannot be told from waiting."""
    comparison = view.comparison
    if not view.end or not (comparison.has_kernels or comparison.sees_waits):
        return None
    blamed = np.isin(comparison.grid.ranks, [each.rank for finding in found for each in finding.culprits])
    return view.stretch.imbalance(sorted({*np.flatnonzero(blamed).tolist(), *view.formerly_slow}))


def detect(view: JobView, found: list[Finding]) -> list[Episode]:
    if (imbalance := imbalance_of(view, found)) is None:
        return [each for each in view.episodes.values() if each.finding.kind == "uneven_load"]
    episodes = []
    for sort, (key, least) in _SORTS.items():
        cost, before = (
            imbalance.lost_ns[sort] / np.maximum(view.stretch.replay.span, 1),
            view.episodes.get(key),
        )
        known = view.known_columns(key, cost)
        if before and before.course:
            spell = _followed(view, before.course, cost, known, least)
            if spell.has_news(view):
                episodes.append(_episode(view, spell, imbalance))
            elif not spell.is_over:
                episodes.append(before)
        elif _is_costly(view, imbalance, sort, cost, columns := known[-thresholds.RECENT_STEPS // 2 :]):
            episodes.append(_episode(view, Spell.since(view, sort, cost, columns), imbalance))
    return episodes


def _followed(view: JobView, course: Course, cost: Floats, known: Ints, least: float) -> Spell:
    """Load comes and goes with the data, so only a long calm ends it."""
    known = known[view.comparison.grid.steps[known] >= course.first_step]
    smoothed = 2 * thresholds.MIN_STEPS
    lately = np.convolve(np.append(cost[known], 0), np.ones(smoothed) / smoothed)[: len(known)]
    shows = np.minimum(cost[known], lately) >= least / 2
    lasted = (
        int(np.flatnonzero(shows | (view.comparison.grid.steps[known] <= course.last_step)).max(initial=-1))
        + 1
    )
    return Spell(course, cost, known[:lasted], -np.inf, len(known) - lasted >= 3 * smoothed)


def _is_costly(view: JobView, imbalance: Imbalance, sort: str, cost: Floats, columns: Ints) -> bool:
    lost_ns = imbalance.lost_ns[sort][columns]
    if len(columns) < thresholds.UNEVEN_STEPS or lost_ns.sum() < thresholds.MIN_EVIDENCE_NS:
        return False
    # A running job gets many looks, so its steps must agree the more.
    error = cost[columns].std() / np.sqrt(len(columns)) * (1.2 if view.is_over else 2)
    if cost[columns].mean() - error < _SORTS[sort][1]:
        return False
    excess = getattr(imbalance, sort)[:, columns]
    is_top = excess >= excess.max(axis=0) / 2
    row = int(np.argmax(is_top @ lost_ns))
    if is_top[row] @ lost_ns < 0.8 * lost_ns.sum():
        return True
    # One rank that is behind nearly all of it may yet be named, unless it is known to have more to do.
    high, references = columns[is_top[row]], view.comparison.signals["references"]
    in_all = np.log1p(excess[row, is_top[row]].sum() / max(view.stretch.replay.usual[row, high].sum(), 1))
    is_explained = mean(references.values[row, high]) < min(references.least, in_all / 2)
    return sort == "load" and bool(is_explained or reason_for(view, row, high, "references") == "load")


def _episode(view: JobView, spell: Spell, imbalance: Imbalance) -> Episode:
    comparison, columns, sort = view.comparison, spell.columns, spell.course.signal
    extra = getattr(imbalance, sort)[:, columns]
    slowest = extra.argmax(axis=0)
    excess = extra.max(axis=0) / np.maximum(view.stretch.replay.usual[slowest, columns].sum(axis=1), 1)
    alone_ns = imbalance.mended_lost_ns[sort][columns] if sort == "pauses" else None
    outcome = spell.settle(view, excess, imbalance.lost_ns[sort][columns], view.usual_rows, alone_ns)
    detail = "pauses" if sort == "pauses" else _detail(view, imbalance.load[:, spell.recent], spell.recent)
    what, action = _WORDS[detail]
    rows, times = np.unique(slowest, return_counts=True)
    finding = Finding(
        id=_SORTS[sort][0],
        kind="uneven_load",
        subject="job",
        culprits=[],
        detail=detail,
        confidence="high",
        summary=f"The load is uneven: {what}. The slowest rank of a step takes {outcome.excess:.0%} longer "
        f"than the mean{cost_clause(outcome.lost_ratio)}.",
        action=f"{action} Replacing a card will not help.",
        evidence={
            "excess": outcome.excess,
            "steps": outcome.course.steps,
            "replicas": len(np.unique(comparison.peers.pipelines)),
            "replicas_ever_slowest": len(np.unique(comparison.peers.pipelines[rows])),
            "most_often_slowest": comparison.grid.ranks[rows[np.argsort(-times, kind="stable")[:4]]].tolist(),
        },
    )
    return Episode(outcome.stamp(finding), outcome.course)


def _detail(view: JobView, load: Floats, columns: Ints) -> Detail | None:
    """Who shares an excess tells where it comes from."""
    comparison = view.comparison
    grid, peers = comparison.grid, comparison.peers
    if peers.context.any() and correlation(by_label(load, peers.context, mean)[peers.context], load) > 0.7:
        return "context"
    work, received = (over_peers(each[:, columns], peers.like) for each in (grid.work, grid.received_bytes))
    if correlation(work, load) > 0.7:
        return "batches"
    if is_usual(grid, ALL_TO_ALL_MIX):
        if (np.abs(received) > 1e-3).any():
            return "experts" if correlation(received, load) > 0.7 else "batches"
        # Batches that grow lengthen nearly all kernels, and experts only their own.
        if "kernels" not in comparison.signals:
            # Routing drifts slowly, and what one expert gains the others lose. Batches each come by chance.
            changes = np.diff(view.stretch.replay.times[:, columns, :HOST].sum(axis=2), axis=1)
            is_conserved = 2 * np.mean(changes.sum(axis=0) ** 2) < np.mean((changes**2).sum(axis=0))
            if is_conserved or np.mean(np.diff(load, axis=1) ** 2) < np.mean(load**2):
                return "experts"
    return "batches" if comparison.has_kernels else None
