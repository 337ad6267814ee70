"""Every kind of input that is looked for under a source."""

from stream_svc.sources.capture import reader as capture
from stream_svc.sources.exports import reader as exports
from stream_svc.sources.kernels import recognise as kernels
from stream_svc.sources.lines import reader as lines
from stream_svc.sources.logs import recognise as logs
from stream_svc.sources.reader import InputKind
from stream_svc.sources.traces import reader as documents

KINDS: tuple[InputKind, ...] = (
    exports.KIND,
    exports.CLUSTER_KIND,
    capture.KIND,
    exports.SUMMARY_KIND,
    lines.KIND,
    documents.KIND,
    kernels.KIND,
    logs.KIND,
)
