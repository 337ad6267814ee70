"""Saved state: plain values and NumPy arrays, as MessagePack.

What `save()` returns is stored by sidecars, so later code must keep loading it: add keys, and rename none.
"""

import io
from typing import Any

import msgspec
import numpy as np

from stream_svc.model.errors import InputError

# Values: None, bool, 64-bit int, float, str, bytes, arrays, and lists and dicts of these.
# Tuples and sets come back as lists, and a Struct as a dict or list: restore it with `msgspec.convert`.
State = dict[str, Any]

_NPY_EXTENSION = 1


def pack_state(state: State) -> bytes:
    return msgspec.msgpack.encode(state, enc_hook=_pack_value)


def unpack_state(data: bytes) -> State:
    try:
        return msgspec.msgpack.Decoder(dict[str, Any], ext_hook=_unpack_array).decode(data)
    except (msgspec.DecodeError, ValueError, EOFError, RecursionError) as error:
        raise InputError(f"damaged state: {error}") from error


def _pack_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        buffer = io.BytesIO()
        np.save(buffer, value, allow_pickle=False)
        return msgspec.msgpack.Ext(_NPY_EXTENSION, buffer.getvalue())
    if isinstance(value, np.generic):
        return value.item()
    # The error by which msgspec expects a hook to refuse a type.
    raise NotImplementedError(f"cannot save a {type(value).__name__}")


def _unpack_array(_code: int, data: memoryview) -> Any:
    """`np.load` would allocate whatever the header claims, before it finds the data missing."""
    stream = io.BytesIO(data)
    try:
        np.lib.format.read_magic(stream)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        values = np.frombuffer(data[stream.tell() :], dtype)
        return values.reshape(shape, order="F" if by_column else "C").copy()
    except Exception as error:  # the header is Python source, which can be wrong in any way
        raise ValueError(f"an array is unreadable: {error}") from error
