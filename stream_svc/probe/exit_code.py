"""The status that the process is about to end with, which Python does not tell `atexit`."""

from __future__ import annotations

import functools
import opcode
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class ExitWatch:
    def __init__(self) -> None:
        self._outermost: FrameType | None = None
        self._requested: int | None = None
        self._in_worker = False
        self._wrapped = False

    def watch(self, finish: Callable[[], None]) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None:
            self._outermost, frame = frame, frame.f_back
        if not self._wrapped:
            self._wrapped = True
            self._wrap_exit()
        # A forked worker of `multiprocessing` ends without `atexit`, but runs these finalizers.
        multiprocessing = sys.modules.get("multiprocessing")
        self._in_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
        if self._in_worker:
            sys.modules["multiprocessing.util"].Finalize(None, finish, exitpriority=0)

    def _wrap_exit(self) -> None:
        plain_exit = sys.exit

        @functools.wraps(plain_exit)
        def noting_exit(status: Any = None, /) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._requested = _number(status)
            plain_exit(status)

        sys.exit = noting_exit

    def code(self) -> int | None:
        """None when the script itself raised SystemExit, whose status is out of sight by now."""
        error = sys.exc_info()[1]
        if error is not None:
            return _number(error.code) if isinstance(error, SystemExit) else 1
        if self._in_worker:
            return self._requested or 0
        frame = self._outermost
        if frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return 0
        # Python sets this when it prints an uncaught exception.
        return 1 if hasattr(sys, "last_value") else self._requested


def _number(status: object) -> int:
    if status is None:
        return 0
    return status & 0xFF if isinstance(status, int) else 1
