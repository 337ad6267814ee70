"""What the user knows about a job and the data may not say. It wins over what the sources report."""

from collections.abc import Callable

import msgspec

from stream_svc.model.job import LayoutHint


class HcclOptions(msgspec.Struct, frozen=True, kw_only=True):
    chip: str | None = None
    hccl_algo: str | None = None  # the empty string: known to be unset
    rank_table: Callable[[], str | None] | None = None  # gives the file's present text, if it has any
    link_speeds: tuple[tuple[str, float], ...] = ()  # GB/s by kind of link


class AnalysisOptions(msgspec.Struct, frozen=True, kw_only=True):
    layout: LayoutHint | None = None
    hccl: HcclOptions = HcclOptions()
    window_s: float = 5.0
    expire_s: float = 600.0
    retention_days: float = 90  # of incidents
