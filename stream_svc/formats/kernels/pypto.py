"""PyPTO's graph dumps: the JSON that the compiler writes before and after each pass."""

import re
from collections import defaultdict
from typing import Annotated, Any

import msgspec

from stream_svc.formats.text import to_utf8
from stream_svc.kernels.assemble import Producer, Scalar, Tensor
from stream_svc.model.errors import InputError
from stream_svc.model.text import clipped

VERSION = "2.0"
# Axes of a tensor. PyPTO's have at most five; the sweep sorts once for each.
MAX_RANK = 16

# Bounded so that an offset plus a size fits 64 bits.
_MAX_COORDINATE = 2**62
_Coordinate = Annotated[int, msgspec.Meta(gt=-_MAX_COORDINATE, lt=_MAX_COORDINATE)]
_PASS_DUMP = re.compile(r"(Before|After)_\d+_([A-Za-z0-9]+)_.*\.json")
_CHECKED_STAGES = {("Before", "SplitReshape"), ("After", "MergeViewAssemble")}
_GRAPH_KEY = re.compile(r'"(?:\w*funcmagic|func_magicname|opmagic|ioperands|rawtensors?)"\s*:')


class _DumpedTensor(msgspec.Struct, gc=False):
    magic: int
    shape: Annotated[tuple[_Coordinate, ...], msgspec.Meta(max_length=MAX_RANK)]
    dynvalidshape: list[Any] | None = None


class _Operation(msgspec.Struct, gc=False):
    opcode: str
    opmagic: _Coordinate
    ioperands: list[int] | None = None
    ooperands: list[_Coordinate] | None = None
    attr: Any = None
    file: Any = None
    line: Any = None


class _Function(msgspec.Struct):
    func_magicname: str = ""
    funcmagic: int = 0
    tensors: list[_DumpedTensor] | None = None
    operations: list[_Operation] | None = None


class _Dump(msgspec.Struct):
    functions: list[_Function]
    version: str = VERSION


def is_graph_dump(head: str) -> bool:
    return head.lstrip().startswith("{") and '"functions"' in head and bool(_GRAPH_KEY.search(head))


def is_pass_dump(name: str) -> bool:
    return _PASS_DUMP.fullmatch(name) is not None


def is_other_pass(name: str) -> bool:
    """Whether the name is that of a stage which the rule is not meant for: untiled, or already lowered."""
    match = _PASS_DUMP.fullmatch(name)
    return match is not None and match.groups() not in _CHECKED_STAGES


def read_graph(data: bytes) -> list[tuple[str, list[Tensor]]]:
    """Each function's name, and those of its tensors that some op writes."""
    data = to_utf8(data)
    try:
        dump = msgspec.json.decode(data, type=_Dump)
        if dump.version != VERSION:
            raise InputError(f"graph dump version {clipped(dump.version)!r} is not supported, only {VERSION}")
        return [
            (clipped(function.func_magicname or f"function_{function.funcmagic}"), _tensors(function))
            for function in dump.functions
        ]
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"not a PyPTO graph dump: {error}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"the graph dump is half-written or damaged: {error}") from error


def _tensors(function: _Function) -> list[Tensor]:
    inputs = {tensor.magic: tensor for tensor in function.tensors or ()}
    producers = defaultdict(list)
    for operation in sorted(function.operations or (), key=lambda operation: operation.opmagic):
        try:
            producer = _producer(operation, inputs)
        except ValueError as error:
            where = f"ASSEMBLE op {operation.opmagic} of {clipped(function.func_magicname)}"
            raise InputError(f"{where} is unreadable: {error}") from error
        for magic in dict.fromkeys(operation.ooperands or ()):
            producers[magic].append(producer)
    return [Tensor(magic, each) for magic, each in producers.items()]


def _producer(operation: _Operation, tensors: dict[int, _DumpedTensor]) -> Producer:
    if operation.opcode.strip().upper() != "ASSEMBLE":
        return Producer(opmagic=operation.opmagic, is_assemble=False)
    if not operation.ioperands or operation.ioperands[0] not in tensors:
        raise ValueError("its input is not among the function's tensors")
    tensor = tensors[operation.ioperands[0]]
    offset, dynamic_offset = _offsets(operation.attr, len(tensor.shape))
    return Producer(
        opmagic=operation.opmagic,
        shape=tensor.shape,
        offset=None if offset is None else tuple(map(_coordinate, offset)),
        dynamic_offset=tuple(map(_scalar, dynamic_offset)),
        valid_shape=tuple(map(_scalar, tensor.dynvalidshape or ())),
        source=_source(operation),
    )


def _offsets(attr: Any, rank: int) -> tuple[list[Any] | None, list[Any]]:
    """The static and the dynamic offset. The old form is a memory type and then only the static one."""
    if attr is None:
        return None, []
    if not isinstance(attr, list):
        raise ValueError("its attr is not a list")
    if len(attr) == rank + 1 and all(type(item) is int for item in attr):
        return attr[1:], []
    groups, position = [], 1
    while position < len(attr) and type(count := attr[position]) is int and count >= 0:
        groups.append(attr[position + 1 : position + 1 + count])
        position += 1 + count
    if len(groups) != 3 or position != len(attr):
        raise ValueError("its attr is in neither the current nor the old form")
    return groups[0], groups[1]


def _scalar(item: Any) -> Scalar:
    if type(item) is not list or not item:
        raise ValueError("it has a malformed scalar")
    if item[0] != 0:
        return None
    if len(item) != 2 or type(item[1]) is not int:
        raise ValueError("it has a malformed literal")
    return item[1] - 2**64 if item[1] >= 2**63 else item[1]


def _coordinate(item: Any) -> int:
    if type(item) is not int or abs(item) >= _MAX_COORDINATE:
        raise ValueError("its offset is not a list of 63-bit integers")
    return item


def _source(operation: _Operation) -> str | None:
    if not operation.file or not isinstance(operation.file, str):
        return None
    return clipped(f"{operation.file}:{operation.line}" if type(operation.line) is int else operation.file)
