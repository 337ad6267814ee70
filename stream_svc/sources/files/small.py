"""Files that an option names, which are read whole."""

import logging
import os
import sys
from collections.abc import Sequence

from stream_svc.formats.text import decode_text, why_not_text
from stream_svc.model.errors import InputError
from stream_svc.sources.files.listing import Stamp, stamp_of
from stream_svc.topology.hccl.names import Device
from stream_svc.topology.hccl.rank_table import parse_rank_table

log = logging.getLogger(__name__)

# Bytes of a rank table, a list of cases or the settings. A table takes about 250 for each rank.
MAX_FILE_BYTES = 64 << 20


def read_text(path: str) -> str:
    """A whole file, or standard input for `-`."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if cause := why_not_text(data):
        raise InputError(f"{path}: {cause}")
    return decode_text(data)


class RankTableFile:
    """Gives the table's present text. A scheduler writes the file only once the job is placed."""

    def __init__(self, path: str, chips: Sequence[Device], *, may_come_later: bool) -> None:
        self._path, self._chip = path, chips[0] if len(chips) == 1 else None
        self._stamp = _stamp(path)
        self._text: str | None = None
        if may_come_later and _is_absent_or_empty(path):
            log.warning("%s: there is no rank table yet; waiting for it", path)
        else:
            self._read()

    def __call__(self) -> str | None:
        """A file that is gone, or caught half written, leaves the last table in use."""
        stamp = _stamp(self._path)
        if stamp not in (None, self._stamp):
            self._stamp = stamp
            try:
                self._read()
                log.info("%s: the rank table was read anew", self._path)
            except InputError as error:
                log.warning("%s", error)
        return self._text

    def _read(self) -> None:
        text = read_text(self._path)
        try:
            table = parse_rank_table(text, self._chip)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        self._text = text
        not_yet = "the status is not `completed`, so it is not used yet"
        for warning in table.warnings if table.ready else (not_yet,):
            log.warning("%s: %s", self._path, warning)


def _stamp(path: str) -> Stamp | None:
    """None for all but a regular file: a pipe can be read only once."""
    return stamp_of(path) if os.path.isfile(path) else None


def _is_absent_or_empty(path: str) -> bool:
    stamp = _stamp(path)
    return stamp.size == 0 if stamp else path != "-" and not os.path.exists(path)
