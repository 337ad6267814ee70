"""`slow_rank`: a rank whose own work takes too long, with its cause and its cost."""

from collections import Counter
from typing import Any

import numpy as np

from stream_svc.analysis.detectors.suspects import Suspect, beside_peers, beside_their_past
from stream_svc.analysis.detectors.victims import is_device, overloaded_replicas, without_victims
from stream_svc.analysis.job.comparison import recent
from stream_svc.analysis.robust import median
from stream_svc.analysis.view import JobView, cost_clause, timestamp, where
from stream_svc.model.findings import Cause, Finding
from stream_svc.model.summary import StepFlag

MAX_FINDINGS = 256
_PEERS_FOR_OPERATORS = 8
_OPERATORS_SHOWN = 5

_BECAUSE = {"device": " because its kernels run longer", "host": " because its device waits for the host"}
_ACTIONS = {
    "device": "Check the card's temperature, clocks and errors, and drain it if it stays slow.",
    "host": "The card is not at fault: check CPU load and binding, data loading and garbage collection.",
    "unknown": "This input has no kernels, so the card and the host cannot be told apart: profile the rank.",
}


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    rows = {rank: row for row, rank in enumerate(comparison.grid.ranks.tolist())}
    before = [
        item for item in view.previous.values() if item.kind == "slow_rank" and item.confidence == "high"
    ]
    evidence = {
        rows[item.culprits[0].rank]: item.evidence for item in before if item.culprits[0].rank in rows
    }
    # A rank whose steps have left the window is not known to have recovered.
    compared = np.isfinite(np.fmax(comparison.own_excess, comparison.device_excess)).sum(axis=1)
    unheard = [
        item
        for item in before
        if "past_own_seconds" not in item.evidence
        and not (item.culprits[0].rank in rows and compared[rows[item.culprits[0].rank]])
    ]
    if not rows:
        return unheard

    suspects = beside_peers(
        view, {row: e["excess"] for row, e in evidence.items() if "past_own_seconds" not in e}
    )
    named = {suspect.row for suspect in suspects}
    pasts = {row: e["past_own_seconds"] * 1e9 for row, e in evidence.items() if "past_own_seconds" in e}
    suspects += [suspect for suspect in beside_their_past(view, pasts) if suspect.row not in named]
    overloaded = overloaded_replicas(view, suspects)
    suspects = [
        s for s in without_victims(view, suspects) if comparison.peers.replica[s.row] not in overloaded
    ]
    suspects = sorted(suspects, key=lambda suspect: -suspect.excess_ns)[:MAX_FINDINGS]
    if not suspects:
        return unheard
    slow_on = Counter(view.node_of(int(comparison.grid.ranks[suspect.row])) for suspect in suspects)
    ranks_on = Counter(member.info.node for member in view.members.values())
    whole_nodes = {node for node, count in slow_on.items() if node and count == ranks_on[node] > 1}
    findings = [_finding(view, suspect, whole_nodes) for suspect in suspects]
    return findings + [item for item in unheard if item.id not in {finding.id for finding in findings}]


def _finding(view: JobView, suspect: Suspect, whole_nodes: set[str]) -> Finding:
    grid, row = view.comparison.grid, suspect.row
    culprit = view.culprit(int(grid.ranks[row]))
    cause = _cause(view, suspect)
    lost_ratio = _lost_ratio(view, suspect)
    yardstick = "its peers" if suspect.yardstick == "peers" else "it did before"
    evidence: dict[str, Any] = {
        "compared_with": suspect.yardstick,
        "excess": round(suspect.excess, 4),
        "excess_seconds": round(suspect.excess_ns / 1e9, 6),
        "steps": suspect.steps,
        "first_step": int(grid.steps[suspect.onset]),
        "peers": int(np.count_nonzero(view.comparison.peers.like == view.comparison.peers.like[row])) - 1,
    }
    evidence["peers_own_seconds" if suspect.past_ns is None else "past_own_seconds"] = round(
        suspect.own_ns / 1e9, 6
    )
    if np.isfinite(suspect.device_excess_ns):
        evidence["device_excess_seconds"] = round(suspect.device_excess_ns / 1e9, 6)
        evidence["host_excess_seconds"] = round((suspect.excess_ns - suspect.device_excess_ns) / 1e9, 6)
    if view.waited_ns is not None and culprit.rank < len(view.waited_ns):
        evidence["waited_for_seconds_per_step"] = round(float(view.waited_ns[culprit.rank]) / 1e9, 6)
    if cause == "device":
        evidence["operators"] = _differing_operators(view, row)
    action = _ACTIONS[cause]
    if culprit.node in whole_nodes:
        evidence["whole_node"] = True
        action = f"Every rank on {culprit.node} is slow, so look at the node as a whole. {action}"
    if not suspect.persistent:
        action = f"Record five steps or more before you act, to see whether this lasts. {action}"
    begun_ns = grid.end_ns[row, suspect.onset] - np.nan_to_num(grid.span[row, suspect.onset])
    who = where(culprit)
    return Finding(
        id=f"slow_rank/{culprit.rank}",
        kind="slow_rank",
        subject=str(culprit.rank),
        culprits=[culprit],
        cause=cause,
        confidence="high" if suspect.persistent else "low",
        since=timestamp(begun_ns),
        lost_ratio=lost_ratio,
        summary=f"{who[0].upper()}{who[1:]} takes {suspect.excess:.0%} longer than {yardstick}"
        f"{_BECAUSE.get(cause, '')}{cost_clause(lost_ratio)}.",
        action=action,
        evidence=evidence,
    )


def _cause(view: JobView, suspect: Suspect) -> Cause:
    if np.any(view.comparison.grid.flags[suspect.row, suspect.onset :] & StepFlag.HOST_CLOCK):
        return "host"
    if np.isnan(suspect.device_excess_ns):
        return "unknown"
    return "device" if is_device(suspect) else "host"


def _lost_ratio(view: JobView, suspect: Suspect) -> float | None:
    """The share of a step that the job would win back. A lighter stage can absorb some of its delay."""
    comparison = view.comparison
    span_ns = float(median(comparison.grid.span[suspect.row, suspect.onset :]))
    if not span_ns > 0:
        return None
    delay_ns = suspect.excess_ns
    if comparison.peers.is_pipeline and suspect.yardstick == "peers":
        stages = recent(comparison.stage_work)
        slack_ns = np.nan_to_num(np.fmax.reduce(stages) - stages[comparison.peers.like[suspect.row]])
        # It still lengthens the filling and draining of the pipeline.
        delay_ns = max(delay_ns - slack_ns, 0.1 * delay_ns)
    return round(min(float(delay_ns) / span_ns, 1.0), 4)


def _differing_operators(view: JobView, row: int) -> list[dict[str, Any]]:
    comparison = view.comparison
    like = np.flatnonzero(comparison.peers.like == comparison.peers.like[row])
    like = like[like != row]
    like = like[:: max(len(like) // _PEERS_FOR_OPERATORS, 1)]
    profiles = [view.members[rank].operators() for rank in comparison.grid.ranks[[row, *like]].tolist()]
    differing = []
    for name, time_ns in profiles[0].items():
        theirs = [profile[name] for profile in profiles[1:] if name in profile]
        if theirs and time_ns > (usual_ns := float(np.median(theirs))):
            differing.append((time_ns - usual_ns, name, time_ns, usual_ns))
    return [
        {"name": name, "seconds": round(time_ns / 1e9, 6), "peers_seconds": round(usual_ns / 1e9, 6)}
        for _, name, time_ns, usual_ns in sorted(differing, reverse=True)[:_OPERATORS_SHOWN]
    ]
