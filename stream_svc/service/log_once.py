"""Logs a problem the first time it is seen, so that a lasting one does not fill the disk."""

import logging
from collections.abc import Hashable

from stream_svc.model.bounded import BoundedDict
from stream_svc.model.read_stats import Notice

# Problems that are remembered; past it the oldest may be logged again.
MAX_REMEMBERED = 10_000


class LogOnce:
    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._seen = BoundedDict[Hashable, None](MAX_REMEMBERED)

    def log(self, key: Hashable, message: str, level: int = logging.WARNING) -> None:
        if key not in self._seen:
            self._seen[key] = None
            self._logger.log(level, "%s", message)

    def notice(self, notice: Notice) -> None:
        message = f"{notice.path}: {notice.message}"
        if notice.level == "warning":
            self.log((notice.path, notice.reason), message)
        else:  # every rank's file earns the same advice
            self.log((notice.reason, notice.message), message, logging.INFO)
