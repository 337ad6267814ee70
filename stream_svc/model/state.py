"""Saved state: each part declares a `Shape`, which is stored as MessagePack.

A shape is packed by msgspec, in one pass. It is unpacked by msgpack, as plain values that can be upgraded.

A later release must load what an earlier one saved. Adding a field with a default, or a column, is safe.
Any other change needs a step in `state/upgrades`.
"""

import functools
import io
import typing
from typing import Any, TypeVar

import msgpack
import msgspec
import numpy as np

from stream_svc.model.columns import Columns, Table
from stream_svc.model.errors import InputError

# A shape as plain values and arrays, which is what upgrades work on.
State = dict[str, Any]

_NPY_EXTENSION = 1
_Loaded = TypeVar("_Loaded")


class Shape(msgspec.Struct, forbid_unknown_fields=True):
    """What one part saves. A key that it does not know is an error, so that a rename cannot lose data.

    A field of rows names its table, as in `Annotated[Rows, STEPS]` or `Annotated[list[Columns], TASKS]`,
    and is then loaded by column name.
    """

    def __post_init__(self) -> None:
        for name, table in tables_of(type(self)).items():
            setattr(self, name, _by_name(table, getattr(self, name)))


@functools.cache
def tables_of(shape: type[Shape]) -> dict[str, Table]:
    hints = typing.get_type_hints(shape, include_extras=True)
    notes = {name: getattr(hint, "__metadata__", ()) for name, hint in hints.items()}
    return {name: note for name in notes for note in notes[name] if isinstance(note, Table)}


def as_shape(state: Any, shape: type[_Loaded]) -> _Loaded:
    try:
        return msgspec.convert(state, shape, dec_hook=_as_arrays, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise InputError(f"saved state of an unknown shape: {error}") from error


def shape_of(part: Any) -> Any:
    """The shape that a part declares, as the parameter `state` of its `load`."""
    return typing.get_type_hints(part.load)["state"]


def _by_name(table: Table, value: Any) -> Any:
    if isinstance(value, Columns | np.ndarray):
        return table.by_name(value)
    if isinstance(value, dict):
        return {key: _by_name(table, item) for key, item in value.items()}
    return value and [_by_name(table, item) for item in value]


def _as_arrays(kind: Any, value: Any) -> Any:
    if kind is Columns and isinstance(value, dict):
        return Columns({name: _as_arrays(np.ndarray, column) for name, column in value.items()})
    if kind is not Columns and isinstance(value, np.ndarray):
        return value
    raise TypeError(f"expected arrays, got {type(value).__name__}")


def pack_state(state: object) -> bytes:
    return msgspec.msgpack.encode(state, enc_hook=_pack_value)


def pack_plain(state: State) -> bytes:
    """The reverse of `unpack_state`."""
    return bytes(msgpack.packb(state, default=lambda array: msgpack.ExtType(_NPY_EXTENSION, _as_npy(array))))


def unpack_state(data: bytes) -> State:
    try:
        state = msgpack.unpackb(data, ext_hook=_unpack_array, strict_map_key=False)
        return msgspec.convert(state, State)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise InputError(f"damaged state: {error!r}") from error


def _pack_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return msgspec.msgpack.Ext(_NPY_EXTENSION, _as_npy(value))


def _as_npy(array: object) -> bytes:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        raise TypeError(f"cannot save a {type(array).__name__}")
    return _npy_header(array.dtype, array.shape) + array.tobytes()


@functools.lru_cache(256)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Writing one costs more than copying a column, and the columns of a table share theirs."""
    header, descr = io.BytesIO(), np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _unpack_array(_code: int, data: bytes) -> Any:
    """`np.load` would allocate whatever the header claims, before it finds the data missing."""
    stream = io.BytesIO(data)
    try:
        np.lib.format.read_magic(stream)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        values = np.frombuffer(data, dtype, offset=stream.tell())
        return values.reshape(shape, order="F" if by_column else "C").copy()
    except Exception as error:  # the header is Python source, which can be wrong in any way
        raise ValueError(f"an array is unreadable: {error}") from error
