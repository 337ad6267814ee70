"""Progress on standard error, shown only once the work has proved to be long."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from stream_svc.sources.watcher import Watcher

log = logging.getLogger(__name__)

QUIET_S = 1.0
TERMINAL_EVERY_S = 0.2
LOG_EVERY_S = 5.0


@contextlib.contextmanager
def progress() -> Iterator[Callable[[Watcher], None]]:
    """Gives a function to call often: it keeps a status line on a terminal, and logs elsewhere."""
    status = None
    if sys.stderr.isatty():
        from rich.console import Console  # slow to load, and only a terminal needs it
        from rich.live import Live

        status = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    due_s = time.monotonic() + (QUIET_S if status else LOG_EVERY_S)

    def update(watcher: Watcher) -> None:
        nonlocal due_s
        if time.monotonic() < due_s or not watcher.busy:
            return
        due_s = time.monotonic() + (TERMINAL_EVERY_S if status else LOG_EVERY_S)
        done = watcher.inputs - watcher.inputs_behind
        line = f"read {done} of {watcher.inputs} inputs; at least {watcher.behind_bytes / 1e6:,.0f} MB to go"
        if status:
            status.start()
            status.update(line, refresh=True)
        else:
            log.info("%s", line)

    try:
        yield update
    finally:
        if status:
            status.stop()
