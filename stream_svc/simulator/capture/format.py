"""The variants of a raw capture. The defaults are those of a real training job on a 910B."""

from dataclasses import dataclass
from typing import Literal, get_args

from stream_svc.model.errors import InputError
from stream_svc.simulator.spec import require_choice, require_range

Stars = Literal["v4", "v6"]
IdMode = Literal["expanded", "plain", "split", "swapped"]
Dispatch = Literal["ffts", "tasks", "vector", "aicpu"]

TWO_MIB = 2 << 20
LAST_TASK_ID = 65_534  # of a V4 stream, before it wraps


@dataclass(frozen=True, kw_only=True)
class CaptureFormat:
    stars: Stars = "v4"
    ids: IdMode = "expanded"  # how V4 packs stream and task; all but the first are without stream expansion
    dispatch: Dispatch | None = None  # of collectives; FFTS+ on V4, one task at a time on V6
    early_wait: bool = False  # an AI CPU's first task is a wait, which begins once its stream is idle
    level: int = 1
    first_task_id: int = 1  # on every stream; a high one brings the wrap near

    burst_bytes: int = TWO_MIB  # a device stream reaches the disk in pieces of this size; 0 is at once
    slice_bytes: int = TWO_MIB
    keep_slices: int | None = None  # closed slices that aging leaves of each stream; None is all

    step_marks: bool = False
    rank_id: bool = False  # in info.json, in place of -1
    metadata: bool = False  # layout and groups, in profiler_metadata.json
    finish: bool = True  # False leaves it in progress: no end_info, and the last device data held back

    def __post_init__(self) -> None:
        require_choice("stars", self.stars, get_args(Stars))
        require_choice("ids", self.ids, get_args(IdMode))
        require_choice("dispatch", self.dispatch, (None, *get_args(Dispatch)))
        require_choice("level", self.level, (0, 1))
        require_range("first_task_id", self.first_task_id, 1, LAST_TASK_ID)
        require_range("burst_bytes", self.burst_bytes, 0)
        require_range("slice_bytes", self.slice_bytes, 256)
        if self.keep_slices is not None:
            require_range("keep_slices", self.keep_slices, 1)
        if self.early_wait and self.dispatch != "aicpu":
            raise InputError("early_wait needs aicpu dispatch")
        if self.v6 and self.dispatch in ("ffts", "aicpu"):
            raise InputError(f"{self.dispatch} dispatch is written only for V4; with V6 use tasks or vector")

    @property
    def v6(self) -> bool:
        return self.stars == "v6"

    def dispatch_of(self, *, point_to_point: bool) -> Dispatch:
        if self.dispatch is None or (self.dispatch == "vector" and point_to_point):
            return "tasks" if self.v6 else "ffts"
        return self.dispatch
