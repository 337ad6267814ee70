"""The report that msSanitizer prints, amid the program's own output. Read a line at a time.

A finding is filed as soon as its place is known, so that it does not wait for the next line of a quiet log.
The lines after that only add to its details.
"""

import re
from typing import Any

import msgspec

from stream_svc.kernels.defects import Defect, DefectLog, ErrorKind
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

# Lines kept of one finding: two call stacks.
MAX_FINDING_LINES = 40
# Kernels that have started and not finished: one for each device of each process that shares the file.
MAX_RUNNING = 256

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MARKED = re.compile(r"(?<!=)======\s+([^=\s].*)")
_TITLE = re.compile(r"(ERROR|WARNING|INFO)\s*:\s*(.*)")
_STATUS = "[mssanitizer] "
_KINDS: dict[str, ErrorKind] = {
    "illegal read": "illegal_read",
    "illegal write": "illegal_write",
    "misaligned access": "misaligned_access",
    "uninitialized read": "uninitialized_read",
    "out of bounds": "write_overlap",
    "illegal free": "illegal_free",
    "unused memory": "unused_memory",
    "leak": "memory_leak",
    "hazard detected": "race",
    "missing dcci": "missing_dcci",
    "unpaired": "unpaired_flag",
    "redundant": "redundant_flag",
    "divergent thread": "divergent_barrier",
    "locked up": "deadlock",
}
_KIND = re.compile("|".join(_KINDS), re.IGNORECASE)
_TWO_PLACES = ("race", "missing_dcci")
_PLACE = re.compile(r"pc current (0x[0-9a-fA-F]{1,16})|(?:code|allocated) in (?!pc current)(\S+)")
_FRAME = re.compile(r"#\d+ (.+)")
_TOOLKIT_PATH = re.compile(r"ASCEND_HOME_PATH|/tikcpp/|/ascendc/|/ascend-toolkit/|/cann[^/]*/")
_KERNEL = re.compile(
    r"(?:.* on \w+(?: when writing data)?|from \w+ to \w+"
    r"|.*(?:detected|dependency) at \w+|.*thread\(s\)|[A-Z_]+)?"
    r"(?:^| )in (?!block )(.+?)(?: on device -?\d+)?:?"
)
_DETAILS = {
    "address": re.compile(r"(?:\bat |Access to |\(\)\+)(0x[0-9a-fA-F]{1,16})"),
    "space": re.compile(r"\b(?:on|at) (GM|UB|L1|L0A|L0B|L0C|BT|FB|PRIVATE)\b"),
    "thread": re.compile(r"[Tt]hread ?\((\d+,\d+,\d+)\)"),
    "source_pipe": re.compile(r"from (PIPE_\w+) to"),
    "target_pipe": re.compile(r"from PIPE_\w+ to (PIPE_\w+)"),
}
_BYTES = re.compile(r"of (?:size )?(\d{1,18})")
_CORES = re.compile(r"in block ((?:\w+\([\d,-]+\),?)+)|in block (\d+) ?\((\w+)\)")
_DEVICE = re.compile(r"on device (\d{1,9})")

_STARTED = re.compile(r"Start .* sanitizer on kernel (.+)")
_IDLE = re.compile(r"No active sanitizer tool on kernel (.+)\.")
_FINISHED = re.compile(r"Sanitizer finished on kernel (.+?)\. (No error detected|See all detected errors)")
_LOST = re.compile(r"(\d{1,18}) records undetected in block (\d{1,9})(?:.*--cache-size=(\d{1,9}))?")
_REGISTER = re.compile(
    r"Register (\S+) was not reset to default in block (\w+)\((\d+)\) on kernel (.+?)\.(?: |$)"
)
_UNCHECKED = re.compile(r"No active sanitizer tool|Parse record failed|exited (?:abnormally|by signal)")


def is_report(head: str) -> bool:
    if _STATUS not in head and "====== " not in head:  # most logs, and much faster than the patterns
        return False
    titles = filter(None, map(_TITLE.match, _MARKED.findall(_COLOUR.sub("", head))))
    return bool(re.search(r"(?m)(?:^|\s)\[mssanitizer\] ", head)) or any(_KIND.search(t[2]) for t in titles)


class RunningKernel(Shape):
    kernel: str
    faulty: bool = False
    complete: bool = True


class ReportParser(Shape):
    defects: DefectLog = msgspec.field(default_factory=DefectLog, name="ledger")
    running: list[RunningKernel] = []
    lines: list[str] = []  # of the open finding, title first
    severity: str = ""
    filed: bool = False

    def feed(self, line: str) -> None:
        if "======" not in line and _STATUS not in line:
            return
        line = _COLOUR.sub("", line)
        if marked := _MARKED.search(line):
            self._finding_line(clipped(" ".join(marked[1].split()), 512))
        elif _STATUS in line:
            self._status(" ".join(line.partition(_STATUS)[2].split()))

    def miss_line(self) -> None:
        for launch in self.running:
            launch.complete = False

    def end(self) -> None:
        self._close()
        for launch in self.running:
            self.defects.add_gap(f"the report ends before the check of kernel {launch.kernel} finished")
            self.defects.end_launch(faulty=launch.faulty, complete=False)
        self.running = []

    def _finding_line(self, text: str) -> None:
        if text.endswith("=="):  # a banner of the program's own
            return
        if title := _TITLE.match(text):
            self._close()
            self.severity = title[1].lower()
            self.lines = [] if self.severity == "info" else [title[2]]
        elif text.startswith("SUMMARY"):
            self._close()
        elif text.startswith("Direct leak"):
            if not (len(self.lines) == 1 and self.lines[0].startswith("LeakCheck")):
                self._close()
            self.severity, self.lines = "error", [text]
        elif 0 < len(self.lines) < MAX_FINDING_LINES:
            self.lines.append(text)
            if self.filed:
                self.defects.amend(self._defect())
            elif self._is_placed():
                self._file()

    def _is_placed(self) -> bool:
        if any(line.startswith("Access to") for line in self.lines):  # a guard zone's finding has no place
            return self.lines[-1].startswith("in ")
        return len(_places(self.lines)) >= _places_needed(self.lines)

    def _file(self) -> None:
        self._add(self._defect())
        self.filed = True

    def _close(self) -> None:
        if self.lines and not self.filed:
            self._file()
        self.lines, self.filed = [], False

    def _defect(self) -> Defect:
        lines, text = self.lines, "\n".join(self.lines)
        places = _places(lines)[: _places_needed(lines)]
        named = next(
            filter(None, (_KERNEL.fullmatch(line) for line in lines[:3] if not _PLACE.search(line))), None
        )
        cores, device = _CORES.search(text), _DEVICE.search(text)
        title = (
            lines[0][: named.start(1)].removesuffix(" in ")
            if named and named.string == lines[0]
            else lines[0]
        )
        return Defect(
            error=_kind(lines[0]),
            kernel=clipped(named[1].strip('"')) if named else self._kernel(),
            place=clipped("+".join(places), 96) or "unplaced",
            message=title.rstrip(":").removesuffix(" at"),
            core=cores and _core_names(cores),
            device=int(device[1]) if device else None,
            details={"severity": self.severity, **_details(lines, places)},
        )

    def _kernel(self) -> str | None:
        return self.running[-1].kernel if self.running else None

    def _add(self, defect: Defect) -> None:
        self.defects.add(defect)
        # Where launches of one kernel overlap, or none has its name, any of them may be the one.
        for launch in [each for each in self.running if each.kernel == defect.kernel] or self.running:
            if defect.error == "lost_records":
                launch.complete = False
            else:
                launch.faulty = True

    def _status(self, text: str) -> None:
        if started := _STARTED.match(text):
            self._start(started[1])
        elif finished := _FINISHED.match(text):
            self._close()
            self._finish(clipped(finished[1].strip('"')), has_errors=finished[2].startswith("See"))
        elif lost := _LOST.search(text):
            details = {"lost_records": int(lost[1])} | ({"cache_size": int(lost[3])} if lost[3] else {})
            message = f"{lost[1]} records did not fit the buffer and went unchecked"
            self._add_lost("slot", message, core=f"slot-{lost[2]}", details=details)
        elif "'__syncthreads()' instructions exceeds" in text:
            self._add_lost("barriers", "it has more distinct barriers than the tool can follow")
        elif register := _REGISTER.search(text):
            name, core_type, block, kernel = (clipped(group.strip('"')) for group in register.groups())
            message, core = f"register {name} was not reset to its default", f"{core_type}-{block}"
            self._add(
                Defect(error="register_not_reset", kernel=kernel, place=name, message=message, core=core)
            )
        elif _UNCHECKED.search(text):
            self.defects.add_gap(f"the tool says: {text}")
            if idle := _IDLE.match(text):
                self._start(idle[1])
            self.miss_line()

    def _add_lost(self, place: str, message: str, **more: Any) -> None:
        self._add(Defect(error="lost_records", kernel=self._kernel(), place=place, message=message, **more))

    def _start(self, kernel: str) -> None:
        self._close()
        self.running.append(RunningKernel(clipped(kernel.strip('"'))))
        if len(self.running) > MAX_RUNNING:
            self.defects.end_launch(faulty=self.running.pop(0).faulty, complete=False)

    def _finish(self, kernel: str, *, has_errors: bool) -> None:
        launch = next((each for each in self.running if each.kernel == kernel), None)
        if launch is None:
            launch = RunningKernel(kernel, faulty=bool(self.defects.entries))
        else:
            self.running.remove(launch)
        if has_errors and not launch.faulty:
            message = "the tool counted errors that this file does not show"
            self.defects.add(Defect(error="other", kernel=kernel, place="unplaced", message=message))
        self.defects.end_launch(faulty=has_errors, complete=launch.complete)


def _kind(title: str) -> ErrorKind:
    found = _KIND.search(title)
    return _KINDS.get(found[0].lower(), "other") if found else "other"


def _places_needed(lines: list[str]) -> int:
    return 2 if _kind(lines[0]) in _TWO_PLACES else 1


def _places(lines: list[str]) -> list[str]:
    return [f"{int(pc, 16):#x}" if pc else source for line in lines for pc, source in _PLACE.findall(line)]


def _core_names(found: re.Match[str]) -> str:
    """As the record log names them: `aiv(0-3),aic(1)` gives `aiv-0-3 aic-1`."""
    if found[2]:
        return clipped(f"{found[3]}-{found[2]}", 96)
    return clipped(" ".join(map("-".join, re.findall(r"(\w+)\(([\d,-]+)\)", found[1]))), 96)


def _details(lines: list[str], places: list[str]) -> dict[str, Any]:
    text = "\n".join(lines)
    details: dict[str, Any] = {
        name: found[1] for name, pattern in _DETAILS.items() if (found := pattern.search(text))
    }
    if size := _BYTES.search(lines[0]):
        details["bytes"] = int(size[1])
    if places and places[0] != "<unknown>":
        details["pc" if places[0].startswith("0x") else "source"] = places[0]
    if frames := [frame[1] for frame in map(_FRAME.match, lines) if frame]:
        # The innermost frames are the toolkit's headers. The first of the user's own is the one to open.
        details["source"] = next((frame for frame in frames if not _TOOLKIT_PATH.search(frame)), frames[0])
    return details | {"report": list(lines)}
