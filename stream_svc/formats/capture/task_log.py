"""`stars_soc.data`: a record for each start and each end of a task on the device.

A decoded record has a `tick`, a `code` and a `key`. The key's low 32 bits are the task's id: on V4
`stream << 16 | task`, on V6 the task id alone. An FFTS+ sub-task adds `SUB_TASK_KEY` and `context << 32`.
"""

import numpy as np

from stream_svc.formats.capture.records import Records, field
from stream_svc.model.activity import TaskClass
from stream_svc.model.columns import Columns, Ints, Mask, Rows

SUB_TASK_KEY = 1 << 31
# On V6 the log names no stream.
NO_STREAM = 0xFFFF

# A code is the task's type in the low 6 bits, with these flags.
SUB_TASK = 0x40
END = 0x80

_FFTS_START = 34


def _types(text: str) -> dict[int, str]:
    return {int(number): name for number, name in (item.strip().split(" ", 1) for item in text.split(","))}


_V4_TYPES = _types(
    "0 AI_CORE, 1 AI_CPU, 2 AIV_SQE, 3 PLACE_HOLDER_SQE, 4 EVENT_RECORD_SQE, 5 EVENT_WAIT_SQE,"
    "6 NOTIFY_RECORD_SQE, 7 NOTIFY_WAIT_SQE, 8 WRITE_VALUE_SQE, 9 VQ6_SQE, 10 TOF_SQE, 11 SDMA_SQE,"
    "12 VPC_SQE, 13 JPEGE_SQE, 14 JPEGD_SQE, 15 DSA_SQE, 16 ROCCE_SQE, 17 PCIE_DMA_SQE, 18 HOST_CPU_SQE,"
    "19 CDQM_SQE, 20 C_CORE_SQE"
)
_V6_TYPES = _types(
    "0 AI_CORE, 1 AIV_SQE, 2 FUSION, 3 PLACE_HOLDER_SQE, 4 AICPU_H, 5 AICPU_D, 6 NOTIFY_RECORD_SQE,"
    "7 NOTIFY_WAIT_SQE, 8 WRITE_VALUE_SQE, 9 UBDMA, 10 ASYNCDMA, 11 SDMA_SQE, 12 VPC_SQE, 13 JPEGE_SQE,"
    "14 JPEGD_SQE, 15 CMO_SQE, 16 CCU_SQE, 20 CONDITION_SQE, 21 END_SQE"
)
_SUB_TASK_TYPES = _types(
    "0 AIC, 1 AIV, 3 Notify Wait, 4 Notify Record, 5 Write Value, 6 MIX_AIC, 7 MIX_AIV, 8 SDMA,"
    "9 Data Context, 10 Invalidate Data Context, 11 Writeback Data Context, 12 AI_CPU, 13 Load Context,"
    "15 DSA"
)
# The beginnings of type names.
_CLASSES = {
    TaskClass.COMPUTE: ("AI", "MIX_", "FUSION", "DSA", "VPC", "JPEG"),
    TaskClass.COMMUNICATION: ("ROCCE", "UBDMA", "CCU"),
    TaskClass.COPY: ("SDMA", "PCIE_DMA", "ASYNCDMA"),
    TaskClass.SYNC: ("EVENT_", "NOTIFY_", "Notify", "WRITE_VALUE", "Write Value"),
}


def type_names(*, v6: bool) -> list[str]:
    """By the code of a start record."""
    tables = (_V6_TYPES if v6 else _V4_TYPES, _SUB_TASK_TYPES)
    return [table.get(number, "UNKNOWN") for table in tables for number in range(SUB_TASK)]


def type_classes(*, v6: bool) -> Rows:
    """What the type alone says of a task, by the code of its start record."""
    classes = [
        next((kind for kind, starts in _CLASSES.items() if name.startswith(starts)), TaskClass.OTHER)
        for name in type_names(v6=v6)
    ]
    return np.array(classes, np.uint8)


def decode(records: Records, *, v6: bool, expanded: bool) -> tuple[Columns, Mask]:
    """Every record, with its rolling `counter`, and which of them are starts or ends."""
    words = field(records, 0, "u8").copy().view(np.uint16)
    head = words[0::4].copy()
    function = head.astype(np.uint8) & 0x3F
    sqe_type = (head >> 10).astype(np.uint8)
    code = sqe_type | (function & 1) * np.uint8(END)
    is_task = function < 2
    if v6:
        key = words.view(np.uint32)[1::2].astype(np.int64)
    else:
        key = v4_ids(words[2::4].copy(), words[3::4].copy(), sqe_type, expanded=expanded)
        is_sub_task = function & 0xFE == _FFTS_START
        is_task |= is_sub_task
        if is_sub_task.any():
            detail = field(records, 16, "u4") * is_sub_task
            halves = key.view(np.uint32)
            halves[0::2] |= is_sub_task * np.uint32(SUB_TASK_KEY)
            halves[1::2] = detail >> 16
            sub_type = np.minimum(detail.astype(np.uint8), SUB_TASK - 1) | SUB_TASK
            code ^= (sqe_type ^ sub_type) * is_sub_task
    counter = (head >> 6).astype(np.uint8) & 0xF
    return Columns(key=key, tick=field(records, 8, "i8").copy(), code=code, counter=counter), is_task


def in_launch_order(keys: Ints) -> Ints:
    """A number for each key, by which the records of a stream are nearly in order, and so quickly sorted."""
    ranked = keys & SUB_TASK_KEY - 1
    ranked <<= 32
    ranked |= keys >> 31
    return ranked


def v4_ids(stream_word: Rows, task_word: Rows, sqe_type: Rows | int, *, expanded: bool) -> Ints:
    """`stream << 16 | task`, from two 16-bit words whose low bits the hardware may have swapped."""
    differing = stream_word ^ task_word
    if expanded:
        swapped = (stream_word >= 0x8000) & (sqe_type != 3) & (sqe_type != 4)
        change = (differing & 0x7FFF) * swapped
        stream, task = (stream_word ^ change) & 0x7FFF, task_word ^ change
    else:
        change = (differing & 0x0FFF) * (stream_word & 0x3000 == 0x2000)
        high_bits = (differing & 0xE000) * (stream_word & 0x1000 != 0)
        stream, task = (stream_word ^ change) & 0x07FF, task_word ^ change ^ high_bits
    ids: Ints = (stream.astype(np.uint32) << 16 | task).astype(np.int64)
    return ids
