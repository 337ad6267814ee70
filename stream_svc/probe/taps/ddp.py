"""DistributedDataParallel, whose reducer launches and waits in C++.

The reducer waits for its buckets in a callback that the autograd engine runs after the backward pass.
Callbacks run in the order in which they were queued. So one that is queued before the reducer's marks the
start of the wait, and one that it queues in turn marks the end. All buckets of a pass are one call.
"""

from __future__ import annotations

import functools
import sys
import weakref
from time import time_ns
from typing import Any

from stream_svc.probe.calls import Call
from stream_svc.probe.guard import warn_once
from stream_svc.probe.marks import Marks
from stream_svc.probe.patching import Function, replace, tracing_test
from stream_svc.probe.taps.host import tensors_in, work_of
from stream_svc.probe.taps.process_group import launching
from stream_svc.probe.waits import Signature, Waits

NOT_TIMED = "DDP's waits are not measured"
_GRADIENTS = Signature("all_reduce", None)


class _Reduction:
    """Follows one model's backward passes. It must not keep the model or its process group alive."""

    def __init__(self, torch: Any, waits: Waits, model: Any) -> None:
        self._torch, self._waits = torch, waits
        self._queue = torch.autograd.Variable._execution_engine.queue_callback
        trained = [parameter for parameter in model._module_parameters if parameter.requires_grad]
        self._bytes = sum(parameter.nbytes for parameter in trained)
        self._on_host = trained[0].is_cpu
        self._group_name: str | None = None  # set while a backward pass is expected
        self._call: Call | None = None
        self._passes: list[int] = []
        self._waited_ns = 0
        # Under reentrant checkpointing the reducer waits in the inner pass that reaches the first layer.
        torch.autograd.graph.get_gradient_edge(trained[0]).node.register_prehook(self._entered)

    def expect(self, group_name: str, output: Any) -> None:
        if self._call is not None and self._torch._C._current_graph_task_id() < 0:  # the last pass raised
            self._waits.waited(self._call)
            self._call = None
        self._group_name = group_name
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._entered)

    def _entered(self, _gradients: object) -> None:
        try:
            # The second test is false in `autograd.grad`, which reduces nothing.
            if self._group_name is None or not self._torch.autograd._is_checkpoint_valid():
                return
            if self._call is None:
                self._call = self._waits.launch(self._group_name, _GRADIENTS, (), self._on_host, blocks=False)
                self._passes, self._waited_ns = [], 0
            task = self._torch._C._current_graph_task_id()
            if self._call is not None and task not in self._passes:
                self._call.bytes, self._call.overlapped = self._bytes, True
                self._queue(functools.partial(self._wait_begins, self._call, not self._passes))
                self._passes.append(task)
        except Exception as error:
            warn_once(NOT_TIMED, repr(error))

    def _wait_begins(self, call: Call, is_outermost: bool) -> None:
        call.start_ns = time_ns() - self._waited_ns
        self._waits.block(call)
        self._queue(functools.partial(self._wait_ends, call, is_outermost))

    def _wait_ends(self, call: Call, is_outermost: bool) -> None:
        if is_outermost:
            self._waits.launched(call, None)
            self._call = self._group_name = None
        else:
            self._waited_ns = self._waits.unblock(call) - call.start_ns


def tap(torch: Any, waits: Waits, marks: Marks) -> None:
    is_traced = tracing_test()
    reductions: weakref.WeakKeyDictionary[Any, _Reduction] = weakref.WeakKeyDictionary()

    def expect_backward(model: Any, output: Any) -> None:
        # Compiled autograd would take the hooks into its graph.
        compiled = getattr(
            sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
        )
        compiled = compiled or getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False)
        if model.require_backward_grad_sync and not (
            compiled or getattr(model, "_use_python_reducer", False)
        ):
            if model not in reductions:
                reductions[model] = _Reduction(torch, waits, model)
            reductions[model].expect(model.process_group.group_name, output)

    def before_forward(plain: Function) -> Function:
        def pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and torch.is_grad_enabled():
                marks.step.model_work += work_of(kwargs if "input_ids" in kwargs else (args, kwargs))
            return plain(model, *args, **kwargs)

        return pre_forward

    def after_forward(plain: Function) -> Function:
        def post_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = plain(model, *args, **kwargs)
            if not is_traced() and waits.groups is not None and torch.is_grad_enabled():
                try:
                    expect_backward(model, output)
                except Exception as error:
                    warn_once(NOT_TIMED, repr(error))
            return output

        return post_forward

    def blocking(signature: Signature) -> Function:
        """For a function whose first argument is the process group or the model."""

        def begin(owner: Any, arguments: tuple[Any, ...]) -> Call | None:
            return waits.launch(getattr(owner, "process_group", owner).group_name, signature, arguments)

        return functools.partial(launching, waits, begin)

    ddp = torch.nn.parallel.DistributedDataParallel
    # Not `forward` itself: the compiler decides how to treat a module by the file in which that stands.
    replace(ddp, "_post_forward", after_forward)
    replace(ddp, "_pre_forward", before_forward)
    # A rank that has run out of data, under `join`, answers the others' backward passes with this.
    replace(ddp, "_match_all_reduce_for_bwd_pass", blocking(_GRADIENTS))
    replace(torch.distributed, "_broadcast_coalesced", blocking(Signature("broadcast")))
    replace(torch.distributed, "_verify_params_across_processes", blocking(Signature("all_gather", None)))
