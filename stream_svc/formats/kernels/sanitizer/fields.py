"""Named little-endian fields at fixed offsets."""

import struct
from collections.abc import Mapping


class Fields:
    """Takes items such as `addr:Q@0`: a name, a `struct` code and an offset. Other bytes are left alone."""

    def __init__(self, items: str) -> None:
        self._places: dict[str, tuple[struct.Struct, int]] = {}
        codes, end = "<", 0
        for item in items.split():
            name, code, at = item.replace("@", ":").split(":")
            field = struct.Struct("<" + code)
            self._places[name] = (field, int(at))
            codes += f"{int(at) - end}x{code}"
            end = int(at) + field.size
        self._all = struct.Struct(codes)

    def read(self, data: bytes | bytearray, start: int = 0) -> dict[str, int]:
        return dict(zip(self._places, self._all.unpack_from(data, start), strict=True))

    def write(self, data: bytearray, start: int, values: Mapping[str, int]) -> None:
        for name, value in values.items():
            field, at = self._places[name]
            field.pack_into(data, start + at, value)
