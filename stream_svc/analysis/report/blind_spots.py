"""The faults that an input could not have shown. `healthy` means that a slow rank would have been seen."""

import numpy as np

from stream_svc.analysis import thresholds
from stream_svc.analysis.detectors.suspects import with_long_gaps
from stream_svc.analysis.detectors.view import JobView
from stream_svc.analysis.phrases import listed
from stream_svc.model.job import MAX_BLIND_SPOTS
from stream_svc.model.report import BlindSpot
from stream_svc.model.text import MAX_SENTENCE_CHARS

HOST_CLOCK = BlindSpot(
    "These times are of enqueueing, which shows stalls and slow hosts but not a slow card.",
    "Add --timing to `stream-svc exec` to record device durations.",
)
_NO_RANKS = BlindSpot(
    "The data belongs to no known rank, so nothing can be compared.", "Name the ranks with --rank-map."
)
_ONE_RANK = BlindSpot(
    "There is data of one rank only, and nothing to compare it with.",
    "Record the other ranks too, and give their files together.",
)
_NO_CALLS = BlindSpot(
    "No collective was recognised, so a rank's work cannot be told from its waits.",
    "Record the collectives, with their ends: `stream-svc exec` does, and so do the profilers.",
)
_NO_SENDS = BlindSpot(
    "The sends between pipeline stages are not recorded, so a slow host cannot be told from a wait.",
    "Record sends and receives too, with their ends.",
)
_ONLY_ARRIVALS = BlindSpot(
    "The calls have no ends, so a rank that waits in one looks as slow as the rank that it waits for.",
    "Record each call's `end_ns`: the probe of this release does, with --timing on NCCL and HCCL.",
)


def blind_spots(view: JobView) -> tuple[list[BlindSpot], list[BlindSpot]]:
    """Those that could hide a slow rank, and the others that producers have stated."""
    stated = list(
        dict.fromkeys(spot for each in view.members.values() for spot in each.info.blind_spots or ())
    )
    hiding, others = _own_blind_spots(view), list[BlindSpot]()
    for spot in stated[: 2 * MAX_BLIND_SPOTS]:
        texts = (text[:MAX_SENTENCE_CHARS] for text in (spot.what, spot.remedy))
        (hiding if spot.hides_waits else others).append(BlindSpot(*texts))
    return hiding, others


def _own_blind_spots(view: JobView) -> list[BlindSpot]:
    comparison = view.comparison
    if len(view.members) < 2:
        return [_ONE_RANK if view.members else _NO_RANKS]
    spots = [HOST_CLOCK] * view.uses_host_clock
    if not view.end:
        return [*spots, _few_steps(0)]
    if comparison.has_no_calls:
        spots.append(_NO_CALLS)
    elif comparison.lacks_sends:
        spots.append(_NO_SENDS)
    if comparison.has_only_arrivals:
        spots.append(_ONLY_ARRIVALS)
    if not np.isfinite(comparison.busy).any() and spots:
        return spots
    return spots + _uncompared(view) + _too_noisy(view) + _unexplained(view)


def _few_steps(steps: int) -> BlindSpot:
    return BlindSpot(
        f"It takes {thresholds.MIN_STEPS} steps of like ranks to see a mildly slow one; there are {steps}.",
        "Record ten steps or more on every rank.",
    )


def _uncompared(view: JobView) -> list[BlindSpot]:
    comparison = view.comparison
    grid, like = comparison.grid, comparison.peers.like + 1
    compared = np.max([each.steps for name, each in comparison.signals.items() if name != "host"], axis=0)
    is_alone = (np.bincount(like)[like] == 1) | (like == 0)
    # The only rank of a stage is held to its own past, and its stage to the others.
    if comparison.peers.is_pipeline:
        compared = np.where(is_alone, comparison.past[2].steps, compared)
        is_alone &= compared < thresholds.MIN_STEPS
    spots = []
    if is_alone.any():
        ranks = listed([str(rank) for rank in grid.ranks[is_alone].tolist()])
        what = f"No other recorded rank is known to do the same work as rank {ranks}."
        spots.append(
            BlindSpot(what, "State the layout with --layout, or record ten steps or more of every rank.")
        )
    if not is_alone.all() and compared[~is_alone].max() < thresholds.MIN_STEPS:
        spots.append(_few_steps(int(compared[~is_alone].max())))
        compared[:] = thresholds.MIN_STEPS
    seen = int(np.count_nonzero(is_alone | (compared >= thresholds.MIN_STEPS)))
    world_size = max(view.world_size or 0, len(view.members))
    if seen < world_size:
        what = f"Only {seen} of {world_size} ranks could be compared, and any of the others may be slow."
        spots.append(
            BlindSpot(what, "Record every rank over the same steps, and check that all files arrive.")
        )
    return spots


def _unexplained(view: JobView) -> list[BlindSpot]:
    """A long gap that names nobody was taken for a wait. Then a finding should say for whom."""
    if view.episodes or not (ranks := with_long_gaps(view)):
        return []
    what = f"The gaps of rank {listed([str(rank) for rank in ranks])} are long, and may be a fault or a wait."
    remedy = (
        "Record more steps, and every call in which a rank can wait, custom kernels too, as a collective."
    )
    return [BlindSpot(what, remedy)]


def _too_noisy(view: JobView) -> list[BlindSpot]:
    # Few references, such as the optimizer alone, can hide a throttled card.
    unfit = ("host", "references") if "kernels" in view.comparison.signals else ("host",)
    signals = [each for name, each in view.comparison.signals.items() if name not in unfit]
    visible = np.expm1(min(series.visible(view.chance) for series in signals))
    if visible <= thresholds.MUST_SEE_EXCESS or signals[0].steps.max() < thresholds.MIN_STEPS:
        return []
    what = (
        f"The ranks' times vary so much that one which is less than {visible:.0%} slower would not stand out."
    )
    return [BlindSpot(what, "Record more steps, their kernels, or each step's `work`.")]
