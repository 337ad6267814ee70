"""Loads pickles that hold only dicts, lists, tuples and scalars.

`pickle` is not used, even with globals refused: a memo index or a length of a few bytes makes it allocate
gigabytes, and a deeply nested key overflows its stack.
"""

import pickletools
from typing import Any

from stream_svc.model.errors import InputError

# A dump takes about 60 for an entry, so this holds 30 times the default ring. Each builds one small object.
MAX_INSTRUCTIONS = 4_000_000

_SCALARS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_COUNTED = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MARKED = {"APPENDS", "SETITEMS", "TUPLE", "LIST", "DICT"}


def load_plain(data: bytes) -> Any:
    """The value. Its parts may be shared or circular, so walk it only to a fixed depth."""
    machine = _Unpickler()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > MAX_INSTRUCTIONS:
                raise InputError(f"the pickle has over {MAX_INSTRUCTIONS:,} instructions")
            machine.run(opcode.name, argument)
        return machine.stack[-1]
    except InputError:
        raise
    except (ValueError, IndexError, KeyError, AttributeError, TypeError, OverflowError, DeprecationWarning):
        raise InputError("the pickle is damaged or cut short") from None


class _Unpickler:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, name: str, argument: Any) -> None:
        if name in _SCALARS:
            self.stack.append(argument)
        elif name in ("BINGET", "LONG_BINGET"):
            self.stack.append(self._memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name in _CONSTANTS:
            self.stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            self.stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "MARK":
            self._marks.append(len(self.stack))
        elif name in _COUNTED or name in _MARKED:
            start = -_COUNTED[name] if name in _COUNTED else self._marks.pop()
            items = self.stack[start:]
            del self.stack[start:]
            self._collect(name, items)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise InputError(
                f"refused: the pickle holds {name}, and only plain data is loaded, never a global"
            )

    def _collect(self, name: str, items: list[Any]) -> None:
        if name.startswith("TUPLE"):
            self.stack.append(tuple(items))
        elif name == "LIST":
            self.stack.append(items)
        elif name.startswith("APPEND"):
            self.stack[-1].extend(items)
        else:
            if name == "DICT":
                self.stack.append({})
            keys = items[::2]
            if not all(isinstance(key, str) or (isinstance(key, int) and abs(key) < 1 << 60) for key in keys):
                raise InputError("refused: the pickle has a key that is neither text nor a small number")
            self.stack[-1].update(zip(keys, items[1::2], strict=True))
