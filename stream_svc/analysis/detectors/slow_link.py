"""`slow_link`: groups whose calls take too long even for the member that came last, and so never waited."""

from collections import Counter
from typing import Any

import numpy as np

from stream_svc.analysis.job.comparison import recent
from stream_svc.analysis.robust import mean, median, median_of_others, quantile, right_justified
from stream_svc.analysis.view import JobView, cost_clause, listed
from stream_svc.model.activity import LinkType
from stream_svc.model.columns import Floats, Ints
from stream_svc.model.findings import Finding
from stream_svc.model.ops import Op

# Transfer time over that of like groups or the group's own past, to raise the finding and to end it.
MIN_RATIO = 1.4
CLEAR_RATIO = 1.2
# Small calls jitter by more than that, and matter to nobody.
MIN_LOST = 0.01
PERIODS = 4
MAX_FINDINGS = 32


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    transfers = view.transfers
    cost, time_ns = right_justified(transfers.cost, transfers.time_ns)
    rows = np.flatnonzero(np.isfinite(cost[:, -PERIODS]))
    if not len(rows):
        return []
    cost, time_ns, lanes = cost[rows], time_ns[rows], transfers.lane[rows]
    nodes = {lane: _nodes(view, lane) for lane in np.unique(lanes).tolist()}
    like = _like_kinds(view, lanes, transfers.op[rows], transfers.size_step[rows], nodes)
    now = quantile(cost[:, -PERIODS:], 0.25)
    others = median_of_others(median(cost[:, -PERIODS:])[:, None], like)[:, 0]
    earlier = cost[:, : -PERIODS - 1]
    past = np.where(np.isfinite(earlier).sum(axis=1) >= 3, quantile(earlier, 0.3), np.nan)
    keys = (
        [
            f"{lane}/{op}/{size}"
            for lane, op, size in zip(lanes, transfers.op[rows], transfers.size_step[rows], strict=True)
        ]
        if view.previous
        else []
    )
    held = {
        key: value
        for item in view.previous.values()
        for key, value in item.evidence.get("_usual", {}).items()
    }
    before = np.array([held.get(key, np.nan) for key in keys]) if held else np.full(len(rows), np.nan)
    usual = np.fmin(np.fmin(others, past), before)
    ratio = now / usual
    lost = mean(time_ns[:, -PERIODS:]) * (1 - 1 / ratio) / transfers.period_ns
    slow = np.where(
        np.isfinite(before), recent(cost, 3) / usual >= CLEAR_RATIO, (ratio >= MIN_RATIO) & (lost >= MIN_LOST)
    )

    by_group: dict[int, list[int]] = {}
    for row in np.flatnonzero(slow)[np.argsort(-lost[slow])].tolist():
        by_group.setdefault(int(view.lanes["group"][lanes[row]]), []).append(row)
    slow_lanes = set(lanes[slow].tolist())
    # A group inside one node says nothing of the network, so only those that cross nodes clear a node.
    sound = {
        node for lane, names in nodes.items() if lane not in slow_lanes and len(names) > 1 for node in names
    }
    shared = Counter(node for lane in slow_lanes for node in nodes[lane])
    findings = []
    for key, kinds in list(by_group.items())[:MAX_FINDINGS]:
        worst = kinds[0]
        names = nodes[int(lanes[worst])]
        suspects = [node for node in names if node not in sound or len(names) == 1]
        suspects = [node for node in suspects if shared[node] == max(shared[other] for other in suspects)]
        evidence = {
            "op": Op(min(transfers.op[rows[worst]], max(Op))).label,
            "ratio": round(float(ratio[worst]), 2),
            "compared_with": "like groups" if usual[worst] == others[worst] else "its own past",
            "nodes": suspects[:16] if len(suspects) < len(names) or len(names) == 1 else [],
            "_usual": {
                f"{lanes[row]}/{transfers.op[rows[row]]}/{transfers.size_step[rows[row]]}": float(usual[row])
                for row in kinds[:8]
            },
        }
        findings.append(_finding(view, key, round(float(np.clip(lost[kinds].sum(), 0, 1)), 4), evidence))
    return findings


def _members(view: JobView, lane: int) -> tuple[int, ...]:
    group, source, target = view.lanes[["group", "source", "target"]][lane].tolist()
    return (source, target) if source >= 0 else view.groups[group].ranks if group in view.groups else ()


def _nodes(view: JobView, lane: int) -> list[str]:
    return sorted({node for rank in _members(view, lane) if (node := view.node_of(rank))})


def _like_kinds(view: JobView, lanes: Ints, ops: Ints, size_steps: Ints, nodes: dict[int, list[str]]) -> Ints:
    """Calls compare when their op, size, members and nodes are as many. Without nodes, only with their past."""
    shapes = np.array([(len(_members(view, lane)), len(nodes[lane])) for lane in lanes.tolist()])
    ops = np.where(ops == Op.RECEIVE, Op.SEND, ops)
    keys = ((shapes[:, 0] << 20 | shapes[:, 1]) << 8 | ops) << 8 | size_steps
    return np.where((shapes[:, 1] > 0) & (size_steps > 0), keys, -1)


def _finding(view: JobView, key: int, lost_ratio: float, evidence: dict[str, Any]) -> Finding:
    group = view.groups[key]
    links = _slow_links(view, set(group.ranks))
    place = f" on {listed(evidence['nodes'])}" if evidence["nodes"] else ""
    if links:
        place += (
            f"; the slowest link is {links[0]['link']} from rank {links[0]['source']} to {links[0]['target']}"
        )
    role = f"{group.role} group" if group.role else "group"
    return Finding(
        id=f"slow_link/{group.label}",
        kind="slow_link",
        subject=group.label,
        group=group.label,
        culprits=[],
        confidence="high",
        lost_ratio=lost_ratio,
        summary=f"In {role} {group.label}, {evidence['op']} takes {evidence['ratio']:.1f} times as long as in "
        f"{evidence['compared_with']}, without any waiting{place}{cost_clause(lost_ratio)}.",
        action="Check the ports, cables and switches between these ranks (hccn_tool -link, -stat), and for other traffic.",
        evidence=evidence | {"ranks": list(group.ranks[:64]), "links": links},
    )


def _slow_links(view: JobView, ranks: set[int]) -> list[dict[str, Any]]:
    speeds = {key: size / time for key, (size, time) in view.link_totals.items() if time > 0 and size > 0}
    usual: dict[int, Floats] = {
        link: median(np.array([speed for key, speed in speeds.items() if key[2] == link]))
        for link in {key[2] for key in speeds}
    }
    slow = [
        (speed, key)
        for key, speed in speeds.items()
        if {key[0], key[1]} <= ranks and speed * CLEAR_RATIO < usual[key[2]]
    ]
    return [
        {"source": source, "target": target, "link": LinkType(link).name, "gb_per_second": round(speed, 2)}
        for speed, (source, target, link) in sorted(slow)[:8]
    ]
