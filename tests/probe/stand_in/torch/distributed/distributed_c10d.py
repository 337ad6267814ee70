from types import SimpleNamespace

from torch import _C

_world = SimpleNamespace(default_pg=None, pg_names={}, pg_group_ranks={}, pg_backend_config={})


class ProcessGroup:
    def rank(self):
        return 0

    def size(self):
        return 1


def _update_default_pg(group):
    _world.default_pg = group


def _get_default_group():
    return _world.default_pg


def is_initialized():
    return _world.default_pg is not None


def init_process_group(backend="gloo"):
    group = ProcessGroup()
    _world.pg_names[group], _world.pg_backend_config[group] = "0", backend
    _update_default_pg(group)
    _world.pg_group_ranks[group] = {0: 0}


def destroy_process_group():
    _update_default_pg(None)
    _world.pg_names.clear()


def all_reduce():
    _C.record(_world.pg_backend_config[_world.default_pg], "all_reduce")
