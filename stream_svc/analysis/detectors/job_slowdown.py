"""`job_slowdown`: even the quickest ranks are slower than they were, in this attempt or an earlier one."""

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.load import is_confined
from stream_svc.analysis.detectors.spell import Spell
from stream_svc.analysis.detectors.tracker import Episode
from stream_svc.analysis.detectors.view import HOST_DETAILS, JobView, cost_clause
from stream_svc.analysis.robust import median, step_noise
from stream_svc.analysis.thresholds import SLOWDOWN_STEPS
from stream_svc.model.columns import Floats, Rows
from stream_svc.model.findings import Cause, Detail, Finding

_KEY = "job_slowdown/job"
_PARTS = ("span", "busy", "host", "wait", "loader", "gc", "work", "size")
_WORDS = {
    "device": (", in kernels", "Check what all cards share: power caps, cooling, clocks, and the software."),
    "host": (
        ", in gaps on the hosts",
        "Check what all hosts share: storage, data loading, and other processes.",
    ),
    "checkpoint": (", in checkpoints", "Save less often, and check the storage that they go to."),
    "network": (", in transfers", "Check the switches between the nodes, other traffic, and the placement."),
    "unknown": ("", "Profile a few steps, to see which part has grown."),
}


def detect(view: JobView, found: list[Finding]) -> list[Episode]:
    before = view.episodes.get(_KEY)
    if not view.end:
        return [before] if before else []
    steps = view.stretch.job_steps
    if before and before.course:
        usual = {name: before.baseline.get(name, np.nan) for name in _PARTS}
        spell = Spell.follow(view, before.course, _growth(steps, usual), 0)
        if not spell.has_news(view):
            return [] if spell.is_over else [before]
        return [_episode(view, spell, usual)]
    present = steps[view.known_columns(_KEY, steps["span"])[-SLOWDOWN_STEPS:]]
    if len(present) < SLOWDOWN_STEPS or not view.past.has_faster(float(np.median(present["span"]))):
        return []
    past = view.past.like(present)
    # A host's first steps only fill its device's queue, so they must be a small part of the past.
    fewest = 3 * SLOWDOWN_STEPS if view.uses_host_clock else thresholds.MIN_STEPS
    # Load lingers, and a few steps cannot show how far it moves the job.
    if any(each.kind == "uneven_load" for each in found):
        fewest = max(fewest, 2 * SLOWDOWN_STEPS)
    if len(past) < fewest:
        return []
    # The quicker half, so that a job which slows little by little does not take its baseline along.
    quicker = past[past["span"] <= np.median(past["span"])]
    usual = {name: float(median(quicker[name])) for name in _PARTS}
    noise = max(
        step_noise(_growth(past, usual)[None], block)[0] for block in (1, 4) if len(past) >= 4 * block
    )
    least = max(np.log1p(thresholds.SLOWDOWN_EXCESS), 2.5 * noise)
    lost = 1 - usual["span"] / np.median(present["span"])
    is_explained = any(each.kind != "slow_link" and 2 * (each.lost_ratio or 0) > lost for each in found)
    if (
        is_explained
        or not np.sort(_growth(present, usual))[1] >= least
        or _is_more_work(view, present, quicker, usual)
    ):
        return []
    return [_episode(view, Spell.begin(view, _KEY, "span", _growth(steps, usual), SLOWDOWN_STEPS), usual)]


def _growth(steps: Rows, usual: dict[str, float]) -> Floats:
    """The logarithm of what both the step and its quickest ranks grew by, less what more work explains."""

    def over_usual(*names: str) -> Floats:
        now: Floats = np.nansum([steps[name] for name in names], axis=0)
        return np.log(np.maximum(now, 1) / max(float(np.nansum([usual[name] for name in names])), 1))

    more_work = np.maximum.reduce([over_usual(name) * (usual[name] > 0) for name in ("work", "size")])
    growth = np.minimum(over_usual("span"), over_usual("busy", "host", "wait"))
    growth -= thresholds.MAX_WORK_EXPONENT * np.maximum(more_work, 0)
    return np.where(np.isfinite(steps["span"]), growth, np.nan)


def _is_more_work(view: JobView, present: Rows, past: Rows, usual: dict[str, float]) -> bool:
    """Longer sequences on every rank lengthen some operators and leave others."""
    keys = present["operator_keys"][-1]
    if _cause(view, present, usual)[0] != "device" or not keys[1]:
        return False

    def times(steps: Rows) -> Floats:
        by_key = ((steps["operator_keys"][..., None] == keys) * steps["operator_ns"][..., None]).sum(axis=1)
        return np.where(by_key > 0, by_key, np.nan)

    before = median(times(past), axis=0)
    return is_confined(np.log(times(present) / before), before, keys > 0)


def _cause(view: JobView, steps: Rows, usual: dict[str, float]) -> tuple[Cause, Detail | None]:
    comparison = view.comparison
    grown = {name: float(np.nan_to_num(median(steps[name]) - usual[name])) for name in _PARTS}
    if comparison.peers.is_pipeline:
        # Its ranks also wait for it to fill and drain, which grows with their own time. One long gap in each
        # stage holds up all of the others.
        own_ns = max(np.nansum([usual["busy"], usual["host"]]), 1)
        waits = np.nan_to_num(usual["wait"]) / own_ns
        grown["wait"] -= waits * grown["busy"] + max(waits, comparison.peers.like.max()) * grown["host"]
    part = max(("busy", "host", "wait"), key=lambda name: grown[name])
    if part == "host":
        return "host", next(
            (detail for name, detail in HOST_DETAILS.items() if 2 * grown[name] > grown["host"]), None
        )
    if part == "busy":
        return "device" if comparison.has_kernels else "unknown", None
    # A slow rank that is not recorded would look the same.
    sees_all = len(comparison.grid.ranks) >= (view.world_size or 0) and comparison.sees_waits
    return "network" if sees_all and not view.uses_host_clock else "unknown", None


def _episode(view: JobView, spell: Spell, usual: dict[str, float]) -> Episode:
    steps = view.stretch.job_steps
    spans = steps["span"][spell.columns]
    outcome = spell.settle(view, spans / usual["span"] - 1, spans - usual["span"], view.usual_rows)
    cause, detail = _cause(view, steps[spell.recent], usual)
    is_saving = view.comparison.keeps_saving[:, spell.recent].any(axis=0).mean() > 0.5
    if is_saving and cause in ("host", "unknown") and not detail:
        cause, detail = "host", "checkpoint"
    part, action = _WORDS.get(detail or cause, _WORDS[cause])
    finding = Finding(
        id=_KEY,
        kind="job_slowdown",
        subject="job",
        culprits=[],
        cause=cause,
        detail=detail,
        confidence="high",
        summary=f"The whole job's steps take {outcome.excess:.0%} longer than they did{part}"
        f"{cost_clause(outcome.lost_ratio)}.",
        action=f"{action} If the work itself has changed, state it as each step's `work`.",
        evidence={
            "excess": outcome.excess,
            "first_step": outcome.course.first_step,
            "step_seconds": round(usual["span"] * (1 + outcome.excess) / 1e9, 6),
            "past_step_seconds": round(usual["span"] / 1e9, 6),
        },
    )
    return Episode(
        outcome.stamp(finding), outcome.course, {name: ns for name, ns in usual.items() if np.isfinite(ns)}
    )
