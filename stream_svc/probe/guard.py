"""Failures of the probe cost telemetry and one warning, never the job."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_warned: set[str] = set()


def warn_once(consequence: str, cause: object) -> None:
    if consequence in _warned:
        return
    _warned.add(consequence)
    text = " ".join(f"stream-svc probe: {consequence}: {cause}".split())
    # Not `warnings` or `logging`: a script may turn the one into errors and has its own use for the other.
    with contextlib.suppress(OSError):
        os.write(2, "".join(filter(str.isprintable, text)).encode(errors="replace") + b"\n")


@contextlib.contextmanager
def harmless(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(consequence, f"{type(error).__name__}: {error}")
