"""`ts_track.data`: flips, which begin a stream's task ids anew, and the framework's step marks."""

from stream_svc.formats.capture.records import Records, fields
from stream_svc.model.columns import Columns

_FLIP = 14
_MARK = 10
_STEP_START = 60000
_STEP_END = 60001


def flips(records: Records) -> Columns:
    return fields(records[records[:, 1] == _FLIP], tick=(8, "i8"), stream=(16, "u2"))


def step_marks(records: Records, *, v6: bool) -> Columns:
    marks = fields(
        records[records[:, 1] == _MARK], tick=(8, "i8"), step=(16, "i8"), mark=(32 if v6 else 36, "u2")
    )
    marks["is_end"] = marks["mark"] == _STEP_END
    return marks.where(marks["is_end"] | (marks["mark"] == _STEP_START))
