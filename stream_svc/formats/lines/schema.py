"""The kinds of event line. docs/inputs.md describes them for those who write them."""

from typing import Annotated, Literal

import msgspec

from stream_svc.model.job import MAX_RANKS

FORMAT_VERSION = 1

# Room is left for sums of times in 64 bits.
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
CountOrUnknown = Annotated[int, msgspec.Meta(ge=-1, lt=1 << 62)]
Small = Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)]
Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
RankOrUnknown = Annotated[int, msgspec.Meta(ge=-1, lt=MAX_RANKS)]
Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]


class Line(msgspec.Struct, tag_field="kind", gc=False):
    pass


class LayoutKeys(msgspec.Struct):
    tp: Size = 1
    cp: Size = 1
    dp: Size | None = None
    pp: Size = 1
    ep: Size = 1
    order: str | None = None


class RankLine(Line, tag="rank"):
    rank: Rank
    v: Small = FORMAT_VERSION
    job: str | None = None
    attempt: str | None = None
    world_size: Size | None = None
    node: str | None = None
    device: Small | None = None
    clock: Literal["device", "host"] | None = None
    layout: LayoutKeys | None = None
    chip: str | None = None
    hccl_algo: str | None = None


class GroupLine(Line, tag="group"):
    group: str
    ranks: Annotated[tuple[Rank, ...], msgspec.Meta(min_length=1)]
    role: str | None = None


class TaskLine(Line, tag="task"):
    rank: Rank
    name: str
    start_ns: Count
    end_ns: Count
    stream: Small | None = None


class CollectiveLine(Line, tag="collective"):
    rank: Rank
    group: str
    op: str
    start_ns: Count
    end_ns: Count | None = None
    seq: CountOrUnknown | None = None
    bytes: CountOrUnknown | None = None
    algorithm: str | None = None
    peer: RankOrUnknown | None = None
    finished: bool = False
    overlapped: bool = False
    received_bytes: CountOrUnknown | None = None


class StepLine(Line, tag="step"):
    rank: Rank
    step: Count
    start_ns: Count
    end_ns: Count
    work: Annotated[float, msgspec.Meta(ge=-1, lt=1 << 62)] | None = None
    loader_ns: CountOrUnknown | None = None
    gc_ns: CountOrUnknown | None = None


class PhaseLine(Line, tag="phase"):
    rank: Rank
    name: str
    start_ns: Count
    end_ns: Count | None = None


class StackLine(Line, tag="stack"):
    rank: Rank
    time_ns: Count
    frames: tuple[str, ...]


class ExitLine(Line, tag="exit"):
    rank: Rank
    code: Small | None = None
    time_ns: Count | None = None
    error: str | None = None
    signal: Small | None = None
    by_launcher: bool = False


class HeartbeatLine(Line, tag="heartbeat"):
    rank: Rank
    time_ns: Count


class BlindSpotLine(Line, tag="blind_spot"):
    rank: Rank
    what: str
    remedy: str = ""
    hides_waits: bool = False


# Nearly all lines of a file: these are decoded straight into their types.
Frequent = TaskLine | CollectiveLine | StepLine

# By their `plain` spelling, which has no underscores.
KINDS: dict[str, type[Line]] = {
    str(kind.__struct_config__.tag).replace("_", ""): kind for kind in Line.__subclasses__()
}
