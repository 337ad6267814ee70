"""How the process is about to end, which Python does not tell `atexit`: its status and its exception."""

from __future__ import annotations

import functools
import opcode
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from stream_svc.probe.guard import harmless
from stream_svc.probe.stack import PROBE_FOLDER, folder_of_torch

# Characters of an exception's message.
MAX_MESSAGE = 500


class ExitWatch:
    def __init__(self) -> None:
        self._outermost: FrameType | None = None
        self._requested: int | None = None
        self._in_worker = False
        self._wrapped = False
        self._seen: tuple[str, int] | None = None  # an exception that was being handled, and when
        self._exit_error: str | None = None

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
                # `torch.multiprocessing` and many scripts catch the exception, and exit while handling it.
                self._exit_error = self.note_exception()
            plain_exit(status)

        sys.exit = noting_exit

    def note_exception(self) -> str | None:
        """A script that cleans up may exit long after it failed, and after the peers that this broke."""
        with harmless("the exception is not reported"):
            error = _describe(sys.exc_info()[1])
            if error is not None and (self._seen is None or self._seen[0] != error):
                self._seen = error, time.time_ns()
            return error
        return None

    def fields(self) -> dict[str, Any]:
        """Of the `exit` line."""
        code, error = self._code(), None
        if code != 0:
            uncaught = getattr(sys, "last_value", None)
            error = self.note_exception() or _describe(uncaught) or self._exit_error
        failed_ns = self._seen[1] if self._seen and self._seen[0] == error else time.time_ns()
        interrupt = int(signal.SIGINT) if error and error.startswith("KeyboardInterrupt") else None
        return {"code": code, "error": error, "signal": interrupt, "time_ns": failed_ns}

    def _code(self) -> int | None:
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


def _describe(error: BaseException | None) -> str | None:
    """`Type: message (file:line)`, with the innermost place outside PyTorch."""
    if error is None or isinstance(error, SystemExit):
        return None
    try:
        message = " ".join(str(error).split())[:MAX_MESSAGE]
    except Exception:
        message = ""
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    places = [f"{frame.f_code.co_filename}:{at}" for frame, at in traceback.walk_tb(error.__traceback__)]
    outside = [place for place in places if not place.startswith((folder_of_torch(), PROBE_FOLDER))]
    return f"{text} ({(outside or places)[-1]})" if places else text
