"""A record is a tag and at once its payload. Fields keep the vendor's names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stream_svc.formats.kernels.sanitizer.fields import Fields
from stream_svc.formats.kernels.sanitizer.record_types import BY_NAME, BY_TAG, RecordType
from stream_svc.kernels.instructions import FLAGS, SCALAR_ACCESSES, Instruction
from stream_svc.kernels.online import OnlineError, OnlineKind
from stream_svc.model.errors import InputError

TAG_BYTES = 4
ONLINE_ERROR_TAG = 60000
# Errors of one instruction. There are nine kinds, and each is raised once.
MAX_ONLINE_ERRORS = 64

_LOCATION = Fields("file:Q@0 line:Q@8 pc:Q@16 block:H@24")
_ERROR_HEAD, _ERROR_HEAD_BYTES = Fields("count:I@0 tag:I@4 size:H@8"), 32
_DESCRIPTOR, _DESCRIPTOR_BYTES = Fields("idX:H@32 idY:H@34 idZ:H@36 space:i@40 kind:B@44"), 128
_BAD_ACCESS = Fields("address:Q@72 size:Q@80")
_CONFLICT = Fields("address:Q@112")

_SIMT_ACCESSES = [each.name for tag, each in BY_TAG.items() if 40000 <= tag <= 40009]
# Of other types only the location is read.
_PAYLOADS = {
    **dict.fromkeys(SCALAR_ACCESSES, Fields("addr:Q@0 size:Q@8 space:i@48 dataType:B@52 alignSize:B@53")),
    **dict.fromkeys(FLAGS, Fields("src:I@32 dst:I@36 eventID:Q@40")),
    **dict.fromkeys(
        _SIMT_ACCESSES,
        Fields("addr:Q@0 size:Q@8 idX:H@48 idY:H@50 idZ:H@52 space:i@56 detailedDataType:B@60"),
    ),
    **dict.fromkeys(("SIMT_START", "SIMT_END", "THREAD_BLOCK_BARRIER"), Fields("idX:H@32 idY:H@34 idZ:H@36")),
    "DMA_MOV": Fields(
        """dst:Q@0 src:Q@8 nBurst:H@48 lenBurst:H@50 srcStride:H@52 dstStride:H@54
        dstMemType:B@56 srcMemType:B@57 padMode:B@58 byteMode:B@59"""
    ),
    "MOV_ALIGN": Fields(
        """dst:Q@0 src:Q@8 srcGap:I@48 dstGap:I@52 lenBurst:I@56 nBurst:H@60
        dstMemType:B@62 srcMemType:B@63 dataType:B@64 leftPaddingNum:B@65 rightPaddingNum:B@66"""
    ),
    "BINARY_OP": Fields(
        """dst:Q@0 src0:Q@8 src1:Q@16 mask0:Q@56 mask1:Q@64
        dstBlockStride:H@72 src0BlockStride:H@74 src1BlockStride:H@76
        dstRepeatStride:H@78 src0RepeatStride:H@80 src1RepeatStride:H@82
        dstBlockSize:H@84 src0BlockSize:H@86 src1BlockSize:H@88 repeat:B@90
        dstBlockNum:B@91 src0BlockNum:B@92 src1BlockNum:B@93
        dstDataBits:B@94 src0DataBits:B@95 src1DataBits:B@96 maskMode:B@97"""
    ),
    "PIPE_BARRIER": Fields("pipe:I@32"),
    "FFTS_SYNC": Fields("dst:I@32 mode:B@36 flagID:B@37"),
    "WAIT_FLAG_DEV": Fields("flagID:B@32"),
    "MSTX_STUB": Fields("interfaceType:I@0 bufferLens:I@4 addr:Q@48 flagId:H@56 pipe:I@60"),
}
_NO_FIELDS = Fields("")


class ErrorRecord(NamedTuple):
    """All that the device's online check found in one instruction of one thread."""

    instruction: Instruction
    errors: Sequence[OnlineError]


Record = Instruction | ErrorRecord


def read_record(take: Callable[[int], bytes]) -> Record:
    """`take` gives exactly so many of the next bytes, or raises."""
    tag = int.from_bytes(take(TAG_BYTES), "little")
    if tag != ONLINE_ERROR_TAG:
        record_type = _known(tag)
        return _decode(record_type, take(record_type.size))
    head = _ERROR_HEAD.read(take(_ERROR_HEAD_BYTES))
    record_type = _known(head["tag"])
    if head["size"] != record_type.size or head["count"] > MAX_ONLINE_ERRORS:
        raise InputError(f"an online error claims {head['count']} errors in {head['size']} bytes")
    instruction = _decode(record_type, take(record_type.size))
    return ErrorRecord(instruction, [_decode_error(take(_DESCRIPTOR_BYTES)) for _ in range(head["count"])])


def encode_record(record: Record) -> bytes:
    if isinstance(record, Instruction):
        return BY_NAME[record.type].tag.to_bytes(TAG_BYTES, "little") + _encode(record)
    instruction, record_type = record.instruction, BY_NAME[record.instruction.type]
    head = bytearray(_ERROR_HEAD_BYTES)
    _ERROR_HEAD.write(
        head, 0, {"count": len(record.errors), "tag": record_type.tag, "size": record_type.size}
    )
    descriptors = (_encode_error(instruction, error) for error in record.errors)
    return b"".join(
        [ONLINE_ERROR_TAG.to_bytes(TAG_BYTES, "little"), head, _encode(instruction), *descriptors]
    )


def _known(tag: int) -> RecordType:
    if tag not in BY_TAG:
        raise InputError(f"unknown record tag {tag}")
    return BY_TAG[tag]


def _decode(record_type: RecordType, payload: bytes) -> Instruction:
    fields = _PAYLOADS.get(record_type.name, _NO_FIELDS).read(payload)
    return Instruction(record_type.name, fields=fields, **_LOCATION.read(payload, record_type.location_at))


def _encode(instruction: Instruction) -> bytearray:
    record_type = BY_NAME[instruction.type]
    payload = bytearray(record_type.size)
    _write_location(payload, record_type.location_at, instruction)
    _PAYLOADS.get(record_type.name, _NO_FIELDS).write(payload, 0, instruction.fields)
    return payload


def _write_location(data: bytearray, start: int, instruction: Instruction) -> None:
    _LOCATION.write(
        data, start, {name: getattr(instruction, name) for name in ("file", "line", "pc", "block")}
    )


def _decode_error(descriptor: bytes) -> OnlineError:
    kind = _DESCRIPTOR.read(descriptor)["kind"]
    if kind <= OnlineKind.MISALIGNED:
        return OnlineError(kind, **_BAD_ACCESS.read(descriptor))
    return OnlineError(kind, **(_CONFLICT.read(descriptor) if kind <= OnlineKind.WRITE_WRITE_RACE else {}))


def _encode_error(instruction: Instruction, error: OnlineError) -> bytearray:
    descriptor = bytearray(_DESCRIPTOR_BYTES)
    _write_location(descriptor, 0, instruction)
    copied = {name: instruction.fields.get(name, 0) for name in ("idX", "idY", "idZ", "space")}
    _DESCRIPTOR.write(descriptor, 0, copied | {"kind": error.kind})
    if error.kind <= OnlineKind.MISALIGNED:
        _BAD_ACCESS.write(descriptor, 0, {"address": error.address, "size": error.size})
    else:
        _CONFLICT.write(descriptor, 0, {"address": error.address})
    return descriptor
