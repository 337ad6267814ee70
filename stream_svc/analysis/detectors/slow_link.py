"""`slow_link`: groups whose calls take too long even for the member that came last, and so never waited."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_svc.analysis.detectors.link_places import Places, slow_links
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import listed
from stream_svc.analysis.robust import mean, median, median_of_others, quantile, right_justified
from stream_svc.analysis.steps.comparison import recent
from stream_svc.model.columns import UNKNOWN, Floats, Ints, Mask
from stream_svc.model.findings import Finding
from stream_svc.model.ops import OP_BY_NUMBER, Op

# Transfer time over that of like groups or the group's own past, to raise the finding and to end it.
MIN_RATIO = 1.4
CLEAR_RATIO = 1.2
# A slowdown must also be this many times the usual change from one period to the next.
MIN_JITTERS = 4
# The share of a step. Small calls jitter by more than the ratio, and matter to nobody.
MIN_LOST = 0.005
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


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    if view.uses_host_clock or not len(view.transfers.lane):
        return []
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
    sound = kinds.lane[(kinds.ratio < CLEAR_RATIO) & (view.transfers.size_step >= 40)]
    suspicion = places.suspicion(kinds.lane[slow], sound)
    links = slow_links(view, CLEAR_RATIO)
    return [
        _finding(view, key, kinds, rows, places.narrowed(kinds.lane[rows[0]], suspicion), links)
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
    for finding in view.previous.values():
        for key, usual in finding.evidence.get("_usual", ()):
            held[keys == key] = usual
    usual = np.fmin(np.fmin(others, past), held)
    ratio = np.where(enough, quantile(cost[:, -PERIODS:], 0.25) / usual, np.nan)
    lost = mean(time_ns[:, -PERIODS:]) * (1 - 1 / ratio) / transfers.period_ns
    jitter = median(np.abs(np.diff(np.log(cost), axis=1)))
    is_new = (ratio >= np.fmax(MIN_RATIO, np.exp(MIN_JITTERS * jitter))) & (lost >= MIN_LOST)
    slow = is_new | (enough & (recent(cost, 3) >= CLEAR_RATIO * held))
    return _Kinds(keys, transfers.lane, transfers.op, usual, others <= 1.1 * usual, ratio, lost, slow)


def _like_kinds(view: JobView, places: Places) -> Ints:
    """Calls compare when their op and size are the same, and their groups of the same shape."""
    transfers = view.transfers
    shapes = places.shapes()[transfers.lane]
    ops = np.where(transfers.op == Op.RECEIVE, Op.SEND, transfers.op)
    return np.where(
        (shapes >= 0) & (transfers.size_step > 0), shapes << 16 | ops << 8 | transfers.size_step, UNKNOWN
    )


def _finding(
    view: JobView, key: int, kinds: _Kinds, rows: list[int], nodes: list[str], links: list[dict[str, Any]]
) -> Finding:
    group, worst = view.groups[key], rows[0]
    op = OP_BY_NUMBER[kinds.op[worst]].label
    baseline = "like groups" if kinds.by_like_groups[worst] else "its own past"
    lost_ratio = round(float(np.clip(kinds.lost[rows].sum(), 0, 1)), 4)
    ranks = set(group.ranks)
    links = [link for link in links if {link["source"], link["target"]} <= ranks][:8]
    place = f" on {listed(nodes)}" if nodes else ""
    if links:
        place += "; the slowest link is {link} from rank {source} to {target}".format_map(links[0])
    role = f"{group.role} group" if group.role else "group"
    return Finding(
        id=f"slow_link/{group.label}",
        kind="slow_link",
        subject=group.label,
        group=group.label,
        culprits=[],
        confidence="high",
        lost_ratio=lost_ratio,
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
            "_usual": [(int(kinds.key[row]), float(kinds.usual[row])) for row in rows[:_KINDS_HELD]],
        },
    )
