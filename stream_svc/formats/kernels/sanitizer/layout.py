"""Where things lie in the recorder's buffer, in the `ref` layout.

A global head is followed by one slot for each logical core. A slot is a block head, a table of host
allocations, padding, and the records. On a SIMT chip it also holds an area for each thread.
"""

import struct
from dataclasses import dataclass

from stream_svc.formats.kernels.sanitizer.fields import Fields
from stream_svc.kernels.defects import MAX_CACHE_MIB
from stream_svc.model.errors import InputError

MIB = 2**20
SECURITY_VALUE = b"\x5a" * 8
GLOBAL_HEAD_BYTES = 38528
BLOCK_HEAD_BYTES = 128
REGION_BYTES = 24
THREAD_HEAD_BYTES = 832
THREADS = 2048
ALL_BLOCKS = -1
# The recorder refuses a record that would end within so many bytes of its limit.
MARGIN_BYTES = 64
# The tool's own limit on all slots together. Each has at least 1 MiB.
MAX_TOTAL_MIB = 24 * 1024
# Host allocations in a slot's table, which is read whole. The tool sends a few hundred.
MAX_REGIONS = 100_000

REGISTERS_AT, REGISTER_FILES, REGISTER_FILE_BYTES = 120, 75, 512
REGISTERS = Fields(
    """vector_mask_0:Q@24 vector_mask_1:Q@32 compare_mask_address:Q@48 mask_mode:B@56
    control:Q@408 ffts_base:Q@416"""
)
GLOBAL_HEAD = Fields(
    """cache_mib:I@8 target:h@12 memory_check:B@14 race_check:B@15 sync_check:B@17 guard_bytes:I@20 slots:Q@24
    total_mib:Q@32 kernel_type:B@44 simt_offset:Q@56 simt_size:Q@64 head_bytes:I@104 dynamic_ub_bytes:I@112
    simt:B@116"""
)
COUNTERS = Fields("seen:Q@0 written:Q@8 seen_bytes:Q@16 written_bytes:Q@24")
BLOCK_HEAD = Fields(
    """threads_at_barrier:Q@32 threads_ended:Q@40 threads_ended_again:Q@48 functions_ended:I@64
    functions_called:I@68 block:H@72 threads_x:H@74 threads_y:H@76 threads_z:H@78 core_type:B@80
    sub_blocks:B@81 regions:I@88 fuse_depth:I@104 parameters_address:Q@112 parameters_size:Q@120"""
)
REGION = Fields("address:Q@0 size:Q@8 permission:I@16")


@dataclass(frozen=True, kw_only=True)
class GlobalHead:
    cache_mib: int
    slots: int
    total_mib: int
    head_bytes: int  # from a slot's start to its records
    target: int = ALL_BLOCKS
    kernel_type: int = 1
    memory_check: int = 1
    race_check: int = 1
    sync_check: int = 1
    guard_bytes: int = 32
    simt: int = 0
    simt_offset: int = 0
    simt_size: int = 0
    dynamic_ub_bytes: int = 0

    def is_target(self, slot: int) -> bool:
        return self.target == ALL_BLOCKS or slot in self._target_slots()

    def area_bytes(self, slot: int) -> int:
        return (self.cache_mib if self.is_target(slot) else 1) * MIB

    def slot_start(self, slot: int) -> int:
        large = slot if self.target == ALL_BLOCKS else sum(each < slot for each in self._target_slots())
        return GLOBAL_HEAD_BYTES + slot * (self.head_bytes + MIB) + large * (self.cache_mib - 1) * MIB

    def thread_offset(self, thread: int) -> int:
        return self.simt_offset + thread * (THREAD_HEAD_BYTES + self.simt_size)

    def _target_slots(self) -> tuple[int, ...]:
        """The buffer does not name its chip, but only split cores give a target two large slots."""
        split = tuple(slot for slot in split_slots(self.target) if slot < self.slots)
        fits_split = self.total_mib == self.slots + len(split) * (self.cache_mib - 1)
        return split if fits_split and self.slots % 3 == 0 else (self.target,)


def split_slots(block: int) -> tuple[int, int]:
    """The slots of the vector and the cube block with this number. Slots run vector, vector, cube."""
    return block + block // 2, 3 * block + 2


def slot_head_bytes(regions: int) -> int:
    return -(-(BLOCK_HEAD_BYTES + REGION_BYTES * regions) // 64) * 64


def read_global_head(data: bytes | bytearray, first_block_head: bytes | bytearray) -> GlobalHead:
    if not data.startswith(SECURITY_VALUE):
        raise InputError("the security value is wrong, so this is no sanitizer buffer")
    head = GlobalHead(**GLOBAL_HEAD.read(data))
    regions = BLOCK_HEAD.read(first_block_head)["regions"]
    if head.head_bytes != slot_head_bytes(regions):
        raise InputError(
            f"the buffer is damaged or has the layout of msSanitizer {_other_layout(data)}, and only `ref` "
            "is supported; check the run's record log or report instead"
        )
    sizes_fit = 1 <= head.cache_mib <= MAX_CACHE_MIB and 1 <= head.slots <= MAX_TOTAL_MIB
    if not sizes_fit or regions > MAX_REGIONS or head.target < ALL_BLOCKS:
        raise InputError(
            f"impossible head: {head.slots} slots of {head.cache_mib} MiB, {regions} allocations"
        )
    if head.simt and not head.head_bytes <= head.simt_offset <= head.thread_offset(THREADS) <= (
        head.head_bytes + head.cache_mib * MIB
    ):
        raise InputError("impossible head: the thread areas lie outside their slot")
    return head


def _other_layout(data: bytes | bytearray) -> str:
    """There is no version field, so go by where the slot count and the size of a slot's head make sense."""

    def is_head_size(at: int) -> bool:
        size: int = struct.unpack_from("<I", data, at)[0]
        return size >= 192 and size % 64 == 0

    slots, total_mib = struct.unpack_from("<QQ", data, 32)
    if is_head_size(112) and 0 < slots <= total_mib <= MAX_TOTAL_MIB:
        return "master"
    return "26.1.0" if is_head_size(104) else "26.0.0"
