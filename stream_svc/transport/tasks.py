"""Two patterns of asyncio that the services share."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

RECANCEL_S = 0.2


async def pause(event: asyncio.Event, seconds: float) -> None:
    """Sleep, but no longer than until `event` is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def alongside(main: Coroutine[Any, Any, Result], *helpers: Coroutine[Any, Any, None]) -> Result:
    """The result of `main`. Helpers run until then, and the failure of one is raised as it is."""
    first = asyncio.create_task(main)
    running: set[asyncio.Task[Any]] = {first, *map(asyncio.create_task, helpers)}
    tasks = list(running)
    try:
        while not first.done():
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done - {first}:
                task.result()
        return first.result()
    finally:
        # Before Python 3.12, `wait_for` swallows a cancellation that coincides with its result.
        while running := {task for task in running if task.cancel()}:
            await asyncio.wait(running, timeout=RECANCEL_S)
        for task in tasks:
            if not task.cancelled():
                task.exception()
