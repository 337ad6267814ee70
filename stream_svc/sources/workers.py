"""Forked processes that run calls of a fixed list, and send back the results.

Each has a pipe of its own, whose end shows that it has died. The standard library's pools share one pipe,
and hang if a worker is killed while it writes there.
"""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

# A worker is given its next calls in advance, so that it goes on while this process is busy.
CALLS_A_WORKER = 3


class WorkerLostError(Exception):
    pass


class WorkerDiedError(WorkerLostError):
    pass


def may_fork() -> bool:
    """A child would inherit the locks of other threads, and a pool's own worker may have no children."""
    pools = sys.modules.get("multiprocessing")
    return threading.active_count() == 1 and not (pools and pools.current_process().daemon)


class Workers:
    """Ask `may_fork` first. A call that raises gives None."""

    def __init__(self, count: int, calls: Sequence[Callable[[], Any]]) -> None:
        import multiprocessing  # slow to load, and most runs start no worker

        self.count = count
        self._processes: list[BaseProcess] = []
        self._given: dict[Connection, list[int]] = {}
        context = multiprocessing.get_context("fork")
        # Ctrl-C reaches the workers too. They keep it blocked, and this process ends them.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for _ in range(count):
                ours, theirs = context.Pipe()
                self._given[ours] = []
                with theirs:
                    process = context.Process(target=self._serve, args=(theirs, calls), daemon=True)
                    process.start()
                self._processes.append(process)
        except OSError as error:
            self.close()
            raise WorkerLostError(f"cannot start a worker: {error.strerror}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    @property
    def running(self) -> list[int]:
        return [number for numbers in self._given.values() for number in numbers]

    @property
    def has_room(self) -> bool:
        return any(len(numbers) < CALLS_A_WORKER for numbers in self._given.values())

    def begin(self, number: int) -> None:
        pipe = min(self._given, key=lambda pipe: len(self._given[pipe]))
        self._given[pipe].append(number)
        with contextlib.suppress(OSError):  # `finished` finds that it has died
            pipe.send(number)

    def finished(self, *, wait: bool) -> dict[int, Any]:
        """New results, by the number of their call."""
        from multiprocessing import connection

        ready = connection.wait(self._given, None if wait else 0)
        try:
            results = {pipe: pipe.recv() for pipe in self._given if pipe in ready}
        except Exception as error:  # after any, the pipe may be out of step
            raise WorkerDiedError("a worker has died, perhaps for lack of memory") from error
        return {self._given[pipe].pop(0): result for pipe, result in results.items()}

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for pipe in self._given:
            pipe.close()

    def _serve(self, pipe: "Connection", calls: Sequence[Callable[[], Any]]) -> None:
        for inherited in self._given:  # so that the pipe ends when the parent does
            inherited.close()
        results: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # A result is larger than the pipe, so sending waits for the parent.
        threading.Thread(target=_send_each, args=(results, pipe), daemon=True).start()
        with contextlib.suppress(EOFError, OSError):
            while True:
                results.put(_pickled_result(calls[pipe.recv()]))


def _pickled_result(call: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(call(), pickle.HIGHEST_PROTOCOL)
    except Exception:  # the parent repeats the call, and reports what it raises
        return pickle.dumps(None)


def _send_each(results: queue.SimpleQueue[bytes], pipe: "Connection") -> None:
    try:
        while True:
            pipe.send_bytes(results.get())
    finally:  # the parent has gone, or would wait for ever
        os._exit(1)
