"""Which files are a job's logs.

What matters in a log comes when the job fails, so its head proves nothing. A short file is judged by all of
its text, and a long one by its ends, or by its name.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from stream_svc.formats.logs.scanner import has_marks
from stream_svc.formats.text import to_utf8
from stream_svc.sources.files.content import GZIP_MAGIC, MAX_REMEMBERED, read_head, unpack_head
from stream_svc.sources.files.listing import Stamp, stamp_of
from stream_svc.sources.logs.reader import KIND_NAME, PLOG_NAME, LogReader, PlogFolders
from stream_svc.sources.reader import Claim, Folder, InputKind

END_BYTES = 64 << 10
# `train.log.1`, `slurm-4711.out`, `job.o4711`, `stderr.gz`, `workerlog.0`.
LOG_NAME = re.compile(
    r"(?:log|\.out|\.err|\.[oe]\d+|stdout|stderr|\.txt)(?:[.-]\d+)*(?:\.gz)?$", re.IGNORECASE
)
# Programs and documents quote the lines that a log has.
_NOT_A_LOG = re.compile(r"\.(?:py|pyc|ipynb|md|rst|html|js|jsonl?|ya?ml|csv|c|cc|cpp|h|hpp|sh)(?:\.gz)?$")


def _claim(folder: Folder) -> Iterator[Claim]:
    plogs = tuple(name for name in folder.lasting_files if PLOG_NAME.match(name))
    if plogs:
        folders = PlogFolders.around(folder)
        yield Claim(path=folders.root, open=functools.partial(LogReader, folders), covers=plogs)
    for name in folder.lasting_files:
        path = folder.path / name
        stamp = None if name in plogs or (folder.whole and _NOT_A_LOG.search(name)) else stamp_of(path)
        if stamp and _is_log(path, stamp, is_named=not folder.whole):
            yield Claim(path=path, open=functools.partial(LogReader, path), covers=(name,))


@functools.lru_cache(MAX_REMEMBERED)
def _is_log(path: Path, stamp: Stamp, *, is_named: bool) -> bool:
    try:
        packed = read_head(path, END_BYTES)
        head = unpack_head(packed, END_BYTES)
        text = to_utf8(head) if head.startswith((b"\xff\xfe", b"\xfe\xff")) else head
        if b"\0" in text[:1024] and not (LOG_NAME.search(path.name) and has_marks(text)):
            return False
        is_long = stamp.size > END_BYTES or len(head) == END_BYTES
        if has_marks(text) or not is_long:
            return has_marks(text)
        if LOG_NAME.search(path.name) or (is_named and not _NOT_A_LOG.search(path.name)):
            return True
        with path.open("rb") as file:
            file.seek(max(stamp.size - END_BYTES, 0))
            return not packed.startswith(GZIP_MAGIC) and has_marks(file.read(END_BYTES))
    except OSError:
        return False


# Last of all kinds: it takes only what no other wants.
KIND = InputKind(name=KIND_NAME, priority=-10, claim=_claim)
