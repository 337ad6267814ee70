"""`hash_dic`: lines of `<decimal hash>:<string>`."""

from stream_svc.model.text import clipped

# Bytes of a line. Fused operators have names of a few thousand.
MAX_LINE_BYTES = 1 << 16
# Characters kept of a name.
MAX_NAME_CHARS = 4096


def parse_lines(data: bytes) -> tuple[dict[int, str], int]:
    """The entries, and the number of lines that are none."""
    entries, bad = {}, 0
    for line in data.split(b"\n"):
        digits, colon, text = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r").partition(b":")
        if colon and digits.isdigit() and len(digits) <= 20 and int(digits) < 1 << 64:
            entries[int(digits)] = clipped(text.decode("utf-8", "replace"), MAX_NAME_CHARS)
        elif line.strip():
            bad += 1
    return entries, bad
