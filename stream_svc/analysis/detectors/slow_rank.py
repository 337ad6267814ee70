"""`slow_rank`: a rank whose own work takes too long, with its cause and its cost."""

from collections import Counter
from typing import Any

import numpy as np

from stream_svc.analysis.detectors.beside_past import beside_past
from stream_svc.analysis.detectors.beside_peers import beside_peers
from stream_svc.analysis.detectors.suspect import Suspect
from stream_svc.analysis.detectors.victims import without_victims
from stream_svc.analysis.detectors.view import JobView, cost_clause
from stream_svc.analysis.phrases import where
from stream_svc.analysis.robust import median
from stream_svc.analysis.steps.comparison import recent
from stream_svc.model.findings import Cause, Finding, timestamp
from stream_svc.model.summary import StepFlag

MAX_FINDINGS = 256
_OPERATORS_SHOWN = 5

_BECAUSE = {"device": " because its kernels run longer", "host": " because its device waits for the host"}
_ACTIONS = {
    "device": "Check the card's temperature, clocks and errors, and drain it if it stays slow.",
    "host": "The card is not at fault: check CPU load and binding, data loading and garbage collection.",
    "unknown": "This input has no kernels, so the card and the host cannot be told apart: profile the rank.",
}


def detect(view: JobView, _found: list[Finding]) -> list[Finding]:
    comparison = view.comparison
    before = [
        item for item in view.previous.values() if item.kind == "slow_rank" and item.confidence == "high"
    ]
    rows = {rank: row for row, rank in enumerate(comparison.grid.ranks.tolist())}
    held, unheard = {}, []
    for item in before:
        row = rows.get(item.culprits[0].rank)
        by_past = item.evidence["compared_with"] == "past"
        if row is not None and (
            np.isfinite(comparison.own[row]).any() if by_past else comparison.steps_compared[row]
        ):
            held[row] = item.evidence
        else:
            # A rank whose steps have left the window is not known to have recovered.
            unheard.append(item)
    suspects = _suspects(view, held) if comparison.grid.own.size else []
    nodes = view.node_numbers[comparison.grid.ranks[[suspect.row for suspect in suspects]]]
    whole_nodes = {
        view.node_names[node]
        for node, count in Counter(nodes.tolist()).items()
        if node >= 0 and count == np.count_nonzero(view.node_numbers == node) > 1
    }
    findings = [_finding(view, suspect, whole_nodes) for suspect in suspects]
    return list({finding.id: finding for finding in (*unheard, *findings)}.values())


def _suspects(view: JobView, held: dict[int, dict[str, Any]]) -> list[Suspect]:
    """`held` is the evidence of the rows that already have a finding."""
    pasts_ns = {
        row: each["past_own_seconds"] * 1e9 for row, each in held.items() if "past_own_seconds" in each
    }
    excesses = {row: each["excess"] for row, each in held.items() if row not in pasts_ns}
    # Peers are the better baseline, so they have the last word.
    suspects = {
        suspect.row: suspect
        for suspect in (*beside_past(view, pasts_ns), *beside_peers(view, excesses))
        if suspect.own_ns > 0 and suspect.excess_ns > 0
    }
    # Long kernels are never a wait, so no number of victims pushes such a rank over the limit.
    worst = sorted(suspects.values(), key=lambda each: (each.cause != "device", -each.excess_ns))
    return without_victims(view, worst[:MAX_FINDINGS])


def _finding(view: JobView, suspect: Suspect, whole_nodes: set[str]) -> Finding:
    grid, row = view.comparison.grid, suspect.row
    culprit = view.culprit(int(grid.ranks[row]))
    cause = _cause(view, suspect)
    lost_ratio = _lost_ratio(view, suspect)
    baseline = "its peers" if suspect.baseline == "peers" else "it did before"
    evidence: dict[str, Any] = {
        "compared_with": suspect.baseline,
        "excess": round(suspect.excess, 4),
        "excess_seconds": round(suspect.excess_ns / 1e9, 6),
        "steps": suspect.steps,
        "first_step": int(grid.steps[suspect.onset]),
        "peers": int(np.count_nonzero(view.comparison.peers.like == view.comparison.peers.like[row])) - 1,
    }
    evidence[f"{suspect.baseline}_own_seconds"] = round(suspect.own_ns / 1e9, 6)
    if np.isfinite(suspect.device_excess_ns):
        evidence["device_excess_seconds"] = round(suspect.device_excess_ns / 1e9, 6)
        evidence["host_excess_seconds"] = round((suspect.excess_ns - suspect.device_excess_ns) / 1e9, 6)
    if view.waited_ns is not None:
        evidence["waited_for_seconds_per_step"] = round(view.waited_for_ns(culprit.rank) / 1e9, 6)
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
        summary=f"{who[0].upper()}{who[1:]} takes {suspect.excess:.0%} longer than {baseline}"
        f"{_BECAUSE.get(cause, '')}{cost_clause(lost_ratio)}.",
        action=action,
        evidence=evidence,
    )


def _cause(view: JobView, suspect: Suspect) -> Cause:
    if np.any(view.comparison.grid.flags[suspect.row, suspect.onset :] & StepFlag.HOST_CLOCK):
        return "host"
    # The past of a lasting finding leaves the window, and only its own time is remembered.
    before = view.previous.get(f"slow_rank/{view.comparison.grid.ranks[suspect.row]}")
    if before and before.cause and suspect.baseline == "past":
        return before.cause
    return suspect.cause


def _lost_ratio(view: JobView, suspect: Suspect) -> float | None:
    """The share of a step that the job would win back. A lighter stage can absorb some of its delay."""
    comparison = view.comparison
    span_ns = float(median(comparison.grid.span[suspect.row, suspect.onset :]))
    if not span_ns > 0:
        return None
    delay_ns = suspect.excess_ns
    if comparison.peers.is_pipeline and suspect.baseline == "peers":
        stages = recent(comparison.stage_work)
        slack_ns = np.nan_to_num(np.fmax.reduce(stages) - stages[comparison.peers.like[suspect.row]])
        # It still lengthens the filling and draining of the pipeline.
        delay_ns = max(delay_ns - slack_ns, 0.1 * delay_ns)
    return round(min(float(delay_ns) / span_ns, 1.0), 4)


def _differing_operators(view: JobView, row: int) -> list[dict[str, Any]]:
    comparison = view.comparison
    like = comparison.peers.like_rows(row)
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
