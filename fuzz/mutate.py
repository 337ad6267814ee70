"""Changes that keep most of an input valid, and so reach what lies behind its parser."""

import contextlib
import json
import re
from collections.abc import Iterator
from random import Random
from typing import Any

_POWERS = (7, 8, 15, 16, 18, 31, 32, 40, 53, 61, 62, 63, 64)
# The largest values that pass a check do the most harm behind it, so they come up most often.
_LIMITS = (0, -1, 2**18 - 1, 2**31 - 1, 2**62 - 1, 2**63 - 1, -(2**63))
_INTEGERS = (*_LIMITS * 6, 1, 2, 3, -2, -(2**31), *(2**power + step for power in _POWERS for step in (-1, 0)))
_OTHER_NUMBERS = (b"1e308", b"1e999", b"-1e30", b"1e-320", b"0.5", b"NaN", b"Infinity", b"9" * 5000)
_TEXTS = ("", " ", "\0", "\ud800", "\x1b[2J\n", '"\\', "²", "٣", "9" * 5000, "x" * 300, "{0}%s", "N/A")
_VALUES: tuple[Any, ...] = (None, True, [], {}, [[]], [None], {"": {}}, -0.5, 1e308, *_TEXTS)

_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?")
_QUOTED = re.compile(rb'"[^"]*"')
_TIME = re.compile(rb"\b1\d{15}(?:\d{3})?\b")  # Unix microseconds or nanoseconds
_WORD = re.compile(rb"\w+")


def mutate(data: bytes, random: Random) -> bytes:
    is_text = b"\0" not in data[:512]
    for _ in range(random.choice((1, 1, 2, 3, 8))):
        data = random.choice(_OF_TEXT if is_text else _OF_BINARY)(data, random) if data else b"0"
    return data


def _replace(pattern: re.Pattern[bytes], data: bytes, random: Random, new: bytes | None = None) -> bytes:
    """One match, or all that equal it: a rank or a group that is absurd everywhere stays consistent."""
    matches = list(pattern.finditer(data))
    if not matches:
        return data
    chosen, new = random.choice(matches), new or random.choice(matches)[0]
    if random.random() < 0.3 and len(new) < 400:
        return pattern.sub(lambda match: new if match[0] == chosen[0] else match[0], data)
    return data[: chosen.start()] + new + data[chosen.end() :]


def _number(data: bytes, random: Random) -> bytes:
    new = random.choice(_OTHER_NUMBERS) if random.random() < 0.15 else b"%d" % random.choice(_INTEGERS)
    return _replace(_NUMBER, data, random, new)


def _field(data: bytes, random: Random) -> bytes:
    """A rare key is as likely as a common one. One value everywhere makes sums overflow."""
    key = random.choice(sorted(set(re.findall(rb'"\w+": ?(?=-?\d)', data))) or [b":"])
    pattern, new = re.compile(re.escape(key) + _NUMBER.pattern), key + b"%d" % random.choice(_INTEGERS)
    return pattern.sub(new, data) if random.random() < 0.5 else _replace(pattern, data, random, new)


def _clock(data: bytes, random: Random) -> bytes:
    """Shift the times from some place on, so that they stay plausible among themselves at a limit."""
    at = random.choice((0, random.randrange(len(data))))
    times = _TIME.findall(data, at) or [b"0"]
    shift = random.choice((0, 2**62, 2**62 // 1000, 2**63)) - int(random.choice(times))
    return data[:at] + _TIME.sub(lambda match: b"%d" % (int(match[0]) + shift), data[at:])


def _text(data: bytes, random: Random) -> bytes:
    text = random.choice(_TEXTS)
    if _QUOTED.search(data):
        return _replace(_QUOTED, data, random, json.dumps(text).encode())
    return _replace(_WORD, data, random, text.encode("utf-8", "surrogatepass"))


def _borrow(data: bytes, random: Random) -> bytes:
    return _replace(random.choice((_NUMBER, _QUOTED, _WORD)), data, random)


def _lines(data: bytes, random: Random) -> bytes:
    return _shuffle(data.splitlines(keepends=True), random)


def _records(data: bytes, random: Random) -> bytes:
    size = random.choice((8, 40, 64, 256))
    return _shuffle([data[at : at + size] for at in range(0, len(data), size)], random)


def _shuffle(pieces: list[bytes], random: Random) -> bytes:
    at = random.randrange(len(pieces))
    run = slice(at, at + random.choice((1, 1, 2, 8, len(pieces))))
    taken = pieces[run]
    if random.random() < 0.6:
        del pieces[run]
    if random.random() < 0.6:
        at = random.randint(0, len(pieces))
        pieces[at:at] = taken
    return b"".join(pieces)


def _json_value(data: bytes, random: Random) -> bytes:
    """In a document, or in one line of many."""
    lines = data.split(b"\n")
    for pieces, at in (([data], 0), (lines, random.randrange(len(lines)))):
        with contextlib.suppress(ValueError, RecursionError, IndexError):
            document = json.loads(pieces[at])
            parent, key = random.choice(list(_slots(document)))
            if random.random() < 0.25:
                del parent[key]
            else:
                parent[key] = random.choice(random.choice((_VALUES, _INTEGERS)))
            pieces[at] = json.dumps(document).encode()
            return b"\n".join(pieces)
    return _lines(data, random)


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0):
        yield value, key
        yield from _slots(value[key])


def _integer(data: bytes, random: Random) -> bytes:
    """Near a byte that is in use, and perhaps in the same place of every record."""
    width = random.choice((1, 2, 4, 8))
    places = [random.randrange(len(data)) for _ in range(8)]
    first = next((at for at in places if data[at]), places[0]) // width * width
    changed, word = bytearray(data), _word(width, random)
    for at in range(first, len(data), random.choice((64, 256, *[len(data)] * 8))):
        changed[at : at + width] = word
    return bytes(changed)


def _noise(data: bytes, random: Random) -> bytes:
    """A bad record is refused alone, so one run can try many. Half get another record's value."""
    changed = bytearray(data)
    for _ in range(random.choice((8, 32, 128))):
        width = random.choice((1, 2, 4, 8))
        at = random.randrange(len(data)) // width * width
        other = random.randrange(at % 64, max(len(data), 64), 64)
        word = data[other : other + width] if random.random() < 0.5 else _word(width, random)
        changed[at : at + len(word)] = word
    return bytes(changed)


def _word(width: int, random: Random) -> bytes:
    value = random.choice(_INTEGERS) if random.random() < 0.7 else random.getrandbits(random.choice((4, 64)))
    return (value % (1 << 8 * width)).to_bytes(width, random.choice(("little", "little", "big")))


def _stretch(data: bytes, random: Random) -> bytes:
    """A long run of one thing is what makes a pattern backtrack."""
    at = random.randrange(len(data))
    piece = random.choice((data[at : at + random.randint(1, 24)], bytes([random.choice(b' \r\n"\\{[,0')])))
    return data[:at] + piece * (random.choice((300, 50_000)) // len(piece)) + data[at:]


def _cut(data: bytes, random: Random) -> bytes:
    return data[: random.randrange(len(data))]


_OF_VALUES = (*[_number, _field] * 4, *[_json_value, _text] * 3, _borrow, _clock)
_OF_TEXT = (*_OF_VALUES, _lines, _integer, _stretch, _cut)
_OF_BINARY = (*[_integer] * 8, *[_noise] * 4, _records, _records, _cut)
