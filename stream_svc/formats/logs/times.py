"""The times in logs. They are local and name no zone, so they are taken to be in this machine's."""

import re
from datetime import datetime

_FULL = re.compile(r"(\d{4})-(\d\d)-(\d\d)[-_ ](\d\d):(\d\d):(\d\d)")
# As in `[E626 06:24:44.903` and `W1225 17:11:02.780`: the month, the day and the time.
_GLOG = re.compile(r"\b[IWEF](\d{1,2})(\d\d) (\d\d):(\d\d):(\d\d)\.")
_DAY_NS = 86_400 * 10**9


def full_time_ns(text: str) -> int | None:
    match = _FULL.search(text)
    return _unix_ns(*map(int, match.groups())) if match else None


def glog_time_ns(text: str, written_ns: int) -> int | None:
    """It has no year, and is the last such time before the file was written."""
    if not (match := _GLOG.search(text)):
        return full_time_ns(text)
    year = 1970 + written_ns // (365 * _DAY_NS)
    times = (_unix_ns(each, *map(int, match.groups())) for each in (year + 1, year, year - 1, year - 2))
    return next((each for each in times if each and each <= written_ns + 2 * _DAY_NS), None)


def _unix_ns(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int | None:
    try:
        time_ns = int(datetime(year, month, day, hour, minute, second).timestamp()) * 10**9
    except (ValueError, OverflowError, OSError):
        return None
    return time_ns if 0 < time_ns < 1 << 61 else None
