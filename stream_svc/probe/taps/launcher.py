"""In the process of torchrun or `torch.multiprocessing.spawn`: reports workers that died without a word."""

from __future__ import annotations

import atexit
import importlib
import os
import signal
import threading
import time
from typing import Any

from stream_svc.probe.guard import harmless
from stream_svc.probe.last_call import FOLDER_VARIABLE, finish_file
from stream_svc.probe.patching import Function, replace, when_imported

# Seconds that the launcher waits for a report to be written, should the disk hang.
MAX_WRITE_WAIT_S = 1.0
_NOT_REPORTED = "a worker's death by a signal is not reported"


class Deaths:
    def __init__(self) -> None:
        self._folder: str | None = None
        self._owner = 0
        self._stopping_with: set[int] = set()  # the signals that the launcher itself is sending

    def tap(self) -> None:
        def patch_torchrun(module: Any) -> None:
            replace(module.PContext, "start", self._starting)
            replace(module.PContext, "close", self._closing)

        def patch_spawn(module: Any) -> None:
            replace(module, "start_processes", self._starting, "torch.multiprocessing")

        when_imported("torch.distributed.elastic.multiprocessing.api", patch_torchrun, _NOT_REPORTED)
        when_imported("torch.multiprocessing.spawn", patch_spawn, _NOT_REPORTED)

    def _starting(self, plain: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            self._stopping_with = set()
            if self._folder is None:
                with harmless(_NOT_REPORTED):
                    self._watch_children()
            return plain(*args, **kwargs)

        return start

    def _closing(self, plain: Function) -> Function:
        def close(*args: Any, **kwargs: Any) -> Any:
            sent = kwargs.get("death_sig", args[1] if len(args) > 1 else None)
            self._stopping_with |= {sent or signal.SIGTERM, signal.SIGKILL}
            return plain(*args, **kwargs)

        return close

    def _watch_children(self) -> None:
        def reaping(plain: Function) -> Function:
            def reap(process: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = plain(process, *args, **kwargs)
                if process.returncode is not None:
                    with harmless(_NOT_REPORTED):
                        self._report(process.pid, process.returncode)
                return result

            return reap

        # In memory if possible, so that a worker never waits for a page to be written back.
        parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self._folder = importlib.import_module("tempfile").mkdtemp(prefix="stream-svc-", dir=parent)
        self._owner = os.getpid()
        atexit.register(self._remove_folder)
        replace(importlib.import_module("subprocess").Popen, "_handle_exitstatus", reaping)
        child = importlib.import_module("multiprocessing.popen_fork").Popen
        replace(child, "poll", reaping)
        replace(child, "_send_signal", self._closing)
        os.environ[FOLDER_VARIABLE] = str(self._folder)

    def _remove_folder(self) -> None:
        if os.getpid() == self._owner:
            importlib.import_module("shutil").rmtree(self._folder, ignore_errors=True)

    def _report(self, pid: int, status: int) -> None:
        path = os.path.join(self._folder or "", str(pid))
        if not os.path.exists(path):  # it is no worker, or has written its own exit
            return
        ending: dict[str, Any] = {"code": status} if status >= 0 else {"signal": -status}
        ending |= {"by_launcher": -status in self._stopping_with or None, "time_ns": time.time_ns()}

        def write() -> None:
            with harmless(_NOT_REPORTED):
                finish_file(path, ending)

        writer = threading.Thread(target=write, name="stream-svc-probe", daemon=True)
        writer.start()
        writer.join(MAX_WRITE_WAIT_S)
