"""Every kind of input that is looked for under a source."""

from stream_svc.sources import capture, documents, exports, kernels, lines
from stream_svc.sources.reader import InputKind

KINDS: tuple[InputKind, ...] = (
    exports.KIND,
    exports.CLUSTER_KIND,
    capture.KIND,
    lines.KIND,
    documents.KIND,
    kernels.KIND,
)
