"""The record log: one line for each kernel record and host event. Checked a line at a time."""

import re

import msgspec

from stream_svc.formats.kernels.sanitizer.layout import MARGIN_BYTES, MIB
from stream_svc.formats.kernels.sanitizer.log_lines import number_field, read_fields, read_instruction
from stream_svc.formats.kernels.sanitizer.record_types import BY_NAME, BY_TAG
from stream_svc.formats.kernels.sanitizer.records import TAG_BYTES
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.launch import KernelLaunch
from stream_svc.kernels.memory import Allocations, ChipFamily
from stream_svc.model.state import Shape
from stream_svc.model.text import clipped

# Devices of one process. A node has at most 16.
MAX_DEVICES = 64
# A log that opens with a record of a higher serial number has lost its beginning to rotation.
MAX_FIRST_SERIAL = 1000
# A full slot ends at most this far below a whole number of MiB: the margin and the largest record.
_FULL_WITHIN_BYTES = MARGIN_BYTES + TAG_BYTES + max(each.size for each in BY_TAG.values())

_STAMP = re.compile(r"(?:\[\d{4}-\d\d-\d\d [\d:.]+\] (?:\[[^\]]*\] ){0,2})?\s*")
_RECORD_START = re.compile(r"[A-Z][A-Z0-9_]*,\s*\d")
_RECORD_MIDDLE = re.compile(r", loc--?\d+-\d+, 0x")
_RECORD = re.compile(
    r"([A-Z][A-Z0-9_]*),\s*(\d{1,20}),(?:\s*(aiv|aic|aicore)-(\d{0,5}))?(.*)deviceId:\s*(-?\d{1,9})\s*"
)
_KERNEL_SUMMARY = re.compile(r"Receive kernel summary\. kernelName: (.*?), pcStartAddr")
_DEVICE_SUMMARY = re.compile(r"Receive device summary\. device:(\d{1,10}),.*deviceId:(-?\d{1,9})")
_HOST_EVENT = "RecordVersion:MEMORY_RECORD"
_CHIPS: dict[ChipFamily, range] = {
    "910A": range(1),
    "910B": range(2, 6),
    "310P": range(7, 8),
    "950": range(11, 64),
}


def is_record_log(head: str) -> bool:
    for line in head.splitlines():
        text = _unstamped(line)
        if text.startswith(("[I] Receive kernel summary.", "[I] Receive device summary.", _HOST_EVENT)):
            return True
        if _RECORD.fullmatch(text):
            return True
    return False


class DeviceState(Shape):
    chip: ChipFamily | None = None
    launch: KernelLaunch | None = None
    core: str | None = None  # of the slot being read
    slot_bytes: int = 0


class RecordLog(Shape):
    defects: DefectLog = msgspec.field(default_factory=DefectLog, name="ledger")
    allocations: Allocations = msgspec.field(default_factory=Allocations)
    devices: dict[int, DeviceState] = {}
    announced: list[str] = []  # kernels whose records have not begun; a summary does not name its device
    last_kernel: str | None = None
    begun: bool = False

    def feed(self, line: str) -> None:
        """Raises ValueError for a record that cannot be read, and is then ready for the next line."""
        try:
            self._read(_unstamped(line))
        except ValueError:
            self.miss_line(may_be_allocation="MALLOC" in line or _HOST_EVENT in line)
            raise

    def miss_line(self, *, may_be_allocation: bool = True) -> None:
        """The line may have been any flag's partner."""
        self.allocations.missed_any |= may_be_allocation
        for device in self.devices.values():
            if device.launch is not None:
                device.launch.lose_records()

    def end(self) -> None:
        for number, device in self.devices.items():
            if device.launch is not None:
                self.defects.add_gap(
                    f"the log ends inside kernel {device.launch.kernel or '?'} on device {number}"
                )
                device.launch.lose_records()
                device.launch.end(self.defects)
                device.launch = None
        if self.announced:
            self.defects.add_gap(
                f"kernel {self.announced[-1]} was launched, and the log has none of its records"
            )
            self.defects.end_launch(faulty=False, complete=False)
            self.announced = []

    def _read(self, text: str) -> None:
        if record := _RECORD.fullmatch(text):
            self._record(*record.groups())
        elif text.startswith(_HOST_EVENT):
            self._host_event(read_fields(text))
        elif summary := _KERNEL_SUMMARY.search(text):
            self.begun = True
            # Both halves of a mixed kernel go by one name in the report.
            name = clipped(re.sub(r"_mix_ai[cv]$", "", summary[1]))
            self.announced = [*self.announced, name][-MAX_DEVICES:]
        elif summary := _DEVICE_SUMMARY.search(text):
            chip = next((name for name, codes in _CHIPS.items() if int(summary[1]) in codes), None)
            self._device(int(summary[2])).chip = chip
        elif (self.begun and _RECORD_START.match(text)) or _RECORD_MIDDLE.search(text):
            raise ValueError("it is not a whole record")

    def _device(self, number: int) -> DeviceState:
        if number not in self.devices:
            if len(self.devices) >= MAX_DEVICES:
                raise ValueError(f"it names one device more than {MAX_DEVICES}")
            self.devices[number] = DeviceState()
        return self.devices[number]

    def _host_event(self, fields: dict[str, str]) -> None:
        self.begun = True
        layer = clipped(fields.get("meminfosrc", ""), 32)
        if fields.get("type") == "MALLOC":
            self.allocations.allocate(layer, number_field(fields, "dstaddr"), number_field(fields, "memsize"))
        elif fields.get("type") == "FREE":
            self.allocations.free(layer, number_field(fields, "dstaddr"))

    def _record(
        self, name: str, serial: str, core_type: str | None, block: str, text: str, number: str
    ) -> None:
        device = self._device(int(number))
        if name in ("KERNEL_FINISH", "FINISH"):
            if device.launch is not None:
                device.launch.end(self.defects)
            device.launch, device.slot_bytes = None, 0
            return
        launch = device.launch = device.launch or self._begin_launch(int(number), device, int(serial))
        if name == "BLOCK_FINISH":
            self._end_slot(device, launch)
            return
        device.core = core = f"{core_type or 'aiv'}-{block or 0}"
        if name == "ONLINE_ERROR":
            self._online_error(launch, core, read_fields(text), text)
            return
        if name.startswith("SIMT_"):
            launch.chip = "950"
        if name in BY_NAME:
            device.slot_bytes += TAG_BYTES + BY_NAME[name].size
        instruction = read_instruction(name, int(block or 0), text)
        launch.check(self.defects, core, instruction, self.allocations.spans())

    def _begin_launch(self, number: int, device: DeviceState, serial: int) -> KernelLaunch:
        # Each device has one launch at a time, so any older announcement came to nothing.
        del self.announced[: -len(self.devices)]
        if self.announced:
            self.last_kernel = self.announced.pop(0)
        launch = KernelLaunch(kernel=self.last_kernel, device=number, chip=device.chip)
        if not self.begun and serial > MAX_FIRST_SERIAL:
            self.defects.add_gap("the log's beginning is missing, so bounds in device memory are not checked")
            self.allocations.missed_any = True
            launch.lose_records()
        self.begun = True
        return launch

    def _end_slot(self, device: DeviceState, launch: KernelLaunch) -> None:
        """The log has no counters. Stopping just short of a whole MiB is the only sign of overflow."""
        cache_mib, used = divmod(device.slot_bytes, MIB)
        if MARGIN_BYTES < MIB - used <= _FULL_WITHIN_BYTES:
            launch.lose_records()
            launch.report(
                self.defects,
                "lost_records",
                "slot",
                f"its records fill {cache_mib + 1} MiB to the brim, so later ones were probably dropped",
                core=device.core,
                certain=False,
                cache_size=2 * (cache_mib + 1),
            )
        launch.end_slot(self.defects)
        device.slot_bytes = 0

    def _online_error(self, launch: KernelLaunch, core: str, fields: dict[str, str], text: str) -> None:
        self.defects.records += 1
        instruction = clipped(fields.get("type", "SIMT"), 32)
        thread = re.search(r"threadId:\((\d{1,5},\d{1,5},\d{1,5})\)", text)
        space = clipped(fields["space"], 32) if "space" in fields else None
        address = f"{number_field(fields, 'addr'):#x}" if "addr" in fields else None
        target = f" at {address} on {space}" if address else ""
        launch.report(
            self.defects,
            "simt_error",
            instruction,
            f"the device's own check failed for {instruction}{target}",
            core=core,
            thread=thread and thread[1],
            space=space,
            address=address,
        )


def _unstamped(line: str) -> str:
    return _STAMP.sub("", line, count=1)
