"""Marks the steps that declared phases touch, and adds up those phases in which a rank does not train."""

from collections.abc import Iterable
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from stream_svc.model.activity import Phase
from stream_svc.model.arrays import MAX_TIME
from stream_svc.model.columns import Rows
from stream_svc.model.summary import PhaseTimes, StepFlag

# An evaluation counts as training.
_COUNTED = ("startup", "compile", "checkpoint")


def phase_flags(phases: Iterable[Phase], steps: Rows, earlier_end_ns: Rows) -> Rows:
    """For each step. `earlier_end_ns` holds the end of the step before these, if there is one."""
    ends, flags = steps["end_ns"], np.zeros(len(steps), np.uint8)
    starts = ends - steps["span_ns"]
    ends_before = np.concatenate((starts[:1], earlier_end_ns, ends))[-len(ends) - 1 : -1]
    for phase in phases:
        end_ns = MAX_TIME if phase.end_ns is None else phase.end_ns
        begun = ends > phase.start_ns
        overlaps, follows = begun & (starts < end_ns), begun & (ends_before < end_ns) & (end_ns <= starts)
        flags[overlaps] |= np.uint8(StepFlag.PHASE)
        flags[follows] |= np.uint8(StepFlag.AFTER_PHASE)
        if phase.name == "checkpoint":
            flags[overlaps | follows] |= np.uint8(StepFlag.CHECKPOINT)
    return flags


def with_phases(times: PhaseTimes | None, phases: Iterable[Phase], step_ns: int | None) -> PhaseTimes | None:
    """`phases` may repeat earlier ones. `step_ns` is the start of the first step that came with them."""
    for phase in sorted((each for each in phases if each.name in _COUNTED), key=attrgetter("start_ns")):
        if times is None:
            start_ns = phase.start_ns
            times = PhaseTimes(began_ns=start_ns, until_ns=start_ns, is_starting=phase.name == "startup")
        if step_ns is not None and phase.start_ns >= step_ns:
            times = _started(times, step_ns)
        if phase.end_ns is None:
            return times  # those that follow may lie within it
        added_ns = phase.end_ns - max(phase.start_ns, times.until_ns)
        if added_ns > 0 and phase.name == "checkpoint":
            times = replace(times, checkpoint_ns=times.checkpoint_ns + added_ns, until_ns=phase.end_ns)
        elif added_ns > 0:
            times = replace(times, startup_ns=times.startup_ns + added_ns, until_ns=phase.end_ns)
    return times if times is None or step_ns is None else _started(times, step_ns)


def _started(times: PhaseTimes, step_ns: int) -> PhaseTimes:
    """A declared start-up lasts until the first step: the model is built and loaded in between."""
    if not times.is_starting or step_ns < times.until_ns:
        return replace(times, is_starting=False)
    return PhaseTimes(began_ns=times.began_ns, until_ns=step_ns, startup_ns=step_ns - times.began_ns)
