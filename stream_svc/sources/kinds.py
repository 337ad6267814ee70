"""Every kind of input that is looked for under a source."""

from stream_svc.sources.reader import InputKind

KINDS: tuple[InputKind, ...] = ()
