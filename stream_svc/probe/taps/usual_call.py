"""A short way for the usual collective: one tensor, a group seen before, the training thread, no timing.

It does what `Waits.launch`, `launched`, `wait` and `waited` do for such a call, and leaves any other to them.
Between two calls the caches go cold, and this way then takes half their time (`benchmarks/probe.py`).
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from threading import get_ident
from time import time_ns
from typing import Any

from stream_svc.probe.calls import Call
from stream_svc.probe.last_call import BYTES, LABEL, SEQ, START
from stream_svc.probe.patching import Function, tracing_test
from stream_svc.probe.waits import BLOCKING_GAP_NS, Signature, Waits


def launching(waits: Waits, signature: Signature, plain: Function, tap: Callable[..., Function]) -> Function:
    """`tap` makes the general wrapper, from a function that begins a call and the plain method."""
    position = signature.buffer or 0
    can_be_usual = signature == Signature(signature.op, position)
    kinds = waits.usual_kinds.setdefault(signature.op, {})

    def begin(group: Any, arguments: tuple[Any, ...]) -> Call | None:
        call = waits.launch(group.group_name, signature, arguments)
        if can_be_usual and call and id(group) not in kinds and not call.kind.group.name.endswith("/cpu"):
            # Another group may come to lie at the same address.
            with contextlib.suppress(TypeError):
                weakref.finalize(group, kinds.pop, id(group), None)
                kinds[id(group)] = call.kind
        return call

    general = tap(begin, plain)

    def launch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The compiler never traces into a method of a process group.
        if get_ident() != waits.usual_thread:
            return general(group, *args, **kwargs)
        try:
            kind, tensor = kinds[id(group)], args[position]
            if type(tensor) is list:
                (tensor,) = tensor
            size = None if kind.on_device and tensor.is_cpu else tensor.nbytes
        except Exception:
            size = None
        if size is None:
            return general(group, *args, **kwargs)
        call, words, counter = Call(), waits.words, kind.counter
        call.kind = kind
        call.bytes = words[BYTES] = size
        call.seq = words[SEQ] = counter.count = counter.count + 1
        call.launch_ns = call.start_ns = words[START] = time_ns()
        words[LABEL] = kind.label
        waits.usual_blocked = call
        waits.launches.append(call)
        try:
            work = plain(group, *args, **kwargs)
        except BaseException as error:
            waits.raised(call, error)
            raise
        call.launched_ns = call.end_ns = time_ns()
        waits.usual_blocked = None
        words[LABEL] = 0
        if work is None:
            waits.ended.append(call)
        else:
            waits.unwaited[id(work)] = call
        return work

    return launch if can_be_usual else general


def waiting(waits: Waits, plain: Function, general: Function) -> Function:
    is_traced = tracing_test()

    def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or get_ident() != waits.usual_thread:
            return general(work, *args, **kwargs)
        call, words = waits.unwaited.pop(id(work), None), waits.words
        if call is None:
            return general(work, *args, **kwargs)
        # Unless it was launched last, the words are those of another call.
        if call.start_ns != words[START] or time_ns() - call.end_ns > BLOCKING_GAP_NS or call.awaited:
            waits.unwaited[id(work)] = call
            return general(work, *args, **kwargs)
        call.awaited = True
        words[LABEL] = call.kind.label
        waits.usual_blocked = call
        try:
            result = plain(work, *args, **kwargs)
        except BaseException as error:
            waits.raised(call, error)
            raise
        call.end_ns = time_ns()
        waits.usual_blocked = None
        words[LABEL] = 0
        waits.ended.append(call)
        return result

    return wait
