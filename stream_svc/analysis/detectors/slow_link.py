"""`slow_link`: groups whose calls take too long even for the member that came last, and so never waited."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from stream_svc.analysis.calls.transfer_history import RecentTransfers, TransferHistory
from stream_svc.analysis.detectors.link_costs import LinkCosts
from stream_svc.analysis.detectors.link_places import Places, slow_links
from stream_svc.analysis.detectors.tracker import Course, Episode, FindingTracker
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import listed
from stream_svc.analysis.robust import mean, median, median_of_others, quantile
from stream_svc.analysis.thresholds import (
    LINK_BYTES,
    LINK_CLEAR_RATIO,
    LINK_COST,
    LINK_JITTERS,
    LINK_RATIO,
    UNSIZED_LINK_COST,
)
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

    transfers: RecentTransfers
    key: Ints
    usual: Floats  # cost
    by_like_groups: Mask  # rather than by its past
    ratio: Floats
    lost: Floats  # as a share of the time, if nothing hid it
    slow: Mask
    has_recovered: Mask  # since an open episode found it slow
    spell: Mask  # by period too: the latest slow ones in a row


@dataclass(frozen=True)
class _Cost:
    ratio: float  # of the group's worst kind of call, in its spell
    lost_ratio: float
    delay_ns: float  # of a step
    steps: Floats  # that each period of the spell holds


def detect(view: JobView, _found: list[Finding]) -> list[Episode]:
    return [] if view.uses_host_clock else _judge(view, view.transfers, Places(view))


def judge_past(view: JobView, history: TransferHistory, tracker: FindingTracker) -> None:
    """Of finished files, so that a link that was slow only for a while has its episode."""
    places = None
    for transfers in () if view.uses_host_clock else history.past(PERIODS // 2):
        places = places or Places(view)
        tracker.update(_judge(view, transfers, places), int(transfers.end_ns.max()), ("slow_link",))


def _judge(view: JobView, transfers: RecentTransfers, places: Places) -> list[Episode]:
    held = [each for each in view.episodes.values() if each.finding.kind == "slow_link"]
    # An aggregator that has just started has too few calls to say that a link has recovered.
    if not np.isfinite(transfers.cost[:, -PERIODS]).any():
        return held
    kinds = _compare(transfers, places, held)
    shown = np.flatnonzero((kinds.slow | kinds.has_recovered) & kinds.spell.any(axis=1))
    shown = shown[np.lexsort((-kinds.lost[shown], ~kinds.slow[shown]))]
    by_group: dict[int, list[int]] = defaultdict(list)
    for row, key in zip(shown.tolist(), view.lanes["group"][transfers.lane[shown]].tolist(), strict=True):
        if key in view.groups:
            by_group[key].append(row)
    # Among many alike, those that were named stay so.
    keys = sorted(by_group, key=lambda key: _key_of(view, key) not in view.episodes)[:MAX_FINDINGS]
    if not keys:
        return []
    # Only calls that move much data would have shown a slow link, so only they clear a node.
    is_sound = (kinds.ratio < LINK_CLEAR_RATIO) & (transfers.size_step >= 40) & ~kinds.has_recovered
    suspicion = places.suspicion(transfers.lane[shown], transfers.lane[is_sound])
    links, groups = slow_links(view, LINK_CLEAR_RATIO), [by_group[key] for key in keys]
    return [
        _episode(view, key, kinds, rows, cost, places.narrowed(transfers.lane[rows[0]], suspicion), links)
        for key, rows, cost in zip(keys, groups, _costs(view, kinds, places, shown, groups), strict=True)
    ]


def _key_of(view: JobView, group: int) -> str:
    return f"slow_link/{view.groups[group].label}"


def _compare(transfers: RecentTransfers, places: Places, episodes: list[Episode]) -> _Kinds:
    cost = transfers.cost
    enough = np.isfinite(cost[:, -PERIODS])
    level = np.where(enough, median(cost[:, -PERIODS:]), np.nan)
    others = median_of_others(level[:, None], _like_kinds(transfers, places))[:, 0]
    earlier = cost[:, : -PERIODS - 1]
    past = np.where(np.isfinite(earlier).sum(axis=1) >= MIN_PAST_PERIODS, quantile(earlier, 0.4), np.nan)

    keys = transfers.lane << 16 | transfers.op << 8 | transfers.size_step
    held = np.full(len(keys), np.nan)
    for episode in episodes:
        for key, usual in episode.baseline.items():
            held[keys == int(key)] = usual
    usual = np.fmin(np.fmin(others, past), held)
    ratio = np.where(enough, quantile(cost[:, -PERIODS:], 0.25) / usual, np.nan)
    lost = mean(transfers.time_ns[:, -PERIODS:]) * (1 - 1 / ratio) / transfers.period_ns
    jitter = median(np.abs(np.diff(np.log(cost), axis=1)))
    is_new = (ratio >= np.fmax(LINK_RATIO, np.exp(LINK_JITTERS * jitter))) & (lost >= LINK_COST)
    is_large = transfers.size_step >= 2 * np.log2(LINK_BYTES)
    is_new &= np.where(transfers.size_step == 0, lost >= UNSIZED_LINK_COST, is_large)
    slow = is_new | (enough & (median(cost[:, -3:]) >= LINK_CLEAR_RATIO * held))
    spell = _last_run(cost >= LINK_CLEAR_RATIO * usual[:, None])
    return _Kinds(transfers, keys, usual, others <= 1.1 * usual, ratio, lost, slow, ~slow & (held > 0), spell)


def _last_run(is_slow: Mask) -> Mask:
    """The slow periods of each row since it last had two sound ones in a row before them."""
    is_before_last = np.logical_or.accumulate(is_slow[:, ::-1], axis=1)[:, ::-1]
    is_break = is_before_last & ~is_slow
    is_break[:, 1:] &= ~is_slow[:, :-1]
    run: Mask = is_slow & ~np.logical_or.accumulate(is_break[:, ::-1], axis=1)[:, ::-1]
    return run


def _like_kinds(transfers: RecentTransfers, places: Places) -> Ints:
    """Calls compare when their op and size are the same, and their groups of the same shape."""
    shapes = places.shapes[transfers.lane]
    ops = np.where(transfers.op == Op.RECEIVE, Op.SEND, transfers.op)
    return np.where(
        (shapes >= 0) & (transfers.size_step > 0), shapes << 16 | ops << 8 | transfers.size_step, UNKNOWN
    )


def _costs(view: JobView, kinds: _Kinds, places: Places, shown: Ints, groups: list[list[int]]) -> list[_Cost]:
    """Groups that are slow at once often share a fault, so the worst bears what all cost together."""
    transfers, spell = kinds.transfers, kinds.spell[shown]
    ratios = median(np.where(spell, transfers.cost[shown], np.nan)) / kinds.usual[shown]
    call_ns = median(np.where(spell, transfers.time_ns[shown] / transfers.calls[shown], np.nan))
    costs, choices = LinkCosts(view, transfers, places, shown), [np.isin(shown, rows) for rows in groups]
    *alone_ns, together_ns = costs.delays_ns(call_ns, ratios, [*choices, np.ones(len(shown), bool)]).tolist()
    steps = np.where(spell, transfers.calls[shown], 0) / costs.calls_per_step[:, None]
    delays_ns = np.minimum(np.array(alone_ns) * together_ns / max(*alone_ns, 1), costs.step_ns).tolist()
    return [
        _Cost(float(ratios[worst]), round(delay_ns / costs.step_ns, 4), delay_ns, steps[worst])
        for worst, delay_ns in zip(map(np.argmax, choices), delays_ns, strict=True)
    ]


def _episode(
    view: JobView,
    key: int,
    kinds: _Kinds,
    rows: list[int],
    cost: _Cost,
    nodes: list[str],
    links: list[dict[str, Any]],
) -> Episode:
    group, worst, transfers = view.groups[key], rows[0], kinds.transfers
    op = OP_BY_NUMBER[transfers.op[worst]].label
    baseline = "like groups" if kinds.by_like_groups[worst] else "its own past"
    ranks = set(group.ranks)
    links = [link for link in links if {link["source"], link["target"]} <= ranks][:8]
    place = f" on {listed(nodes)}" if nodes else ""
    if links:
        place += "; the slowest link is {link} from rank {source} to {target}".format_map(links[0])
    role = f"{group.role} group" if group.role else "group"
    before, ends_ns = view.episodes.get(_key_of(view, key)), transfers.end_ns[worst]
    course = (before and before.course) or Course(signal="transfer", first_step=0, last_step=0)
    new_ns = cost.delay_ns * cost.steps * (ends_ns > course.booked_until_ns)
    first_ns, last_ns = ends_ns[kinds.spell[worst]][[0, -1]].tolist()
    finding = Finding(
        id=_key_of(view, key),
        kind="slow_link",
        subject=group.label,
        group=group.label,
        culprits=[],
        confidence="high",
        since=timestamp(first_ns - transfers.period_ns),
        until=None if kinds.slow[worst] else timestamp(last_ns),
        lost_ratio=cost.lost_ratio,
        lost_seconds=round(float(course.lost_ns + new_ns.sum()) / 1e9, 6),
        summary=f"In {role} {group.label}, {op} takes {cost.ratio:.1f} times as long as "
        f"in {baseline}, without any waiting{place}{cost_clause(cost.lost_ratio)}.",
        action="Check the ports, cables and switches between these ranks (hccn_tool -link, -stat), "
        "and for other traffic.",
        evidence={
            "op": op,
            "ratio": round(cost.ratio, 2),
            "compared_with": baseline,
            "nodes": nodes[:16],
            "ranks": list(group.ranks[:64]),
            "links": links,
        },
    )
    # More calls may yet come in the last period.
    booked_ns = max(int(ends_ns[-2]), course.booked_until_ns)
    course = replace(course, lost_ns=course.lost_ns + float(new_ns[:-1].sum()), booked_until_ns=booked_ns)
    slow = [row for row in rows if kinds.slow[row]][:_KINDS_HELD]
    return Episode(finding, course, {str(kinds.key[row]): float(kinds.usual[row]) for row in slow})
