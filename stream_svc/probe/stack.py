"""Where the training thread stands, when it makes no progress."""

from __future__ import annotations

import os
import sys
from types import FrameType

from stream_svc.probe.files import line

# The first stack is written after this long without progress; the pauses then double up to the longest.
QUIET_NS = 1_500_000_000
LONGEST_PAUSE_NS = 10_000_000_000
# Frames in a stack. Of PyTorch's own only the innermost stay, so that the script's line is near the top.
MAX_FRAMES = 32
MAX_TORCH_FRAMES = 3
PROBE_FOLDER = os.path.dirname(__file__) + os.sep


class StackWatch:
    def __init__(self, rank: int, thread: int, now_ns: int) -> None:
        self.thread = thread
        self.progress_ns = now_ns
        self._rank = rank
        self._due_ns = now_ns + QUIET_NS

    def progressed(self, time_ns: int) -> None:
        if time_ns > self.progress_ns:
            self.progress_ns, self._due_ns = time_ns, time_ns + QUIET_NS

    def lines(self, now_ns: int) -> list[str]:
        if now_ns < self._due_ns:
            return []
        self._due_ns = now_ns + min((now_ns - self.progress_ns) // 2, LONGEST_PAUSE_NS)
        frames = _describe(sys._current_frames().get(self.thread))
        return [line({"kind": "stack", "rank": self._rank, "time_ns": now_ns, "frames": frames})]


def folder_of_torch() -> str:
    return os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "torch/") + os.sep


def _describe(frame: FrameType | None) -> list[str]:
    torch_folder = folder_of_torch()
    frames: list[str] = []
    innermost = True
    while frame is not None and len(frames) < MAX_FRAMES:
        path = frame.f_code.co_filename
        in_torch, in_probe = path.startswith(torch_folder), path.startswith(PROBE_FOLDER)
        innermost = innermost and (in_torch or in_probe)
        noise = in_probe or path.startswith("<frozen importlib") or (in_torch and not innermost)
        if not noise and (not in_torch or len(frames) < MAX_TORCH_FRAMES):
            frames.append(f"{path}:{frame.f_lineno} in {frame.f_code.co_name}")
        frame = frame.f_back
    return frames
