"""`slow_link`: groups whose calls take too long even for the member that came last, and so never waited."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis.detectors.link_places import Places, slow_links
from stream_svc.analysis.detectors.tracker import Course, Episode
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import listed
from stream_svc.analysis.robust import mean, median, median_of_others, quantile, right_justified
from stream_svc.analysis.steps.comparison import recent
from stream_svc.analysis.thresholds import LINK_BYTES, LINK_CLEAR_RATIO, LINK_COST, LINK_JITTERS, LINK_RATIO
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask
from stream_svc.model.findings import Finding, timestamp
from stream_svc.model.ops import OP_BY_NUMBER, Op

PERIODS = 4
MIN_PAST_PERIODS = 3
MAX_FINDINGS = 32
_KINDS_HELD = 8


@dataclass(frozen=True)
class _Kinds:
    """A row for each lane, op and size of call."""

    key: Ints
    lane: Ints
    op: Ints
    usual: Floats  # cost
    by_like_groups: Mask  # rather than by its past
    ratio: Floats
    lost: Floats
    slow: Mask


def detect(view: JobView, _found: list[Finding]) -> list[Episode]:
    if view.uses_host_clock:
        return []
    # An aggregator that has just started has too few calls to say that a link has recovered.
    if np.isfinite(view.transfers.cost).sum(axis=1).max(initial=0) < PERIODS:
        return [each for each in view.episodes.values() if each.finding.kind == "slow_link"]
    places = Places(view)
    kinds = _compare(view, places)
    slow = np.flatnonzero(kinds.slow)
    by_group: dict[int, list[int]] = defaultdict(list)
    for row in slow[np.argsort(-kinds.lost[slow])].tolist():
        by_group[int(view.lanes["group"][kinds.lane[row]])].append(row)
    worst = [(key, rows) for key, rows in by_group.items() if key in view.groups][:MAX_FINDINGS]
    if not worst:
        return []
    # Only calls that move much data would have shown a slow link, so only they clear a node.
    sound = kinds.lane[(kinds.ratio < LINK_CLEAR_RATIO) & (view.transfers.size_step >= 40)]
    suspicion = places.suspicion(kinds.lane[slow], sound)
    links = slow_links(view, LINK_CLEAR_RATIO)
    return [
        _episode(view, key, kinds, rows, places.narrowed(kinds.lane[rows[0]], suspicion), links)
        for key, rows in worst
    ]


def _compare(view: JobView, places: Places) -> _Kinds:
    transfers = view.transfers
    cost, time_ns = right_justified(transfers.cost, transfers.time_ns)
    enough = np.isfinite(cost[:, -PERIODS])
    level = np.where(enough, median(cost[:, -PERIODS:]), np.nan)
    others = median_of_others(level[:, None], _like_kinds(view, places))[:, 0]
    earlier = cost[:, : -PERIODS - 1]
    past = np.where(np.isfinite(earlier).sum(axis=1) >= MIN_PAST_PERIODS, quantile(earlier, 0.4), np.nan)

    keys = transfers.lane << 16 | transfers.op << 8 | transfers.size_step
    held = np.full(len(keys), np.nan)
    for episode in view.episodes.values():
        if episode.finding.kind == "slow_link":
            for key, usual in episode.baseline.items():
                held[keys == int(key)] = usual
    usual = np.fmin(np.fmin(others, past), held)
    ratio = np.where(enough, quantile(cost[:, -PERIODS:], 0.25) / usual, np.nan)
    lost = mean(time_ns[:, -PERIODS:]) * (1 - 1 / ratio) / transfers.period_ns
    jitter = median(np.abs(np.diff(np.log(cost), axis=1)))
    is_new = (ratio >= np.fmax(LINK_RATIO, np.exp(LINK_JITTERS * jitter))) & (lost >= LINK_COST)
    is_new &= (transfers.size_step == 0) | (transfers.size_step >= 2 * np.log2(LINK_BYTES))
    slow = is_new | (enough & (recent(cost, 3) >= LINK_CLEAR_RATIO * held))
    return _Kinds(keys, transfers.lane, transfers.op, usual, others <= 1.1 * usual, ratio, lost, slow)


def _like_kinds(view: JobView, places: Places) -> Ints:
    """Calls compare when their op and size are the same, and their groups of the same shape."""
    transfers = view.transfers
    shapes = places.shapes()[transfers.lane]
    ops = np.where(transfers.op == Op.RECEIVE, Op.SEND, transfers.op)
    return np.where(
        (shapes >= 0) & (transfers.size_step > 0), shapes << 16 | ops << 8 | transfers.size_step, UNKNOWN
    )


def _episode(
    view: JobView, key: int, kinds: _Kinds, rows: list[int], nodes: list[str], links: list[dict[str, Any]]
) -> Episode:
    group, worst = view.groups[key], rows[0]
    op = OP_BY_NUMBER[kinds.op[worst]].label
    baseline = "like groups" if kinds.by_like_groups[worst] else "its own past"
    lost_ratio = round(float(max(min(kinds.lost[rows].sum(), _exposed_share(view, group.ranks)), 0)), 4)
    ranks = set(group.ranks)
    links = [link for link in links if {link["source"], link["target"]} <= ranks][:8]
    place = f" on {listed(nodes)}" if nodes else ""
    if links:
        place += "; the slowest link is {link} from rank {source} to {target}".format_map(links[0])
    role = f"{group.role} group" if group.role else "group"
    before, step_ns = view.episodes.get(f"slow_link/{group.label}"), view.step_ns or 0
    # Finished files have one window, so a group that stands out from its like has done so all along.
    slow_steps = PERIODS if view.is_live or not kinds.by_like_groups[worst] else view.steps_seen
    first = max(view.steps_seen - slow_steps, 0)
    course = (before and before.course) or Course(signal="transfer", first_step=first, last_step=first)
    lost_ns = course.lost_ns + lost_ratio * step_ns * max(view.steps_seen - course.last_step, 0)
    finding = Finding(
        id=f"slow_link/{group.label}",
        kind="slow_link",
        subject=group.label,
        group=group.label,
        culprits=[],
        confidence="high",
        since=timestamp(view.comparison.grid.end_ns.max(initial=0) - (view.steps_seen - first) * step_ns),
        lost_ratio=lost_ratio,
        lost_seconds=round(lost_ns / 1e9, 6),
        summary=f"In {role} {group.label}, {op} takes {kinds.ratio[worst]:.1f} times as long as "
        f"in {baseline}, without any waiting{place}{cost_clause(lost_ratio)}.",
        action="Check the ports, cables and switches between these ranks (hccn_tool -link, -stat), "
        "and for other traffic.",
        evidence={
            "op": op,
            "ratio": round(float(kinds.ratio[worst]), 2),
            "compared_with": baseline,
            "nodes": nodes[:16],
            "ranks": list(group.ranks[:64]),
            "links": links,
        },
    )
    usual = {str(kinds.key[row]): float(kinds.usual[row]) for row in rows[:_KINDS_HELD]}
    return Episode(finding, replace(course, last_step=view.steps_seen, lost_ns=lost_ns), usual)


def _exposed_share(view: JobView, ranks: tuple[int, ...]) -> float:
    """Of a step, what its least idle member spends in calls. What kernels overlap costs nothing."""
    grid = view.comparison.grid
    rows = np.flatnonzero(np.isin(grid.ranks, ranks))
    if not len(rows) or not view.comparison.sees_waits:
        return 1.0
    return float(np.fmin.reduce(recent(1 - grid.own[rows] / np.maximum(grid.span[rows], 1)), initial=1))
