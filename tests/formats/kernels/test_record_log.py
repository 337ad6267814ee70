import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.kernels.sanitizer.record_log import RecordLog
from stream_svc.kernels.defects import MAX_PLACES
from tests.support.kernels import check_lines, errors, found

FINISH = ["BLOCK_FINISH, 8, deviceId:0", "KERNEL_FINISH, 9, deviceId:0"]


def record(name, fields, pc=0x100, device=0, core="aiv-0", serial=1):
    return f"{name}, {serial}, {core}, loc--1-8, {pc:#x}, {fields}, deviceId:{device}"


def flag(name, event=0, **more):
    return record(f"{name}_FLAG", f"dst:PIPE_V;src:PIPE_MTE2;eventid:{event}", **more)


def move(ub=0, gm=0x1000, stride=0, pad="NONE", **more):
    sides = f"dst:(type:UB;addr:{ub:#x};stride:0);src:(type:GM;addr:{gm:#x};stride:{stride})"
    return record("DMA_MOV", f"{sides};nburst:2;lenburst:4;padmode:{pad};bytemode:DISABLE", **more)


def host(kind, size=256):
    fields = f"type:{kind}, coreId:-1, srcAddr:0x0, dstAddr:0x1000, memInfoSrc:ACL, memSize:{size}"
    return f"RecordVersion:MEMORY_RECORD, serialNo:0, {fields}, deviceId:0"


def summary(name):
    return f"[I] Receive kernel summary. kernelName: {name}, pcStartAddr:0x0, blockDim:1, kernelType:1"


def chip(code, device=0):
    return f"[I] Receive device summary. device:{code}, blockSize:32, blockNum:24, deviceId:{device}"


def check(*lines):
    return check_lines(RecordLog(), "\n".join(lines))


@pytest.mark.parametrize(
    ("lines", "bad_bytes"),
    [
        ([host("MALLOC"), move()], []),
        ([host("MALLOC"), move(stride=1)], [32]),
        ([host("MALLOC"), move(stride=1, pad="MODE1")], []),
        ([host("MALLOC"), host("FREE"), move()], [256]),
        ([move(gm=0x9000)], []),
        ([move(serial=5_000_000), host("MALLOC"), move(gm=0x9000)], []),
    ],
    ids=["inside", "strided", "padded", "freed", "no allocations known", "beginning missing"],
)
def test_device_memory_is_judged_against_known_allocations(lines, bad_bytes):
    assert [finding.evidence["bytes"] for finding in found(check(*lines, *FINISH))] == bad_bytes


@pytest.mark.parametrize(
    ("device", "kib", "confidence"),
    [([chip(2)], 192, ["high"]), ([chip(20)], 192, []), ([], 192, ["low"]), ([], 256, ["high"])],
)
def test_on_chip_capacity_follows_the_chip(device, kib, confidence):
    assert found(check(*device, move(ub=192 * 1024 - 256), *FINISH)) == []
    assert [
        each.confidence for each in found(check(*device, move(ub=kib * 1024 - 32), *FINISH))
    ] == confidence


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([flag("WAIT"), flag("SET")], []),
        ([flag("WAIT")], []),
        ([flag("SET"), flag("WAIT", event=1)], ["unpaired_flag"]),
        ([flag("SET"), flag("WAIT", core="aic-0")], ["unpaired_flag"]),
        ([flag("SET"), move(), flag("SET"), flag("WAIT"), record("VEC_DUP", ""), flag("WAIT")], []),
        (
            [flag("WAIT"), move(), record("PIPE_BARRIER", "pipe:PIPE_V"), flag("WAIT", pc=8)],
            ["redundant_flag"] * 2,
        ),
        ([flag("WAIT"), record("NEW_INSTRUCTION", "x:1"), flag("WAIT")], []),
    ],
)
def test_flags(lines, expected):
    assert errors(check(*lines, *FINISH)) == expected


def test_the_older_of_two_sets_is_left_over():
    (finding,) = found(check(flag("SET", pc=1), move(), flag("SET", pc=2), flag("WAIT"), *FINISH))
    assert finding.evidence["pc"] == "0x1"


def test_devices_that_interleave_keep_their_own_kernels_and_flags():
    lines = [
        chip(2),
        chip(2, 1),
        summary("first_mix_aic"),
        summary("second"),
        flag("SET"),
        flag("WAIT", device=1),
    ]
    stamp = "[2026-01-01 00:00:00] [77] [checker.cpp:441] "
    defects = check(*(stamp + line for line in [*lines, "FINISH, 3, deviceId:1", *FINISH]))
    assert [finding.id for finding in found(defects)] == ["kernel_error/first/unpaired_flag/0x100"]
    assert defects.launches == {"clean": 1, "faulty": 1}


@pytest.mark.parametrize("lines", [[summary("k"), flag("SET")], [summary("k")]])
def test_an_unfinished_kernel_is_neither_clean_nor_blamed(lines):
    defects = check(*lines)
    assert (found(defects), defects.launches, len(defects.gaps)) == ([], {"incomplete": 1}, 1)


def test_a_slot_that_is_full_to_the_brim_probably_overflowed():
    defects = check(flag("SET"), *[record("MSTX_STUB", "")] * 3798, *FINISH)
    (finding,) = found(defects)
    assert (finding.evidence["error"], finding.confidence) == ("lost_records", "low")
    assert defects.launches == {"incomplete": 1}


def test_places_are_bounded_for_each_kind_and_all_are_counted():
    defects = check(*(move(ub=2**20, pc=pc) for pc in range(1, 101)), flag("SET"), *FINISH)
    assert errors(defects) == ["illegal_write"] * MAX_PLACES + ["unpaired_flag"]
    assert defects.errors["illegal_write"] == 100


@given(
    st.sampled_from([move(), flag("SET"), host("MALLOC"), chip(2)]), st.integers(0, 160), st.text("09x-(:;,A")
)
def test_a_garbled_line_is_read_or_refused(line, at, junk):
    log = RecordLog()
    with contextlib.suppress(ValueError):
        log.feed(line[:at] + junk + line[at + 1 :])
    assert check_lines(log, "\n".join(FINISH)).launches
