import msgspec

from stream_svc.model.ops import Op


class CallStats(msgspec.Struct, frozen=True, kw_only=True):
    """Calls of one group that share an op, a reported algorithm and a size class.

    Where the members of a call report different algorithms, each algorithm has a row.
    """

    group: int  # `Group.key`
    op: Op
    algorithm: str | None
    size_class: str | None  # of `ops.SIZE_CLASSES`; None when the size is unknown
    reporters: tuple[int, ...]  # a few of the ranks that reported this algorithm
    calls: int  # lined up across ranks, so that the waiting is known; may be 0
    bytes: int  # the full buffers of those calls
    transfer_ns: int  # the sum of their shortest durations
    fastest_bytes: int = 0  # the call with the highest bandwidth: where few members were captured,
    fastest_ns: int = 0  # the others' shortest durations still hold waiting
