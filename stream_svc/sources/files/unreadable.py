"""The files and folders that cannot be read now. Readers report one at each try; it is listed once."""

import os
import re

from stream_svc.model.read_stats import Notice, ReadStats
from stream_svc.sources.files.content import read_head

REASON = "unreadable"
# Far more than one node's ranks have, and few enough to try in a millisecond or two.
MAX_LISTED = 512
# An unreadable file cannot be recognised by content. One that is not named so is most likely no input.
INPUT_NAME = re.compile(
    r"\.(jsonl|ndjson)\b|trace|dump.*\d$|^(msmonitor|msprof|ascend_|op_summary)", re.IGNORECASE
)


def check_readable(path: str | os.PathLike[str]) -> None:
    """Raises OSError for a file or folder that is there and cannot be read."""
    try:
        if os.path.isdir(path):
            os.scandir(path).close()
        else:
            read_head(os.fspath(path), 1)
    except (FileNotFoundError, NotADirectoryError):
        pass


def read_error(path: str | os.PathLike[str]) -> OSError | None:
    try:
        check_readable(path)
    except OSError as error:
        return error
    return None


class UnreadableFiles:
    def __init__(self) -> None:
        self.notices: dict[str, Notice] = {}  # by path

    def take_from(self, stats: ReadStats) -> None:
        """Leaves in `stats` the notices of files that can be opened, whose fault lies within them."""
        if not stats.rejected.get(REASON):
            return
        taken = [
            notice
            for notice in stats.notices
            if notice.reason == REASON and (notice.path in self.notices or read_error(notice.path))
        ]
        for notice in taken:
            stats.notices.remove(notice)
            if len(self.notices) < MAX_LISTED:
                self.notices.setdefault(notice.path, notice)
        if left := sum(notice.reason == REASON for notice in stats.notices):
            stats.rejected[REASON] = left
        else:
            del stats.rejected[REASON]

    def drop_readable(self) -> None:
        self.notices = {path: notice for path, notice in self.notices.items() if read_error(path)}
