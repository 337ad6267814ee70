import contextlib
import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.buffer import Slot, read_parts
from stream_svc.formats.kernels.sanitizer.layout import GLOBAL_HEAD_BYTES, MIB
from stream_svc.kernels.instructions import Instruction
from stream_svc.kernels.online import READ, Region
from stream_svc.model.errors import InputError
from stream_svc.simulator.sanitizer.recorder import C220, C310, M200, BufferRecorder, new_buffer
from stream_svc.simulator.sanitizer.thread_recorder import ThreadRecorder
from tests.support.kernels import check_buffer, errors, found

RECORDS_AT = GLOBAL_HEAD_BYTES + 128
SET = Instruction("SET_FLAG", fields={"src": 4, "dst": 1})
SYNC = Instruction("MSTX_STUB", fields={"interfaceType": 0})  # the largest record: 276 bytes
UB_OVERRUN = Instruction("STORE", fields={"addr": 300 * 1024, "size": 4, "space": 6})


def recorded(*instructions, blocks=(0,)):
    buffer = new_buffer(slots=3)
    for block in blocks:
        recorder = BufferRecorder(buffer, block)
        for instruction in instructions:
            recorder.record(instruction._replace(block=block))
    return buffer


def slots(buffer):
    return [part for part in read_parts(io.BytesIO(buffer)) if isinstance(part, Slot)]


def test_without_the_security_value_a_recorder_does_nothing():
    buffer = new_buffer(slots=1)
    buffer[0] = 0
    before = bytes(buffer)
    for recorder in (BufferRecorder(buffer, 0), BufferRecorder(None, 0)):
        recorder.enter_fuse_scope()
        recorder.record(SET)
        recorder.set_register("control", 1)
        ThreadRecorder(recorder, (1, 1, 1)).end(Instruction("SIMT_END"))
        assert recorder.register("control") is None
    assert buffer == before


def test_registers_belong_to_a_physical_core_of_a_target_block():
    buffer = new_buffer(slots=3, target=0)
    BufferRecorder(buffer, 0, core_id=32768 + 30).set_register("control", 72)
    BufferRecorder(buffer, 1, core_id=30).set_register("control", 1)
    assert BufferRecorder(buffer, 0, core_id=30).register("control") == 72
    assert BufferRecorder(buffer, 0, core_id=31).register("control") == 8
    assert BufferRecorder(buffer, 0, core_id=75).register("control") is None


def test_an_undivided_chip_has_one_large_slot():
    buffer = new_buffer(slots=9, cache_mib=2, target=2, split_cores=False)
    BufferRecorder(buffer, 2, build=M200).record(SET._replace(block=2))
    assert [slot.number for slot in slots(buffer) if slot.head.is_target(slot.number)] == [2]
    assert found(check_buffer(buffer))[0].evidence["cores"] == ["aicore-2"]


@pytest.mark.parametrize(("build", "kept"), [(C220, 1), (C310, 0)])
def test_only_a_c220_keeps_marked_syncs_of_other_blocks(build, kept):
    buffer = new_buffer(slots=3, target=1)
    BufferRecorder(buffer, 0, build=build).record(SYNC)
    assert slots(buffer)[0].counters.seen == kept


def test_syncs_cannot_run_out_of_a_small_slot():
    buffer = new_buffer(slots=3, cache_mib=2, target=1)
    recorder = BufferRecorder(buffer, 0)
    for _ in range(4000):
        recorder.record(SYNC)
    assert [slot.counters.written for slot in slots(buffer)] == [(MIB - 65) // 276, 0, 0]


def test_lost_records_come_with_the_cache_size_and_silence_unpaired_flags():
    defects = check_buffer(recorded(SET, *[SYNC] * 8000))
    (finding,) = found(defects)
    assert "--cache-size=3" in finding.action
    assert finding.evidence["lost_records"] == 8000 - (MIB - 65 - 60) // 276
    assert defects.launches == {"incomplete": 1}


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [
        (RECORDS_AT + 60, 777, "unknown record tag 777; 1 records"),
        (GLOBAL_HEAD_BYTES + 24, 2 * MIB, "claims 2097152 written bytes and has room for 1048576"),
        (GLOBAL_HEAD_BYTES + 24, 100, "runs past the written bytes"),
        (GLOBAL_HEAD_BYTES + 8, 1, "not the 1 in 120 bytes"),
    ],
)
def test_damage_spoils_only_the_rest_of_its_slot(at, value, cause):
    buffer = recorded(UB_OVERRUN, SET, blocks=(0, 1))
    struct.pack_into("<I", buffer, at, value)
    defects = check_buffer(buffer)
    assert cause in defects.gaps[0]
    cores = {finding.evidence["error"]: finding.evidence["cores"] for finding in found(defects)}
    assert (cores["illegal_write"], cores["unpaired_flag"]) == (["aiv-0", "aiv-1"], ["aiv-1"])


def test_a_cut_buffer_yields_what_came_before():
    parts = []
    with pytest.raises(InputError, match=f"cut short at byte {RECORDS_AT + 70}"):
        parts.extend(read_parts(io.BytesIO(recorded(UB_OVERRUN, SET)[: RECORDS_AT + 70])))
    assert parts[-1].type == "STORE"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("26.0.0", {24: 3, 32: 3}),
        ("26.1.0", {24: 3, 32: 3, 44: 1, 104: 192}),
        ("master", {32: 3, 40: 3, 112: 192}),
    ],
)
def test_another_layout_is_refused_by_name(name, values):
    buffer = bytearray(layout.SECURITY_VALUE + bytes(60_000))
    for at, value in values.items():
        struct.pack_into("<I", buffer, at, value)
    with pytest.raises(InputError, match=f"layout of msSanitizer {name}"):
        check_buffer(buffer)


@given(
    st.dictionaries(
        st.integers(0, 119) | st.integers(GLOBAL_HEAD_BYTES, RECORDS_AT + 120), st.integers(0, 255)
    )
)
def test_any_damage_gives_a_result_or_an_input_error(changes):
    buffer = recorded(UB_OVERRUN, SET)
    for at, value in changes.items():
        buffer[at] = value
    with contextlib.suppress(InputError):
        assert sum(check_buffer(buffer).launches.values()) == 1


class Block:
    """Two SIMT threads, with 64 bytes that they may write and 64 that they may only read."""

    def __init__(self):
        regions = [Region(0x1000, 64), Region(0x2000, 64, READ)]
        self.buffer = new_buffer(
            slots=1, cache_mib=4, regions=regions, simt=1, simt_offset=MIB, simt_size=704
        )
        self.recorder = BufferRecorder(self.buffer, 0, build=C310)
        self.threads = ThreadRecorder(self.recorder, (1, 2, 1))

    def access(self, name, thread, address):
        self.threads.access(Instruction(name, fields={"idY": thread, "addr": address, "size": 4, "space": 1}))

    def barrier(self, *threads, pc=8):
        for thread in threads:
            self.threads.barrier(Instruction("THREAD_BLOCK_BARRIER", pc=pc, fields={"idY": thread}))

    def end(self):
        for thread in (0, 1):
            self.threads.end(Instruction("SIMT_END", fields={"idY": thread}))
        return check_buffer(self.buffer)


@pytest.mark.parametrize(
    ("first", "barrier", "second", "expected"),
    [
        ("SIMT_STG", False, "SIMT_LDG", ["race"]),
        ("SIMT_LDG", False, "SIMT_STG", ["race"]),
        ("SIMT_STG", False, "SIMT_STG", ["race", "write_overlap"]),
        ("SIMT_STG", True, "SIMT_STG", ["write_overlap"]),
        ("SIMT_STG", True, "SIMT_LDG", []),
        ("SIMT_LDG", False, "SIMT_LDG", []),
        ("SIMT_ATOM", False, "SIMT_ATOM", []),
    ],
)
def test_threads_that_share_a_byte(first, barrier, second, expected):
    block = Block()
    block.access(first, 0, 0x1000)
    block.barrier(*[0, 1] * barrier)
    block.access(second, 1, 0x1000)
    assert errors(block.end()) == expected


def test_an_atomic_needs_both_permissions():
    block = Block()
    block.access("SIMT_ATOM", 0, 0x2000)
    block.access("SIMT_ATOM", 1, 0x3000)
    assert block.end().errors == {"illegal_write": 2, "illegal_read": 1}


def test_counters_return_to_zero_and_a_missed_barrier_is_divergence():
    block = Block()
    block.recorder.record(Instruction("SIMT_CALL"))
    block.barrier(0, 1)
    assert block.recorder.field("threads_at_barrier") == 0
    block.barrier(0)
    (finding,) = found(block.end())
    assert (finding.evidence["error"], finding.evidence["thread"]) == ("divergent_barrier", "0,1,0")
    names = (
        "threads_at_barrier",
        "threads_ended",
        "threads_ended_again",
        "functions_ended",
        "functions_called",
    )
    assert [block.recorder.field(name) for name in names] == [1, 0, 0, 1, 1]


def test_too_many_barriers_or_errors_are_lost_records():
    block = Block()
    for pc in range(65):
        block.barrier(0, 1, pc=pc)
    assert errors(block.end()) == ["lost_records"]
    block = Block()
    for _ in range(4):
        block.access("SIMT_LDG", 0, 0x3000)
    lost, illegal = found(block.end())
    assert (lost.evidence["lost_records"], lost.evidence["cache_size"], illegal.evidence["count"]) == (
        2,
        36,
        2,
    )


def test_packets_carry_the_thread_areas():
    block = Block()
    block.access("SIMT_STG", 1, 0x2000)
    body = block.buffer[:RECORDS_AT] + block.buffer[GLOBAL_HEAD_BYTES + MIB :]
    assert errors(check_buffer(struct.pack("<IQ", 1001, len(body)) + body)) == ["illegal_write"]
