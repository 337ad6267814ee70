"""The lines of PyTorch's NCCL watchdog, and of torch_npu's for HCCL, which has the same words.

`[rank4]:` before a line is the global rank, from PyTorch 2.2 on. `Rank 4` in it is the place in the group.
"""

import re
from dataclasses import dataclass

from stream_svc.model.logs import DEFAULT_GROUP

_NUMBER = r"(-?\d{1,18})(?!\d)"
_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout: Work\w{1,8}\((.{0,400})")
_FIELD = re.compile(r"(SeqNum|OpType|NumelIn|NumelOut|ran for)[= ](\w{1,40})")
_PLACE = re.compile(r"\[(?:[^][]{0,200} )?Rank (\d{1,6})\]")
# `[PG 1 Rank 4]`, `[PG 0 (default_pg) Rank 3]` and `[PG ID 2 PG GUID 9(mesh_tp) Rank 1]`.
_GROUP = re.compile(r"\[PG (?:ID )?(\w{1,64})(?: PG GUID ([^ ()]{1,64}))? ?(?:\(([^()]{0,100})\))? Rank \d")
_WORK = re.compile(rf"(detected by watchdog at work(?: sequence id)?|Timeout at \w{{4}} work): {_NUMBER}")
_STATUS = re.compile(
    rf"ast enqueued (?:\w{{4}} )?work: {_NUMBER},.{{0,200}}?last completed (?:\w{{4}} )?work: {_NUMBER}"
)
_SIGNAL_FROM = re.compile(r"signal[^.]{0,60} from +rank (\d{1,6})\b")
_TERMINATED = re.compile(r"watchdog thread terminated with exception: (.+)")


@dataclass
class WatchdogLine:
    """What one line says; most say only a part."""

    place: int | None = None
    group: str | None = None
    is_local_group: bool = False  # its number is the process's own, and may mean another group elsewhere
    is_timeout: bool = False
    seq: int | None = None
    op: str = ""
    elements: int | None = None
    waited_ms: int | None = None
    status: tuple[int, int] | None = None  # the last call launched in the group, and the last completed
    signal_from: int | None = None  # the rank whose timeout made this one dump its state
    error: str | None = None


def parse_watchdog(text: str) -> WatchdogLine | None:
    timeout, work, status = _TIMEOUT.search(text), _WORK.search(text), _STATUS.search(text)
    terminated = _TERMINATED.search(text)
    if not (timeout or work or status or terminated):
        return None
    line = WatchdogLine(error=f"DistBackendError: {terminated[1]}" if terminated else None)
    if place := _PLACE.search(text):
        line.place = int(place[1])
    if group := _GROUP.search(text):
        number, guid, description = group.groups()
        line.group = DEFAULT_GROUP if description == "default_pg" else guid or number
        line.is_local_group = not guid and line.group != DEFAULT_GROUP
    if timeout:
        fields = dict(_FIELD.findall(timeout[1])[::-1])
        numbers = {name: int(text) for name, text in fields.items() if re.fullmatch("[0-9]{1,18}", text)}
        line.is_timeout, line.op = True, fields.get("OpType", "")
        line.seq, line.waited_ms = numbers.get("SeqNum"), numbers.get("ran for")
        line.elements = max(numbers.get("NumelIn", 0), numbers.get("NumelOut", 0)) or None
    elif work:
        line.is_timeout, line.seq = work[1].startswith("Timeout"), max(int(work[2]), 0)
    elif status:
        line.status = max(int(status[1]), 0), max(int(status[2]), 0)
        line.signal_from = int(source[1]) if (source := _SIGNAL_FROM.search(text)) else None
    return line
