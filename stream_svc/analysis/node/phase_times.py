"""Adds up the declared phases in which a rank does not train. An evaluation counts as training."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from stream_svc.model.activity import Phase
from stream_svc.model.summary import PhaseTimes

_COUNTED = ("startup", "compile", "checkpoint")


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
