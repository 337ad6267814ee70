import os
import sys
from types import SimpleNamespace

from torch import _C, _device
from torch._C import ProcessGroup, Work

__all__ = ["ProcessGroup", "Work"]

_world = SimpleNamespace(default_pg=None, pg_names={}, pg_group_ranks={}, pg_backend_config={})


def _update_default_pg(group):
    _world.default_pg = group


def _get_default_group():
    return _world.default_pg


def is_initialized():
    return _world.default_pg is not None


def _new_process_group_helper(size, rank, ranks, backend, store, name):
    group = ProcessGroup(_C.backends[backend](name), rank, size)
    _world.pg_names[group], _world.pg_backend_config[group] = name, backend
    _world.pg_group_ranks[group] = {member: place for place, member in enumerate(ranks or range(size))}
    return group


def init_process_group(backend="gloo", world_size=-1, rank=-1, store=None):
    if backend != "gloo":
        _device.state.kind = "cuda" if backend == "nccl" else "npu"
        _device.state.stream = getattr(sys.modules["torch"], _device.state.kind).Stream()
    rank = int(os.environ.get("RANK", 0)) if rank < 0 else rank
    _update_default_pg(_new_process_group_helper(max(world_size, 1), rank, [], backend, store, "0"))


def destroy_process_group():
    _update_default_pg(None)
    _world.pg_names.clear()


def all_reduce():
    _world.default_pg.allreduce([_device.Tensor()]).wait()
