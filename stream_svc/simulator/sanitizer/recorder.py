"""Writes a buffer as an instrumented kernel does."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.layout import BLOCK_HEAD, COUNTERS, MIB, REGISTERS, GlobalHead
from stream_svc.formats.kernels.sanitizer.records import Record, encode_record
from stream_svc.kernels.instructions import CORE_TYPES, Instruction
from stream_svc.kernels.online import Region

_ALL_ONES = 2**64 - 1
_FIRST_REGISTERS = {
    **dict.fromkeys(("vector_mask_0", "vector_mask_1", "compare_mask_address"), _ALL_ONES),
    "control": 8,
}
_HIGH_CORE_IDS = range(32768, 32768 + layout.REGISTER_FILES)
_FUSE_BEGIN, _FUSE_END = 1000, 1001
_MSTX_CROSS_CORE = (0, 1)
_BASIC_SYNCS = frozenset({"FFTS_SYNC", "WAIT_FLAG_DEV"})
_SPLIT_SYNCS = _BASIC_SYNCS | {
    "FFTS_SYNC_V",
    *(f"WAIT_FLAG_DEV{i}_PIPE{v}" for i in ("", "I") for v in ("", "_V")),
    *(f"{verb}_INTRA_BLOCK{i}{v}" for verb in ("SET", "WAIT") for i in ("", "I") for v in ("", "_V")),
}


@dataclass(frozen=True, kw_only=True)
class Build:
    """What differs between the chips that a recorder is compiled for."""

    vector_cores: tuple[range, ...] = ()  # physical ids; none on a chip whose cores are undivided
    cross_core_syncs: frozenset[str] = _BASIC_SYNCS
    mstx_syncs: bool = False
    simt: bool = False
    on_device: bool = True


C220 = Build(
    vector_cores=(range(25, 75), range(32793, 2**32)), cross_core_syncs=_SPLIT_SYNCS, mstx_syncs=True
)
C310 = Build(vector_cores=(range(18, 52), range(72, 2**32)), cross_core_syncs=_SPLIT_SYNCS, simt=True)
M200 = Build()
HOST = Build(mstx_syncs=True, on_device=False)  # a kernel compiled for the CPU


def new_buffer(
    *,
    slots: int,
    cache_mib: int = 1,
    target: int = layout.ALL_BLOCKS,
    split_cores: bool = True,
    regions: Sequence[Region] = (),
    **settings: int,
) -> bytearray:
    """A buffer as the host prepares it for a launch. `settings` are further fields of the global head."""
    targets = layout.split_slots(target) if split_cores else (target,)
    large = slots if target == layout.ALL_BLOCKS else sum(slot < slots for slot in targets)
    head = GlobalHead(
        cache_mib=cache_mib,
        slots=slots,
        total_mib=slots + large * (cache_mib - 1),
        head_bytes=layout.slot_head_bytes(len(regions)),
        target=target,
        **settings,
    )
    buffer = bytearray(head.slot_start(slots))
    buffer[: len(layout.SECURITY_VALUE)] = layout.SECURITY_VALUE
    layout.GLOBAL_HEAD.write(buffer, 0, asdict(head))
    for index in range(layout.REGISTER_FILES):
        REGISTERS.write(buffer, layout.REGISTERS_AT + index * layout.REGISTER_FILE_BYTES, _FIRST_REGISTERS)
    for start in map(head.slot_start, range(slots)):
        BLOCK_HEAD.write(buffer, start, {"regions": len(regions), "parameters_address": _ALL_ONES})
        for index, region in enumerate(regions):
            at = start + layout.BLOCK_HEAD_BYTES + index * layout.REGION_BYTES
            layout.REGION.write(buffer, at, region._asdict())
    return buffer


def append(buffer: bytearray, counters_at: int, records_at: int, limit: int, record: Record) -> None:
    """Count the record, and store it if it fits and all before it did: what is stored is always a prefix."""
    data, counters = encode_record(record), COUNTERS.read(buffer, counters_at)
    used = counters["written_bytes"]
    if used + layout.MARGIN_BYTES + len(data) < limit and counters["seen"] == counters["written"]:
        buffer[records_at + used : records_at + used + len(data)] = data
        counters["written"] += 1
        counters["written_bytes"] += len(data)
    counters["seen"] += 1
    counters["seen_bytes"] += len(data)
    COUNTERS.write(buffer, counters_at, counters)


class BufferRecorder:
    """One core's view of a buffer. With no valid buffer it does nothing, as when the tool is absent."""

    def __init__(
        self, buffer: bytearray | None, block: int, *, build: Build = C220, core_id: int = 25
    ) -> None:
        self.active = buffer is not None and buffer.startswith(layout.SECURITY_VALUE)
        if buffer is None or not self.active:
            self.is_target = False
            return
        self.buffer, self._build = buffer, build
        self.head = GlobalHead(**layout.GLOBAL_HEAD.read(buffer))
        self.is_target = self.head.target in (layout.ALL_BLOCKS, block)
        self._is_vector = any(core_id in ids for ids in build.vector_cores)
        self._slot = layout.split_slots(block)[not self._is_vector] if build.vector_cores else block
        if not 0 <= self._slot < self.head.slots:
            raise ValueError(f"block {block} needs slot {self._slot}, and the buffer has {self.head.slots}")
        self.start = self.head.slot_start(self._slot)
        self._register_file = core_id - _HIGH_CORE_IDS.start if core_id in _HIGH_CORE_IDS else core_id
        if build.on_device:
            core_type = "aiv" if self._is_vector else "aic" if build.vector_cores else "aicore"
            sub_blocks = 2 if self._is_vector else 1
            self.set_fields(block=block, core_type=CORE_TYPES.index(core_type), sub_blocks=sub_blocks)

    def record(self, instruction: Instruction) -> None:
        if not self.active:
            return
        interface = instruction.fields.get("interfaceType", 0) if instruction.type == "MSTX_STUB" else None
        depth = self.field("fuse_depth")
        if interface in (_FUSE_BEGIN, _FUSE_END):
            self.set_fields(fuse_depth=depth + 1 if interface == _FUSE_BEGIN else max(depth - 1, 0))
            return
        is_sync = instruction.type in self._build.cross_core_syncs
        is_sync |= self._build.mstx_syncs and interface in _MSTX_CROSS_CORE
        if depth or not (self.is_target or is_sync):
            return
        if instruction.type == "SIMT_CALL" and self._build.simt and self._is_vector:
            self.increment("functions_called")
        append(self.buffer, self.start, self.start + self.head.head_bytes, self._limit(), instruction)

    def enter_fuse_scope(self) -> None:
        self.record(Instruction("MSTX_STUB", fields={"interfaceType": _FUSE_BEGIN}))

    def leave_fuse_scope(self) -> None:
        self.record(Instruction("MSTX_STUB", fields={"interfaceType": _FUSE_END}))

    def set_register(self, name: str, value: int) -> None:
        if (at := self._registers_at()) is not None:
            REGISTERS.write(self.buffer, at, {name: value})

    def register(self, name: str) -> int | None:
        at = self._registers_at()
        return None if at is None else REGISTERS.read(self.buffer, at)[name]

    def field(self, name: str) -> int:
        return BLOCK_HEAD.read(self.buffer, self.start)[name]

    def set_fields(self, **values: int) -> None:
        BLOCK_HEAD.write(self.buffer, self.start, values)

    def increment(self, name: str) -> int:
        self.set_fields(**{name: self.field(name) + 1})
        return self.field(name)

    def _registers_at(self) -> int | None:
        if not self.is_target or not 0 <= self._register_file < layout.REGISTER_FILES:
            return None
        return layout.REGISTERS_AT + self._register_file * layout.REGISTER_FILE_BYTES

    def _limit(self) -> int:
        """Unlike the vendor's, it also stops at the first thread area and at the end of a small slot."""
        head = self.head
        limit = (
            head.simt_offset - head.head_bytes + layout.MARGIN_BYTES if head.simt else head.cache_mib * MIB
        )
        return min(limit, head.area_bytes(self._slot))
