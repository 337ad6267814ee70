"""Why a host is slow, and how much it has to do: the data loader, the garbage collector, and batch sizes."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Iterator, Mapping
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from stream_svc.probe.guard import warn_once
from stream_svc.probe.marks import Marks
from stream_svc.probe.patching import Function, replace, tracing_test, when_imported
from stream_svc.probe.waits import Waits

# How far a batch or a model's output is searched for tensors.
_MAX_DEPTH = 3
_MAX_ITEMS = 8
_NO_WORK = "the work of steps is not reported"


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
        return
    if hasattr(type(value), "__dataclass_fields__") and not isinstance(value, Mapping):
        value = getattr(value, "__dict__", ())
    if depth and isinstance(value, (Mapping, list, tuple)):
        for item in itertools.islice(value.values() if isinstance(value, Mapping) else value, _MAX_ITEMS):
            yield from tensors_in(item, depth - 1)


def work_of(batch: Any) -> int:
    """The elements of its tokens, or else of its first tensor. Only a size is read, never a value."""
    try:
        if isinstance(batch, Mapping) and "input_ids" in batch:
            batch = batch["input_ids"]
        return next((int(tensor.numel()) for tensor in tensors_in(batch)), 0)
    except Exception as error:
        warn_once(_NO_WORK, repr(error))
        return 0


def tap_garbage_collector(marks: Marks) -> None:
    """A collection holds the GIL, so it stops training whichever thread runs it."""
    began_ns = 0

    def collecting(phase: str, _info: object) -> None:
        nonlocal began_ns
        if phase == "start":
            began_ns = perf_counter_ns()
        elif began_ns:
            marks.step.gc_ns += perf_counter_ns() - began_ns

    gc.callbacks.append(collecting)


def tap_loader(waits: Waits, marks: Marks) -> None:
    is_traced = tracing_test()
    loading = False  # a data set may itself read from a loader

    def timing(plain: Function) -> Function:
        gives_batch = plain.__name__ == "__next__"

        def load(*args: Any, **kwargs: Any) -> Any:
            nonlocal loading
            if is_traced() or loading or get_ident() != waits.thread:
                return plain(*args, **kwargs)
            loading, began_ns = True, perf_counter_ns()
            try:
                result = plain(*args, **kwargs)
            finally:
                loading = False
                marks.step.loader_ns = (marks.step.loader_ns or 0) + perf_counter_ns() - began_ns
            if gives_batch:
                marks.step.loader_work += work_of(result)
            return result

        return load

    def patch(module: Any) -> None:
        replace(module._BaseDataLoaderIter, "__next__", timing)
        replace(module.DataLoader, "__iter__", timing)

    when_imported("torch.utils.data.dataloader", patch, "the data loader is not timed")


def tap_sharded_model(marks: Marks) -> None:
    """The input of FSDP2's outermost module. A loader may fetch ahead, so its batch is only second best."""
    is_traced = tracing_test()

    def counting(plain: Function) -> Function:
        def root_pre_forward(state: Any, /, *args: Any, **kwargs: Any) -> Any:
            context = getattr(state, "_state_ctx", None)
            if not is_traced() and len(args) == 3 and getattr(context, "iter_forward_root", state) is None:
                marks.step.model_work += work_of(args[2] if "input_ids" in args[2] else args[1:])
            return plain(state, *args, **kwargs)

        return root_pre_forward

    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_state",
        lambda module: replace(module.FSDPState, "_root_pre_forward", counting),
        _NO_WORK,
    )
