"""Makes a PyTorch process report its steps, collectives and stalls as event lines.

This package runs inside training, on Python 3.9 or later, with the standard library alone.
Its public names are `start`, `step` and `phase`. None of them raises on the probe's account.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from stream_svc.probe import hooks
from stream_svc.probe.guard import harmless, warn_once
from stream_svc.probe.settings import DEFAULT_MAX_DISK_MIB, Settings

__all__ = ["phase", "start", "step"]


def start(
    out: str | os.PathLike[str] | None = None,
    *,
    job: str | None = None,
    node: str | None = None,
    timing: bool = False,
    mspti: bool = False,
    buffer: int | None = None,
    max_disk_mib: int = DEFAULT_MAX_DISK_MIB,
) -> None:
    """Report under `out`, or under STREAM_SVC_OUT. Best called before `init_process_group`.

    Imports `torch.distributed`. A second call, or one under `stream-svc exec`, does nothing.
    """
    with harmless("the probe did not start"):
        settings = Settings.from_launcher()
        if settings is None:
            folder = out or os.environ.get("STREAM_SVC_OUT")
            if not folder:
                raise ValueError("give start() a folder, or set STREAM_SVC_OUT")
            settings = Settings(os.path.abspath(folder), job, node, timing, mspti, buffer, max_disk_mib)
        hooks.install(settings)


def step(work: int | None = None) -> None:
    """Mark the end of a training step. From the first call on, optimizers no longer do.

    `work` is the step's tokens on this rank, or any count that its work grows with.
    """
    if work is not None and not (isinstance(work, int) and 0 <= work < 1 << 62):
        # Turning a tensor into a number would make the host wait for the device.
        warn_once("the work given to step() is left out", "it must be an int, and not negative")
        work = None
    hooks.marks.step_by_script(None if work is None else int(work))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Mark a pause that is no stall, such as a checkpoint. Use it in `with`, or as a decorator."""
    opened = hooks.marks.open_phase(str(name))
    try:
        yield
    finally:
        hooks.marks.close_phase(opened)
