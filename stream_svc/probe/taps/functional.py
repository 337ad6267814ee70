"""Functional collectives, which DTensor and compiled graphs use. C++ launches them and waits for them.

They are tapped where Python enters the operator. The dispatcher and its kernels stay as they are, and the
compiler sees the same operators, so its graphs do not change.
"""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Any

from stream_svc.probe.calls import Call
from stream_svc.probe.patching import Function
from stream_svc.probe.taps.process_group import waiting
from stream_svc.probe.waits import Signature, Waits

_GATHERS = ("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced")
_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced")
_REDUCTIONS = ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_")
_OPERATORS = {
    **dict.fromkeys(_GATHERS, Signature("all_gather", is_share=True)),
    **dict.fromkeys(_SCATTERS, Signature("reduce_scatter")),
    **dict.fromkeys(_REDUCTIONS, Signature("all_reduce")),
    **dict.fromkeys(("broadcast", "broadcast_"), Signature("broadcast")),
    "all_to_all_single": Signature("all_to_all"),
}


class _Entrance:
    """Stands for an operator's C++ function. The operator takes its hash and attributes from that."""

    def __init__(self, plain: Function, wrapper: Function, real: tuple[type, ...], inside: set[int]) -> None:
        self._plain, self._wrapper, self._real, self._inside = plain, wrapper, real, inside

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A subclass of tensor is either traced, or comes here again with the real tensor that it wraps.
        # A dispatch mode comes here again with the same one.
        first = args[0] if args else None
        thread = get_ident()
        if (
            type(first[0] if type(first) is list and first else first) not in self._real
            or thread in self._inside
        ):
            return self._plain(*args, **kwargs)
        self._inside.add(thread)
        try:
            return self._wrapper(*args, **kwargs)
        finally:
            self._inside.discard(thread)

    def __hash__(self) -> int:
        return hash(self._plain)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)


class FunctionalTap:
    def __init__(self, torch: Any, waits: Waits) -> None:
        self._torch, self._waits = torch, waits
        self._real = (torch.Tensor, torch.nn.Parameter)
        self._inside: set[int] = set()  # threads
        self._storage_address = torch._C._storage_address

    def install(self) -> None:
        self._enter("_c10d_functional", "wait_tensor", functools.partial(waiting, self._waits, self._key_of))
        for name, signature in _OPERATORS.items():
            for namespace in ("_c10d_functional", "_c10d_functional_autograd"):
                self._enter(namespace, name, functools.partial(self._launching, signature, False))
        self._enter(
            "_dtensor",
            "shard_dim_alltoall",
            functools.partial(self._launching, Signature("all_to_all"), True),
        )

    def _enter(self, namespace: str, name: str, wrap: Function) -> None:
        packet = getattr(getattr(self._torch.ops, namespace), name, None)
        for operator in (packet.default, packet) if packet is not None else ():
            operator._op = _Entrance(operator._op, wrap(operator._op), self._real, self._inside)

    def _key_of(self, tensor: Any) -> int:
        """PyTorch finds the work of a tensor, or of a view of it, by its storage."""
        try:
            return int(self._storage_address(tensor))
        except Exception:
            return 0

    def _launching(self, signature: Signature, blocks: bool, plain: Function) -> Function:
        waits = self._waits

        def launch(*args: Any, **kwargs: Any) -> Any:
            group = kwargs.get("group_name", args[-1])
            call = waits.launch(getattr(group, "group_name", group), signature, args)
            if call is None:
                return plain(*args, **kwargs)
            try:
                result = plain(*args, **kwargs)
            except BaseException as error:
                waits.raised(call, error)
                raise
            try:
                self._launched(call, result, blocks)
            except Exception:
                waits.withdraw(call)
            return result

        return launch

    def _launched(self, call: Call, result: Any, blocks: bool) -> None:
        first, *more = result if type(result) is list else [result]
        if type(first) not in self._real or first.is_meta:
            self._waits.withdraw(call)
            return
        if call.kind.op == "all_to_all":
            call.received_bytes = first.nbytes
        self._waits.launched(call, None if blocks else self._key_of(first))
        for tensor in more:
            self._waits.alias(self._key_of(first), self._key_of(tensor))
