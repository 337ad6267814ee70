"""The small files that a capture starts with: the chip, the process and the anchors of the clocks."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream_svc.formats.text import decode_text, load_json_object
from stream_svc.formats.values import number, rank_number, whole_number
from stream_svc.model.columns import Ints
from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped

# Bytes of a control file. Real ones have a few thousand.
MAX_CONTROL_BYTES = 1 << 20
# How far from its clock's anchor a stamp may lie. Beyond that it is damage, and would overflow.
MAX_DISTANCE_NS = 2 * 365 * 86_400 * 10**9

_V4_CHIPS = {5: "910B|910_93", 7: "310B", 8: None, 11: None}
_V6_CHIPS = {15: "950", 16: None}
_CHIPS: dict[int, str | None] = {**_V4_CHIPS, **_V6_CHIPS}


class Clock(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """A counter of `mhz` that stood at `tick` at Unix time `unix_ns`."""

    mhz: float
    tick: int
    unix_ns: int

    def __post_init__(self) -> None:
        if not 0.1 <= self.mhz <= 20_000:
            raise InputError(f"a clock cannot run at {self.mhz} MHz")
        if not (0 <= self.tick < 1 << 62 and 0 <= self.unix_ns < 1 << 62):
            raise InputError("the anchor of a clock is out of range")

    def to_ns(self, ticks: Ints) -> Ints:
        # A float holds Unix ns only to 256 ns, so only the distance from the anchor becomes one.
        times = ticks - self.tick
        elapsed = times.astype(float)
        elapsed *= 1000 / self.mhz
        times[:] = np.rint(elapsed, out=elapsed)
        times += self.unix_ns
        return times

    def ns_at(self, tick: int) -> int:
        return self.unix_ns + round((tick - self.tick) * (1000 / self.mhz))

    def tick_at(self, unix_ns: int) -> int:
        return self.tick + self.ticks_in(unix_ns - self.unix_ns)

    def ticks_in(self, duration_ns: int) -> int:
        return round(duration_ns * self.mhz / 1000)

    def believes(self, ticks: Ints) -> bool:
        """Whether all lie within the bounds."""
        low, high = self.bounds
        # As an unsigned number, a negative one is too high.
        return bool(
            ticks.view(np.uint64).max(initial=0) <= high and (not low or ticks.min(initial=low) >= low)
        )

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest believable tick."""
        reach = self.ticks_in(MAX_DISTANCE_NS)
        return max(0, self.tick - reach), self.tick + reach


class Control(msgspec.Struct, kw_only=True):
    """All that must be known of a capture before its data can be read."""

    device: int
    platform: int
    device_clock: Clock
    host_clock: Clock | None = None  # None: no host records will come
    expanded: bool = False  # how a V4 log packs its ids; it may change until the log is first fed
    detailed: bool = False  # level 1 or above: operators and communication tasks are described
    begin_ns: int = 0  # collectives that start earlier are not numbered

    @property
    def v6(self) -> bool:
        return self.platform in _V6_CHIPS

    @property
    def chip(self) -> str | None:
        return _CHIPS[self.platform]


class InfoJson(msgspec.Struct, frozen=True, kw_only=True):
    """`info.json`."""

    platform: int
    device_mhz: float | None
    host_mhz: float | None  # None: host stamps are nanoseconds already
    rank: int | None
    pid: int | None
    hostname: str | None


def check_supported(info: InfoJson, path: Path) -> None:
    if info.platform not in _CHIPS:
        message = (
            f"unsupported chip: platform_version is {info.platform}; raw captures are read from chips with a "
            f"STARS log ({', '.join(map(str, _CHIPS))}), so export this one with msprof"
        )
        raise InputError(message, "unsupported_chip", path)


def parse_info(data: bytes) -> InfoJson:
    document = load_json_object(data)
    hostname = document.get("hostname")
    return InfoJson(
        platform=_integer(document, "platform_version"),
        device_mhz=_frequency(document.get("DeviceInfo"), "hwts_frequency"),
        host_mhz=_frequency(document.get("CPU"), "Frequency"),
        rank=rank_number(document.get("rank_id")),
        pid=whole_number(document.get("pid"), 1 << 53),
        hostname=clipped(hostname) if hostname and isinstance(hostname, str) else None,
    )


def parse_start_info(data: bytes) -> tuple[int, int]:
    """When collection began: in Unix ns, and in ns of the host's raw monotonic clock."""
    document = load_json_object(data)
    return _integer(document, "collectionTimeBegin") * 1000, _integer(document, "clockMonotonicRaw")


def parse_host_start(data: bytes) -> tuple[int, int, int]:
    """A raw monotonic time, the host's counter at that time, and the ticks that reading the pair took."""
    lines = _log_lines(data)
    latency = _integer(lines, "cntvct_diff") if "cntvct_diff" in lines else 0
    return _integer(lines, "clock_monotonic_raw"), _integer(lines, "cntvct"), latency


def parse_device_start(data: bytes) -> int:
    return _integer(_log_lines(data), "cntvct")


def parse_detailed(data: bytes) -> bool:
    """From `sample.json`."""
    document = load_json_object(data)
    return str(document.get("prof_level") or document.get("profLevel")).endswith(("1", "2", "3"))


def device_clock(
    info: InfoJson, start: tuple[int, int], host_start: tuple[int, int, int], tick: int
) -> Clock:
    if info.device_mhz is None:
        raise InputError("info.json states no hwts_frequency")
    return Clock(mhz=info.device_mhz, tick=tick, unix_ns=_anchor_ns(info, start, host_start))


def host_clock(info: InfoJson, start: tuple[int, int], host_start: tuple[int, int, int]) -> Clock:
    if info.host_mhz is None:
        return Clock(mhz=1000, tick=start[1], unix_ns=start[0])
    return Clock(mhz=info.host_mhz, tick=host_start[1], unix_ns=_anchor_ns(info, start, host_start))


def _anchor_ns(info: InfoJson, start: tuple[int, int], host_start: tuple[int, int, int]) -> int:
    monotonic_ns, _, latency = host_start
    return monotonic_ns + round(latency * 1000 / (info.host_mhz or 1000)) + start[0] - start[1]


def _log_lines(data: bytes) -> dict[str, str]:
    return dict(re.findall(r"^[ \t]*(\w+)[ \t]*:[ \t]*(\S+)", decode_text(data), re.MULTILINE))


def _integer(document: dict[str, Any], key: str) -> int:
    """Not by way of a float, which would round a counter."""
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        if 0 <= (value := int(document[key])) < 1 << 63:
            return value
    raise InputError(f"{key} is missing or is no whole number")


def _frequency(units: Any, key: str) -> float | None:
    first = units[0] if isinstance(units, list) and units else None
    mhz = number(first.get(key)) if isinstance(first, dict) else None
    return mhz if mhz is not None and mhz >= 0.1 else None
