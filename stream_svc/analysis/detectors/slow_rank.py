"""`slow_rank`: a rank that is slower at the same work, with its cause and its cost."""

from collections import Counter
from typing import Any

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.delays import Delay, delays_of
from stream_svc.analysis.detectors.spell import Outcome
from stream_svc.analysis.detectors.suspects import followed, key_of, new_suspects
from stream_svc.analysis.detectors.tracker import Episode
from stream_svc.analysis.detectors.view import HOST_DETAILS, JobView, cost_clause
from stream_svc.analysis.phrases import where
from stream_svc.analysis.robust import mean, median
from stream_svc.analysis.steps.replay import HOST
from stream_svc.model.findings import Cause, Detail, Finding
from stream_svc.model.summary import StepFlag, operator_key

_OPERATORS_SHOWN = 5

_BECAUSE = {
    "device": " because its kernels run longer",
    "host": " because its device waits for the host",
    "data_loader": " because it waits for its data loader",
    "garbage_collection": " because it pauses to collect garbage",
    "checkpoint": " because it writes a checkpoint in step after step",
}
_ACTIONS = {
    "device": "Check the card's temperature, clocks and errors, and drain it if it stays slow.",
    "host": "The card is not at fault: check CPU load and binding, data loading and garbage collection.",
    "unknown": "This input has no kernels, so the card and the host cannot be told apart: profile the rank.",
    "data_loader": "The card is not at fault: check this rank's storage, its shard and its loader's workers.",
    "garbage_collection": "The card is not at fault: call gc.freeze() after start-up.",
    "checkpoint": "The card is not at fault: save less often, or share the writing out among the ranks.",
}


def detect(view: JobView, _found: list[Finding]) -> list[Episode]:
    held = {
        key: each for key, each in view.episodes.items() if each.finding.kind == "slow_rank" and each.course
    }
    if not view.end:
        return list(held.values())
    suspects = new_suspects(view, [each.finding.culprits[0].rank for each in held.values()])
    for key, episode in list(held.items()):
        suspect = episode.course and followed(view, episode, episode.course)
        if suspect and len(suspect.spell.columns):
            suspects.append(suspect)
        elif suspect and suspect.spell.is_over:
            del held[key]
    if not any(each.spell.has_news(view) for each in suspects):
        return list(held.values())
    delays = delays_of(view, suspects)
    nodes = view.node_numbers[view.comparison.grid.ranks[[each.suspect.row for each in delays]]]
    whole_nodes = {
        view.node_names[node]
        for node, count in Counter(nodes.tolist()).items()
        if node >= 0 and count == np.count_nonzero(view.node_numbers == node) > 1
    }
    news = {key_of(view, each.suspect.row): each for each in delays if each.suspect.spell.has_news(view)}
    return list((held | {key: _episode(view, each, whole_nodes) for key, each in news.items()}).values())


def _episode(view: JobView, delay: Delay, whole_nodes: set[str]) -> Episode:
    suspect, grid = delay.suspect, view.comparison.grid
    usual_ns = max(float(np.mean(delay.usual[-thresholds.RECENT_STEPS :])), 1)
    excess = delay.added.sum(axis=1) / usual_ns
    outcome = suspect.spell.settle(view, excess, delay.to_job, np.array([suspect.row]), delay.alone)
    culprit, cause = view.culprit(int(grid.ranks[suspect.row])), _cause(view, delay)
    detail = _detail(view, delay) if cause != "device" else None
    cause = "host" if detail else cause
    evidence, action = _evidence(view, delay, outcome, usual_ns), _ACTIONS[detail or cause]
    if culprit.node in whole_nodes:
        evidence["whole_node"] = True
        action = f"Every rank on {culprit.node} is slow, so look at the node as a whole. {action}"
    if alone := outcome.alone.get("lost_ratio_alone"):
        action = f"{action} Other ranks that are late hide some of its cost, which alone is {alone:.0%}."
    doubt = _doubt(view, delay, outcome)
    who, baseline = where(culprit), "it did before" if suspect.signal == "past" else "its peers"
    when = f" in {outcome.high_share:.0%} of its steps" if outcome.high_share < 1 else ""
    finding = Finding(
        id=key_of(view, suspect.row),
        kind="slow_rank",
        subject=str(culprit.rank),
        culprits=[culprit],
        cause=cause,
        detail=detail,
        confidence="low" if doubt else "high",
        summary=f"{who[0].upper()}{who[1:]} takes {outcome.excess:.0%} longer than {baseline}{when}"
        f"{_BECAUSE.get(detail or cause, '')}{cost_clause(outcome.lost_ratio)}.",
        action=f"{doubt} {action}" if doubt else action,
        evidence=evidence,
    )
    # Further ranks can change what a short profile shows, so it is judged anew each time.
    return Episode(outcome.stamp(finding), None if suspect.is_brief else outcome.course, suspect.baseline)


def _doubt(view: JobView, delay: Delay, outcome: Outcome) -> str | None:
    """Why the confidence is low. Once it has been high it stays so, or an alert would come and go."""
    comparison, suspect = view.comparison, delay.suspect
    if suspect.before and suspect.before.finding.confidence == "high":
        return None
    if suspect.may_be_load:
        return (
            "It may only have more to do: record kernels, or each step's `work`, to tell load from a fault."
        )
    if suspect.signal == "references" and not _shows_in_all_kernels(view, delay):
        return (
            "It is slower in only a few operators, which may have more to do, as in a larger optimizer shard."
        )
    if not comparison.sees_waits and (delay.is_in_host or not comparison.has_kernels):
        return "This input does not show all waits, so it may itself be waiting: see the blind spots."
    if delay.is_in_host and _may_be_saving(view, delay):
        return "Without step marks, its pauses before a call may be checkpoints."
    if suspect.is_brief:
        return "Record ten steps or more before you act, to see whether this lasts."
    series = comparison.signals.get(suspect.signal)
    if outcome.excess < max(thresholds.SURE_EXCESS, 1.4 * series.least if series else 0):
        return "Sound ranks can differ by nearly as much, so watch it before you act."
    return None


def _shows_in_all_kernels(view: JobView, delay: Delay) -> bool:
    """Where the references are a small part of the time, the rest must bear them out."""
    signals, row, spell = view.comparison.signals, delay.suspect.row, delay.suspect.spell
    return "kernels" not in signals or any(
        mean(series.values[row, spell.high])
        >= max(spell.height / 2, 2 * series.noise / len(spell.high) ** 0.5)
        for series in (signals["kernels"], signals.get("replica"))
        if series
    )


def _may_be_saving(view: JobView, delay: Delay) -> bool:
    """An inferred step can be the whole stretch between two checkpoints, each of which ends at a barrier."""
    grid, cells = view.comparison.grid, (delay.suspect.row, delay.suspect.spell.columns)
    is_inferred = (grid.flags[cells] & StepFlag.INFERRED).any()
    return bool(is_inferred and mean(grid.gap_before_calls[cells]) >= thresholds.ALIKE * delay.mean_ns)


def _cause(view: JobView, delay: Delay) -> Cause:
    suspect = delay.suspect
    if np.any(view.comparison.grid.flags[suspect.row, suspect.spell.columns] & StepFlag.HOST_CLOCK):
        return "host"
    # The past of a lasting finding leaves the history, and only its sum is remembered.
    if suspect.signal == "past" and suspect.before and suspect.before.finding.cause:
        return suspect.before.finding.cause
    return "host" if delay.is_in_host else "device" if view.comparison.has_kernels else "unknown"


def _detail(view: JobView, delay: Delay) -> Detail | None:
    grid, like = view.comparison.grid, view.comparison.peers.like
    row, columns = delay.suspect.row, delay.suspect.spell.columns
    peers = np.flatnonzero((like == like[row]) & (grid.ranks != grid.ranks[row]))[:64]
    for name, detail in HOST_DETAILS.items():
        times = np.nan_to_num(getattr(grid, name)[np.ix_(np.append(row, peers), columns)]).mean(axis=1)
        if times[0] - np.nan_to_num(median(times[1:])) >= delay.mean_ns / 2:
            return detail
    return "checkpoint" if view.comparison.keeps_saving[row, delay.suspect.spell.high].mean() > 0.5 else None


def _evidence(view: JobView, delay: Delay, outcome: Outcome, usual_ns: float) -> dict[str, Any]:
    comparison, row = view.comparison, delay.suspect.row
    baseline = "past" if delay.suspect.signal == "past" else "peers"
    excess_s = outcome.excess * usual_ns / 1e9
    evidence: dict[str, Any] = {
        "compared_with": baseline,
        "excess": outcome.excess,
        "excess_seconds": round(excess_s, 6),
        "steps": outcome.course.steps,
        "slow_share_of_steps": outcome.high_share,
        "first_step": outcome.course.first_step,
        "last_step": outcome.course.last_step,
        "peers": int(np.count_nonzero(comparison.peers.like == comparison.peers.like[row])) - 1,
        f"{baseline}_own_seconds": round(usual_ns / 1e9, 6),
    }
    if comparison.has_kernels:
        in_device = float(np.clip(1 - delay.added[:, HOST].mean() / max(delay.mean_ns, 1), 0, 1))
        evidence["device_excess_seconds"] = round(excess_s * in_device, 6)
        evidence["host_excess_seconds"] = round(excess_s * (1 - in_device), 6)
        if not delay.is_in_host:
            evidence["operators"] = _differing_operators(view, delay)
    if view.waited_ns is not None:
        waited_ns = view.waited_for_ns(int(comparison.grid.ranks[row]))
        evidence["waited_for_seconds_per_step"] = round(waited_ns / 1e9, 6)
    return evidence


def _differing_operators(view: JobView, delay: Delay) -> list[dict[str, Any]]:
    comparison, row = view.comparison, delay.suspect.row
    grid, like = comparison.grid, comparison.peers.same_work
    own = view.members[int(grid.ranks[row])].operators() if int(grid.ranks[row]) in view.members else {}
    times: dict[str, tuple[float, float]] = {}
    if operators := comparison.operators:
        means = (
            mean(each, axis=0).tolist() for each in operators.beside_peers(row, delay.suspect.spell.high)
        )
        by_key = dict(zip(operators.keys.tolist(), zip(*means, strict=True), strict=True))
        times = {name: by_key[key] for name in own if (key := operator_key(name)) in by_key}
    else:
        # A sidecar of an earlier release sends only the operators of its latest steps.
        ranks = grid.ranks[(like == like[row]) & (grid.ranks != grid.ranks[row])][:16].tolist()
        theirs = [view.members[rank].operators() for rank in ranks if rank in view.members]
        times = {
            n: (ns, float(median(np.array([each.get(n, np.nan) for each in theirs]))))
            for n, ns in own.items()
        }
    longer = sorted(((usual - ns, name, ns, usual) for name, (ns, usual) in times.items() if ns > usual))
    return [
        {"name": name, "seconds": round(ns / 1e9, 6), "peers_seconds": round(usual / 1e9, 6)}
        for _, name, ns, usual in longer[:_OPERATORS_SHOWN]
    ]
