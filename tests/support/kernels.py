"""Short ways to run the kernel checks."""

import io

from stream_svc.formats.kernels.sanitizer.buffer import read_parts
from stream_svc.formats.kernels.sanitizer.buffer_check import BufferCheck
from stream_svc.kernels.defects import DefectLog
from stream_svc.kernels.findings import kernel_findings


def found(ledger):
    return list(kernel_findings(ledger, "input", "unnamed"))


def errors(ledger):
    return sorted(finding.evidence["error"] for finding in found(ledger))


def check_buffer(buffer):
    ledger = DefectLog()
    check = BufferCheck(ledger)
    for part in read_parts(io.BytesIO(buffer)):
        check.feed(part)
    check.end()
    return ledger


def check_lines(parser, text):
    for line in text.splitlines():
        parser.feed(line)
    parser.end()
    return parser.ledger
