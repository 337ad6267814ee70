"""What every service needs: a worker thread, and an orderly end on a signal."""

import asyncio
import concurrent.futures
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)

# From a signal to giving up on unfinished work. Supervisors are promised an exit within 5 s.
DRAIN_S = 3.5

Result = TypeVar("Result")


class WorkerThread:
    """Runs calls in order on one thread. Unlike an executor's, a thread stuck on a dead disk lets us exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="worker", daemon=True).start()

    async def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self._calls.put(call)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()


def run_until_signalled(
    service: Callable[[asyncio.Event], Coroutine[Any, Any, object]], *, must_clean_up: bool = False
) -> None:
    """Run `service(stop)`. SIGTERM or SIGINT sets `stop`; what is not done within `DRAIN_S` is cancelled.

    A second later the process ends, unless it `must_clean_up`.
    """

    async def main() -> None:
        stop = asyncio.Event()
        loop = asyncio.get_running_loop()
        deadline = asyncio.timeout(None)

        def on_signal() -> None:
            if not stop.is_set():
                stop.set()
                deadline.reschedule(loop.time() + DRAIN_S)
                if not must_clean_up:
                    _exit_after(DRAIN_S + 1)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal)
        try:
            async with deadline:
                await service(stop)
        except TimeoutError:
            log.warning("stopped before all work was done")

    asyncio.run(main())


def _exit_after(seconds: float) -> None:
    """Python waits at exit for a thread that is still connecting to a broker that does not answer."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
