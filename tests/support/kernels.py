"""Short ways to run the kernel checks."""

import io

from stream_svc.formats.kernels.sanitizer.buffer import read_parts
from stream_svc.formats.kernels.sanitizer.buffer_check import BufferCheck
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.findings import kernel_findings


def found(defects):
    return list(kernel_findings(defects, "input", "unnamed"))


def errors(defects):
    return sorted(finding.evidence["error"] for finding in found(defects))


def check_buffer(buffer):
    defects = DefectLog()
    check = BufferCheck(defects)
    for part in read_parts(io.BytesIO(buffer)):
        check.feed(part)
    check.end()
    return defects


def check_lines(parser, text):
    for line in text.splitlines():
        parser.feed(line)
    parser.end()
    return parser.defects
