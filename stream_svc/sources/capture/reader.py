"""Raw captures of the Ascend profiler, finished or being written. Each `device_<N>` folder is one input."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from stream_svc.formats.capture import streams
from stream_svc.matching.capture import CaptureMatcher
from stream_svc.matching.naming.hold_timeout import QUIET_S
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote
from stream_svc.model.state import Shape
from stream_svc.sources.capture.control import ControlFiles
from stream_svc.sources.capture.feed import HOSTLESS_S, SETTLE_S, CaptureFeed, CaptureFeedState
from stream_svc.sources.capture.ranks import RankFinder
from stream_svc.sources.capture.slices import SliceFolder
from stream_svc.sources.files.listing import list_folder
from stream_svc.sources.files.names import display_path
from stream_svc.sources.read_profiles import ReadProfiles
from stream_svc.sources.reader import Claim, Folder, InputKind, ReadOptions, ReadResult

# Control files that are missing or damaged for this long are reported. With a warm-up, one comes late.
CONTROL_WAIT_S = 30.0
# A capture that has `end_info` but lacks a `.done` is over once its files have lain still this long.
UNFINISHED_SETTLE_S = 4.0

_HOST_FILES = (streams.DICTIONARY, *streams.HOST_STREAMS)
_DEVICE_FOLDER = re.compile(r"device_(\d{1,4})", re.ASCII)
_DEVICE_FILE = re.compile(r"(?:info\.json|dev_start\.log|host_start\.log|start_info)\.(\d{1,4})", re.ASCII)


class CaptureReaderState(Shape):
    capture: CaptureFeedState | None = None  # until the control files have been read
    complained: bool = False  # of the control files


class CaptureReader:
    def __init__(
        self, files: ControlFiles, options: ReadOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._files, self._options, self._clock = files, options, clock
        self._origin = display_path(files.folder)
        self._opened_s = clock()
        self._capture: CaptureFeed | None = None
        self._ended_s: float | None = None
        self.load(CaptureReaderState())

    def load(self, state: CaptureReaderState) -> None:
        self._state = state
        self._feed_state = feed = state.capture or CaptureFeedState()
        self._device = SliceFolder(self._files.folder / "data", streams.DEVICE_STREAMS, feed.device)
        self._host = SliceFolder(self._files.host / "data", _HOST_FILES, feed.host)

    def save(self) -> CaptureReaderState:
        return replace(self._state, capture=self._capture.save()) if self._capture else self._state

    def poll(self, *, final: bool) -> ReadResult:
        now_s = self._clock()
        ended = final or self._has_ended(now_s)
        if self._capture is None:
            if not final:
                self._files.check_readable()
            return self._start(now_s, ended)
        return self._capture.poll(now_s, final=final, ended=ended)

    def _refresh(self, now_s: float) -> None:
        for folder in (self._device, self._host):
            with contextlib.suppress(OSError):
                folder.refresh(now_s, final=False)

    def _has_ended(self, now_s: float) -> bool:
        marks = self._files.end_marks()
        if not any(marks):
            return False
        if self._ended_s is None:
            self._ended_s = now_s - max(0, min(mark.age_s for mark in marks if mark))
        folders = (self._device, self._host)
        self._refresh(now_s)
        changed_s = max(self._ended_s, *(folder.grew_s for folder in folders))
        is_whole = all(marks) and all(tail.all_done for folder in folders for tail in folder.tails.values())
        return now_s - changed_s >= (SETTLE_S if is_whole else UNFINISHED_SETTLE_S)

    def _has_settled(self, now_s: float) -> bool:
        """Whether control files that are missing or cut by now will stay so."""
        if now_s - self._opened_s >= QUIET_S:
            return True
        self._refresh(now_s)
        for tail in self._device.tails.values():
            tail.measure(now_s)
        is_still = bool(self._device.tails) and now_s - max(self._device.grew_s, self._opened_s) >= HOSTLESS_S
        return is_still and not os.path.isdir(self._files.host)

    def _start(self, now_s: float, ended: bool) -> ReadResult:
        """Reads no data yet, so that the captures beside this one are known before any names its rank."""
        result = ReadResult()
        try:
            control, info, problem = self._files.read(settled=ended or self._has_settled(now_s))
        except InputError as error:
            result.finished = ended or error.reason == "unsupported_chip"
            if not self._state.complained and (result.finished or now_s - self._opened_s >= CONTROL_WAIT_S):
                self._state.complained = True
                path = self._reject(result, error, "the capture is not read")
                note = InputNote(self._origin, KIND.name, "skipped", f"{path.name}: {error}")
                result.stats.inputs.append(note)
            return result
        files, state = self._files, self._feed_state
        self._options.shared(ReadProfiles).add(files.folder.parent)
        devices = _devices_beside(files.folder)
        ranks = RankFinder(files.folder, control, info, self._options, state.ranks, shared=len(devices) > 1)
        matcher = CaptureMatcher(control, state.matcher, self._origin, ranks.stated, devices)
        self._capture = CaptureFeed(
            files, control, matcher, ranks, self._device, self._host, state, opened_s=self._opened_s
        )
        if self._state.capture is None:
            result.stats.inputs.append(InputNote(self._origin, KIND.name, detail="being read"))
            if problem is not None:
                self._reject(result, problem, "the device's copy is used")
        result.behind_bytes, result.position_ns = 1, matcher.position_ns
        return result

    def _reject(self, result: ReadResult, error: InputError, outcome: str) -> Path:
        path = error.path or self._files.folder
        result.stats.reject(display_path(path), error.reason, f"{error}; {outcome}")
        return path


def _devices_beside(folder: Path) -> list[int]:
    try:
        names = list_folder(folder.parent).folders
    except OSError:
        return []
    return sorted(int(match[1]) for match in map(_DEVICE_FOLDER.fullmatch, names) if match)


def _device_of(folder: Folder) -> ControlFiles | None:
    """The device that the folder is of. The host's folders go with the first device."""
    number = next((match[1] for match in map(_DEVICE_FILE.fullmatch, folder.files) if match), None)
    if number is not None:
        return ControlFiles(folder.path, int(number))
    side = folder.path.parent if folder.path.name == "data" else folder.path
    named = _DEVICE_FOLDER.fullmatch(side.name)
    if named and any(map(streams.parse_slice_name, folder.files)):
        return ControlFiles(side, int(named[1]))
    if side.name == "host" and (devices := _devices_beside(side)):
        return ControlFiles(side.with_name(f"device_{devices[0]}"), devices[0])
    return None


def _claim(folder: Folder) -> Iterator[Claim]:
    """Each of a capture's folders makes the same claim, so that no other kind searches their files."""
    if folder.whole and (files := _device_of(folder)):
        entries = tuple(name for name in (*folder.files, *folder.folders) if not name.endswith(".db"))
        yield Claim(
            path=files.folder,
            open=functools.partial(CaptureReader, files),
            covers=entries,
            birthmark=files.start_info,
            fills_folder=folder.path.name == "data",
        )


KIND = InputKind(name="capture", priority=40, claim=_claim, may_rest=True)
