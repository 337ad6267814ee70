"""The fields of a kernel record's line in the record log, under the names that a buffer gives them."""

import re
from collections.abc import Callable

from stream_svc.kernels.instructions import FLAGS, MEMORIES, PIPES, SCALAR_ACCESSES, SPACES, Instruction

_LOCATED = re.compile(r"loc--?\d+-(\d{1,19}),\s*0x([0-9a-fA-F]{1,16})\b")
_FIELD = re.compile(r"\b(\w+):\s*(\(|-?\w+)|\)")
_ELEMENT_TYPES = ("B4", "B8", "B16", "B32")


def _number(text: str) -> int:
    value = int(text, 16 if text.startswith("0X") else 10)
    if not 0 <= value < 2**64:
        raise ValueError(f"{value} is out of range")
    return value


def _among(names: tuple[str, ...]) -> Callable[[str], int]:
    """A name that is new to us gets a number past the known ones, which no check judges."""
    numbers = {name: number for number, name in enumerate(names)}
    return lambda text: numbers.get(text.removeprefix("PIPE_"), len(names))


_Reading = dict[str, tuple[str, Callable[[str], int]]]
_MOVE: _Reading = {
    **{side: (f"{side}.addr", _number) for side in ("src", "dst")},
    **{f"{side}MemType": (f"{side}.type", _among(MEMORIES)) for side in ("src", "dst")},
    "nBurst": ("nburst", _number),
    "lenBurst": ("lenburst", _number),
}
_SCALAR: _Reading = {"addr": ("addr", _number), "size": ("size", _number), "space": ("type", _among(SPACES))}
_FLAG: _Reading = {
    "src": ("src", _among(PIPES)),
    "dst": ("dst", _among(PIPES)),
    "eventID": ("eventid", _number),
}
_READINGS: dict[str, _Reading] = {
    **dict.fromkeys(SCALAR_ACCESSES, _SCALAR),
    **dict.fromkeys(FLAGS, _FLAG),
    "DMA_MOV": {
        **_MOVE,
        **{f"{side}Stride": (f"{side}.stride", _number) for side in ("src", "dst")},
        "padMode": ("padmode", _among(("NONE",))),
        "byteMode": ("bytemode", _among(("DISABLE",))),
    },
    "MOV_ALIGN": {
        **_MOVE,
        **{f"{side}Gap": (f"{side}.gap", _number) for side in ("src", "dst")},
        "dataType": ("datatype", _among(_ELEMENT_TYPES)),
        "leftPaddingNum": ("leftpaddingnum", _number),
        "rightPaddingNum": ("rightpaddingnum", _number),
    },
}


def read_instruction(record_type: str, block: int, text: str) -> Instruction:
    """`text` is the line after its core. Raises ValueError if a field that a check needs is unreadable."""
    reading = _READINGS.get(record_type)
    if reading is None:
        return Instruction(record_type, block)
    located, found = _LOCATED.search(text), read_fields(text)
    if located is None:
        raise ValueError("it has no location")
    try:
        fields = {name: convert(found[key]) for name, (key, convert) in reading.items()}
    except KeyError as error:
        raise ValueError(f"it has no field {error}") from error
    return Instruction(record_type, block, int(located[1]), int(located[2], 16), fields)


def read_fields(text: str) -> dict[str, str]:
    """Keys in lower case, with a group's name and a dot before its own, and values in upper case."""
    fields, group = {}, ""
    for key, value in _FIELD.findall(text):
        if value == "(":
            group = key.lower() + "."
        elif key:
            fields[group + key.lower()] = value.upper()
        else:
            group = ""
    return fields


def number_field(fields: dict[str, str], key: str) -> int:
    if key not in fields:
        raise ValueError(f"it has no field '{key}'")
    return _number(fields[key])
