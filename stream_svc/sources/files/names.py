"""What a file's name says, and how a path is shown."""

import re
from pathlib import Path

from stream_svc.model.text import clipped

MAX_PATH_CHARS = 1024

_ROTATED = r"([.-][\d.-]+)?(\.gz)?$"
LINES_NAME = re.compile(r"\.(jsonl|ndjson)" + _ROTATED, re.IGNORECASE)
TEXT_NAME = re.compile(r"(\.(jsonl|ndjson|json|log|txt|out)|^[^.]*event[^.]*)" + _ROTATED, re.IGNORECASE)
_TEMPORARY = re.compile(r"^\.|^~\$|\.(tmp|part|partial|filepart|crdownload)$|-(wal|shm|journal)$", re.I)


def display_path(path: str | Path) -> str:
    """Valid Unicode of a bounded length, fit for a report."""
    return clipped(str(path), MAX_PATH_CHARS)


def is_temporary(name: str) -> bool:
    """Copying tools fill a file under such a name and then rename it. Spreadsheets and SQLite use others."""
    return _TEMPORARY.search(name) is not None
