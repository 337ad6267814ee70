"""A data stream on its way to the disk: due, then gathered, then appended to numbered slices."""

from collections import deque
from pathlib import Path

from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.script import Words
from stream_svc.simulator.cluster import Floats


def mark_done(path: Path, more: str = "") -> None:
    path.with_name(path.name + ".done").write_text(f"filesize:{path.stat().st_size}\n{more}")


class SlicedStream:
    def __init__(self, stem: Path, form: CaptureFormat, burst_bytes: int = 0) -> None:
        self._stem, self._form, self._burst_bytes = stem, form, burst_bytes
        self._waiting: deque[tuple[Floats, Words]] = deque()
        self._gathered = bytearray()
        self._record_bytes = 1
        self._slice = self._slice_bytes = 0

    def queue(self, due: Floats, records: Words) -> None:
        """`due` ascends, also from one call to the next."""
        if len(due):
            self._record_bytes = records[0].nbytes
            self._waiting.append((due, records))

    def flush(self, until: float) -> None:
        while self._waiting:
            due, records = self._waiting.popleft()
            count = int(due.searchsorted(until, side="right"))
            if count:
                self._gathered += records[:count].data
            if count < len(due):
                self._waiting.appendleft((due[count:], records[count:]))
                break
        burst = max(self._burst_bytes // self._record_bytes, 1) * self._record_bytes
        self._write_gathered(len(self._gathered) // burst * burst)

    def write(self, data: bytes | memoryview) -> None:
        """Append at once. A slice closes after the write that fills it, so its size varies."""
        most = self._form.slice_bytes // self._record_bytes * self._record_bytes
        for first in range(0, len(data), most):
            with self._path(self._slice).open("ab") as file:
                self._slice_bytes += file.write(data[first : first + most])
            if self._slice_bytes >= self._form.slice_bytes:
                self._close_slice()

    def finish(self) -> None:
        self._write_gathered(len(self._gathered))
        if self._slice_bytes:
            self._close_slice()

    def _write_gathered(self, size: int) -> None:
        if size:
            gathered, self._gathered = self._gathered, self._gathered[size:]
            self.write(memoryview(gathered)[:size])

    def _path(self, number: int, suffix: str = "") -> Path:
        return self._stem.with_name(f"{self._stem.name}.slice_{number}{suffix}")

    def _close_slice(self) -> None:
        mark_done(self._path(self._slice), "starttime:0\nendtime  :0\n")
        keep = self._form.keep_slices
        if keep is not None and self._slice >= keep and "unaging" not in self._stem.name:
            self._path(self._slice - keep).unlink()
            self._path(self._slice - keep, ".done").unlink()
        self._slice += 1
        self._slice_bytes = 0
