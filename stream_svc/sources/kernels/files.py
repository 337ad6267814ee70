"""Reads the kernel checks' inputs that make sense only when whole: graph dumps and recorder buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stream_svc.formats.kernels.pypto import is_other_pass, read_graph
from stream_svc.formats.kernels.sanitizer.buffer import Passed, read_parts
from stream_svc.formats.kernels.sanitizer.buffer_check import BufferCheck
from stream_svc.kernels.assemble import check_function
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.findings import assemble_finding, function_summary
from stream_svc.model.errors import InputError
from stream_svc.model.read_stats import InputNote, Notice
from stream_svc.sources.files.content import CHUNK_BYTES, READ_ERRORS, PausableFile, cause_of, read_whole
from stream_svc.sources.files.listing import Version
from stream_svc.sources.files.names import display_path
from stream_svc.sources.files.whole import WholeFileReader
from stream_svc.sources.kernels.results import findings_in, move_counts
from stream_svc.sources.reader import ReadResult

# A dump is held in memory while it is checked. Those of large models have tens of MiB.
MAX_DUMP_BYTES = 256 << 20
# Faulty tensors listed for one dump; all are counted.
MAX_GRAPH_FINDINGS = 50
# The work of one poll of a buffer, in records: about a tenth of a second. An unused MiB costs about 250.
RECORDS_PER_POLL = 20_000
_RECORDS_PER_MIB = 250


@dataclass(kw_only=True)
class GraphResult(ReadResult):
    functions: list[dict[str, Any]] = field(default_factory=list)  # what was and was not judged in each


class GraphReader(WholeFileReader):
    def _read(self, version: Version) -> Iterator[ReadResult]:
        result, path = GraphResult(), display_path(self._path)
        try:
            self._check(result, path)
        except InputError as error:
            result.stats.reject(path, "unreadable", cause_of(error))
            if not result.functions:
                result.stats.inputs.append(InputNote(path, "kernels", "skipped", cause_of(error)))
        yield result

    def _check(self, result: GraphResult, path: str) -> None:
        stats = result.stats
        for name, tensors in read_graph(read_whole(self._path, MAX_DUMP_BYTES)):
            check = check_function(name, tensors)
            result.functions.append(function_summary(check, path))
            stats.kernel_checks["faulty" if check.faults else "clean"] += 1
            stats.kernel_errors.update(f"assemble_{fault.verdict.reason}" for fault in check.faults)
            room = MAX_GRAPH_FINDINGS - len(result.findings)
            result.findings += [assemble_finding(check, fault, path) for fault in check.faults[:room]]
        stats.inputs.append(InputNote(path, "kernels", detail="PyPTO graph dump"))
        if stats.kernel_errors.total() > len(result.findings):
            message = f"only the first {MAX_GRAPH_FINDINGS} faulty tensors are listed; all are counted"
            stats.notices.append(Notice(path, "findings_left_out", message, "advice"))
        if is_other_pass(self._path.name):
            message = "the compiler checks the graph before SplitReshape; this is a dump of another stage"
            stats.notices.append(Notice(path, "other_pass", message, "advice"))


class BufferReader(WholeFileReader):
    def _read(self, version: Version) -> Iterator[ReadResult]:
        defects, file = DefectLog(), PausableFile(self._path)
        check, work, problem = BufferCheck(defects), 0, None
        try:
            stream = file.unpacked()
            for part in read_parts(stream):
                check.feed(part)
                work += _RECORDS_PER_MIB if isinstance(part, Passed) else 1
                if work >= RECORDS_PER_POLL:
                    work = 0
                    yield ReadResult(behind_bytes=max(version[0] - file.offset, 1))
            if stream.read(CHUNK_BYTES).strip(b"\0"):  # this also makes gzip verify its checksum
                defects.add_gap("the data after the last slot was not read")
        except READ_ERRORS as error:
            problem = cause_of(error)
        check.end(problem)
        result = ReadResult(findings=findings_in(defects, self._path))
        note = InputNote(display_path(self._path), "kernels", detail="sanitizer buffer")
        if problem and not defects.launches:
            note = InputNote(note.path, note.kind, "skipped", problem)
        result.stats.inputs.append(note)
        move_counts(defects, self._path, result.stats)
        yield result
