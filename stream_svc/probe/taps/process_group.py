"""Every call that Python makes on a process group, and every wait for one."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from time import time_ns
from typing import Any

from stream_svc.probe.calls import Call
from stream_svc.probe.patching import Function, replace, replace_native, tracing_test, when_imported
from stream_svc.probe.taps import usual_call
from stream_svc.probe.waits import Signature, Waits

_ALL_GATHER, _REDUCE_SCATTER = Signature("all_gather"), Signature("reduce_scatter", 1)
_SEND, _RECEIVE = Signature("send", peer=1), Signature("receive", peer=1)
# With the names of all versions; each has only some.
_METHODS = {
    "broadcast": Signature("broadcast"),
    "allreduce": Signature("all_reduce"),
    "allreduce_coalesced": Signature("all_reduce"),
    "reduce": Signature("reduce"),
    "allgather": _ALL_GATHER,
    "_allgather_base": _ALL_GATHER,
    "all_gather_single": _ALL_GATHER,
    "allgather_coalesced": _ALL_GATHER,
    "allgather_into_tensor_coalesced": _ALL_GATHER,
    "all_gather_single_coalesced": _ALL_GATHER,
    "gather": Signature("gather", 1, is_share=True),
    "scatter": Signature("scatter", is_share=True),
    "reduce_scatter": _REDUCE_SCATTER,
    "_reduce_scatter_base": _REDUCE_SCATTER,
    "reduce_scatter_single": _REDUCE_SCATTER,
    "reduce_scatter_tensor_coalesced": _REDUCE_SCATTER,
    "reduce_scatter_single_coalesced": _REDUCE_SCATTER,
    **dict.fromkeys(
        ("alltoall", "alltoall_base", "all_to_all_single"), Signature("all_to_all", 1, received=0)
    ),
    "send": _SEND,
    "recv": _RECEIVE,
    "recv_anysource": Signature("receive"),
    "barrier": Signature("barrier", None),
    "monitored_barrier": Signature("barrier", None),
}
# torch_npu calls these on its backend, past the process group.
_HCCL_METHODS = {
    "gather": _METHODS["gather"],
    "allgather": _ALL_GATHER,
    "all_gather_into_tensor_uneven": _ALL_GATHER,
    "reduce_scatter_tensor_uneven": _REDUCE_SCATTER,
}

Begin = Callable[[Any, tuple[Any, ...]], "Call | None"]


def tap(c10d: Any, waits: Waits) -> None:
    def method(signature: Signature, plain: Function) -> Function:
        return usual_call.launching(waits, signature, plain, functools.partial(launching, waits))

    replace_native(
        c10d.Work, "wait", lambda plain: usual_call.waiting(waits, plain, waiting(waits, id, plain))
    )
    for name, signature in _METHODS.items():
        if hasattr(c10d.ProcessGroup, name):
            replace_native(c10d.ProcessGroup, name, functools.partial(method, signature))
    if hasattr(c10d.ProcessGroup, "_end_coalescing"):
        closing = functools.partial(launching, waits, lambda _group, _arguments: waits.close_batch())
        replace_native(c10d.ProcessGroup, "_end_coalescing", closing)
        replace_native(c10d.ProcessGroup, "_start_coalescing", functools.partial(_opening, waits))
    _tap_futures(c10d, waits)
    when_imported("torch_npu", lambda module: _tap_hccl(module, waits), "HCCL's batches are not timed")


def launching(waits: Waits, begin: Begin, plain: Function) -> Function:
    is_traced = tracing_test()

    def launch(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = None if is_traced() else begin(owner, args)
        except Exception:  # the recorder, or its wait, will show that a call was missed
            call = None
        if call is None:
            return plain(owner, *args, **kwargs)
        try:
            work = plain(owner, *args, **kwargs)
        except BaseException as error:
            waits.raised(call, error)
            raise
        waits.launched(call, None if work is None else id(work))
        return work

    return launch


def waiting(waits: Waits, key_of: Callable[[Any], int], plain: Function) -> Function:
    is_traced = tracing_test()

    def wait(awaited: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return plain(awaited, *args, **kwargs)
        call = waits.wait(key_of(awaited))
        since_ns = 0 if call else time_ns()
        try:
            result = plain(awaited, *args, **kwargs)
        except BaseException as error:
            if call is not None:
                waits.raised(call, error)
            raise
        if call is None:
            waits.waited_for_unknown(since_ns)
        else:
            waits.waited(call)
        return result

    return wait


def _opening(waits: Waits, plain: Function) -> Function:
    def start_coalescing(*args: Any, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        waits.open_batch()
        return result

    return start_coalescing


def _tap_futures(c10d: Any, waits: Waits) -> None:
    """A script may wait for a call's future, or for one that `then` has made of it."""

    def handing_on(plain: Function) -> Function:
        is_traced = tracing_test()

        def hand_on(source: Any, /, *args: Any, **kwargs: Any) -> Any:
            future = plain(source, *args, **kwargs)
            if not is_traced():
                waits.alias(id(source), id(future))
            return future

        return hand_on

    future = getattr(sys.modules.get("torch._C"), "Future", None)
    if future is not None:
        replace_native(c10d.Work, "get_future", handing_on)
        replace_native(future, "then", handing_on)
        replace_native(future, "wait", functools.partial(waiting, waits, id))


def _tap_hccl(torch_npu: Any, waits: Waits) -> None:
    def begin(signature: Signature) -> Begin:
        return lambda backend, arguments: waits.launch(backend.options.group_id, signature, arguments)

    def begin_batch(backend: Any, arguments: tuple[Any, ...]) -> Call | None:
        name = backend.options.group_id
        described = (
            waits.launch(name, _SEND if "send" in op else _RECEIVE, (tensor, peer), blocks=False)
            for op, tensor, peer in zip(*arguments)
        )
        return waits.launch_together([call for call in described if call is not None])

    hccl = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    replace_native(hccl, "batch_isend_irecv", functools.partial(launching, waits, begin_batch))
    for name, signature in _HCCL_METHODS.items():
        if hasattr(hccl, name):
            replace_native(hccl, name, functools.partial(launching, waits, begin(signature)))


def tap_streams(waits: Waits) -> None:
    """For --timing. `wait_stream` goes through `wait_event`, on CUDA and NPU alike."""

    def wrap(plain: Function) -> Function:
        is_traced = tracing_test()

        def wait_event(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_traced() or waits.clock.sample is None:
                return plain(stream, *args, **kwargs)
            return waits.clock.stream_waits(stream, functools.partial(plain, stream, *args, **kwargs))

        return wait_event

    for name in ("torch.cuda", "torch_npu.npu"):
        if name in sys.modules:
            replace(sys.modules[name].Stream, "wait_event", wrap)
