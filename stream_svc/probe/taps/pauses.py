"""Pauses of an unchanged script that are no stall: checkpoints, evaluation and compiling."""

from __future__ import annotations

import functools
import io
from threading import get_ident
from typing import Any, NamedTuple

from stream_svc.probe.marks import Marks
from stream_svc.probe.patching import Function, replace, tracing_test, when_imported
from stream_svc.probe.waits import Waits


class _Pausing(NamedTuple):
    module: str
    functions: tuple[str, ...]  # each version has only some
    phase: str = "checkpoint"
    exporter: str = ""  # the package that scripts take them from


_DCP = "torch.distributed.checkpoint"
_PAUSING = (
    _Pausing("torch.serialization", ("save",), exporter="torch"),
    _Pausing("torch_npu.utils.serialization", ("save",), exporter="torch"),
    _Pausing(f"{_DCP}.state_dict_saver", ("save", "save_state_dict", "async_save"), exporter=_DCP),
    _Pausing("safetensors.torch", ("save_file", "save_model", "serialize_file")),
    _Pausing("transformers.trainer", ("Trainer._save_checkpoint", "Trainer.save_model")),
    _Pausing("transformers.trainer", ("Trainer.evaluate", "Trainer.predict"), "evaluation"),
)


class Pauses:
    def __init__(self, waits: Waits, marks: Marks) -> None:
        self._waits, self._marks = waits, marks
        self._open: dict[str, dict[str, Any]] = {}  # by phase; one within another of its kind is not marked

    def tap(self) -> None:
        for pausing in _PAUSING:
            consequence = f"a long {pausing.phase} by {pausing.module} may pass for a stall"
            when_imported(pausing.module, functools.partial(self._patch, pausing), consequence)
        when_imported("torch._dynamo", self._patch_compiler, "a long compilation may pass for a stall")

    def _patch(self, pausing: _Pausing, module: Any) -> None:
        for path in pausing.functions:
            *classes, name = path.split(".")
            owner = functools.reduce(getattr, classes, module)
            if hasattr(owner, name):
                replace(owner, name, functools.partial(self._marking, pausing.phase), pausing.exporter)

    def _patch_compiler(self, dynamo: Any) -> None:
        replace(dynamo.convert_frame, "_compile", functools.partial(self._marking, "compile"))

    def _marking(self, phase: str, plain: Function) -> Function:
        is_traced = tracing_test()

        def pause(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not self._holds_up_training(phase, args):
                return plain(*args, **kwargs)
            opened = self._open[phase] = self._marks.open_pause(phase)
            try:
                return plain(*args, **kwargs)
            finally:
                self._open.pop(phase, None)
                self._marks.close_pause(opened)

        return pause

    def _holds_up_training(self, phase: str, arguments: tuple[Any, ...]) -> bool:
        # Pickling a tensor saves it to memory, as `all_gather_object` does.
        to_memory = len(arguments) > 1 and type(arguments[1]) is io.BytesIO
        trains = self._waits.groups is not None and get_ident() == self._waits.thread
        return trains and phase not in self._open and not to_memory
