"""Reads the control files of one device of a capture."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stream_svc.formats.capture import control, host, streams
from stream_svc.formats.capture.control import Clock, Control, InfoJson
from stream_svc.model.errors import InputError
from stream_svc.sources.files.content import cause_of, read_head
from stream_svc.sources.files.listing import Stamp, stamp_of
from stream_svc.sources.files.unreadable import check_readable

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class ControlFiles:
    folder: Path  # `device_<N>`
    device: int

    @property
    def host(self) -> Path:
        return self.folder.parent / "host"

    @property
    def start_info(self) -> Path:
        return self._own("start_info")

    def check_readable(self) -> None:
        """Raises OSError. A capture that began without one of them would keep a wrong clock."""
        for name in ("info.json", "start_info", "host_start.log", "dev_start.log"):
            check_readable(self._own(name))
            check_readable(self.host / name)

    def _own(self, name: str) -> Path:
        return self.folder / f"{name}.{self.device}"

    def read(self, *, settled: bool) -> tuple[Control, InfoJson, InputError | None]:
        """Raises InputError. Until the files have `settled`, one that may be half written is an error too.

        Afterwards the device's copies stand in for the host's files, and the error about those is returned.
        """
        info = _parse(self._own("info.json"), control.parse_info)
        control.check_supported(info, self._own("info.json"))
        start = _parse(self.start_info, control.parse_start_info)
        host_start = _parse(self._own("host_start.log"), control.parse_host_start, 0 if settled else 4)
        tick = _parse(self._own("dev_start.log"), control.parse_device_start, 0 if settled else 2)
        host_clock, problem = None, None
        try:
            host_clock = self._host_clock(settled)
        except InputError as error:
            if not settled:
                raise
            problem = error
        try:
            facts = Control(
                device=self.device,
                platform=info.platform,
                device_clock=control.device_clock(info, start, host_start, tick),
                host_clock=host_clock or control.host_clock(info, start, host_start),
                detailed=self._is_detailed(),
                begin_ns=min(start[0], 1 << 62),
            )
        except InputError as error:
            raise InputError(str(error), "bad_control_file", self._own("info.json")) from error
        return facts, info, problem

    def _host_clock(self, settled: bool) -> Clock:
        info = _parse(self.host / "info.json", control.parse_info)
        start = _parse(self.host / "start_info", control.parse_start_info)
        return _parse(
            self.host / "host_start.log",
            lambda data: control.host_clock(info, start, control.parse_host_start(data)),
            0 if settled else 4,
        )

    def _is_detailed(self) -> bool:
        try:
            return _parse(self.folder / "sample.json", control.parse_detailed)
        except InputError:
            return False  # the detailed streams are still used if they turn up

    def expands_streams(self) -> bool | None:
        """None while the host has not said."""
        for stream in streams.both(streams.EXPANSION):
            try:
                record = read_head(self.host / "data" / f"{stream}.slice_0", 64)
            except OSError:
                continue
            if len(record) == 64:
                return host.expands_streams(record)
        return None

    def end_marks(self) -> list[Stamp | None]:
        """Of the `end_info` files that a capture has once it is over."""
        return [stamp_of(self._own("end_info")), stamp_of(self.host / "end_info")]


def _parse(path: Path, parse: Callable[[bytes], Parsed], min_lines: int = 0) -> Parsed:
    try:
        data = read_head(path, control.MAX_CONTROL_BYTES)
        if data.count(b"\n") < min_lines:
            raise InputError("it is cut short")
        return parse(data)
    except FileNotFoundError as error:
        raise InputError("this control file is missing", "missing_control_file", path) from error
    except OSError as error:
        raise InputError(unreadable(error), "unreadable", path) from error
    except InputError as error:
        raise InputError(f"a damaged control file: {error}", "bad_control_file", path) from error


def unreadable(error: OSError) -> str:
    hint = "; the profiler's files need the writer's user or group"
    return cause_of(error) + (hint if isinstance(error, PermissionError) else "")
