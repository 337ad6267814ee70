"""The process groups of this rank, with the roles that Megatron or a device mesh gives them."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

from stream_svc.probe.files import line

# Groups remembered. A job that makes and drops groups without end loses the oldest.
MAX_GROUPS = 1024

_MEGATRON = "megatron.core.parallel_state"
# Where two roles share a group, the earlier one names it.
_MEGATRON_GROUPS = {
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "ep": "_EXPERT_MODEL_PARALLEL_GROUP",
    "dp_cp": "_DATA_PARALLEL_GROUP_WITH_CP",
}
_MESH_ROLES = {f"mesh_{role}": role for role in _MEGATRON_GROUPS} | dict.fromkeys(
    ("mesh_dp_shard", "mesh_dp_replicate", "mesh_fsdp"), "dp"
)

# HCCL, in its recorder and to mspti, puts this before PyTorch's name of a group.
HCCL_PREFIX = "group_name_"


class RankGroup(NamedTuple):
    name: str
    ranks: list[int]
    role: str | None
    accelerated: bool  # it has a backend other than gloo

    def line(self) -> str:
        return line({"kind": "group", "group": self.name, "ranks": self.ranks, "role": self.role})


class Groups:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._known: dict[str, RankGroup] = {}  # by PyTorch's name; destroyed groups stay
        self._unwritten: dict[str, RankGroup] = {}
        self.backends: set[str] = set()  # such as `nccl`
        self.layout: dict[str, Any] | None = None

    def refresh(self) -> None:
        """Holds on to no process group, which would keep its connections open."""
        world = self._c10d._world
        megatron = {
            role: getattr(sys.modules.get(_MEGATRON), name, None) for role, name in _MEGATRON_GROUPS.items()
        }
        roles = {id(group): role for role, group in reversed(megatron.items())}
        for group, name in list(world.pg_names.items()):
            role = roles.get(id(group)) or _MESH_ROLES.get(getattr(group, "group_desc", ""))
            known = self._known.get(name)
            members = world.pg_group_ranks.get(group)
            if members and (known is None or role not in (None, known.role)):
                ranks = sorted(members, key=members.get)
                self.backends |= set(re.findall("[a-z]+", str(world.pg_backend_config.get(group, ""))))
                # The parts of a split can share PyTorch's name, but not their lowest rank.
                unique = f"pg{name[:12]}@{min(ranks)}"
                self._remember(name, RankGroup(unique, ranks, role, is_accelerated(self._c10d, group)))
        if self.layout is None and _MEGATRON in sys.modules:
            self.layout = self._megatron_layout()

    def _remember(self, key: str, group: RankGroup) -> None:
        self._known[key] = self._unwritten[key] = group
        if len(self._known) > MAX_GROUPS:
            self._known.pop(next(iter(self._known)), None)

    def _megatron_layout(self) -> dict[str, Any] | None:
        world = self._c10d._world
        state = sys.modules.get(_MEGATRON)
        members = {}
        for axis in ("tp", "cp", "dp", "pp", "ep"):
            if hasattr(state, _MEGATRON_GROUPS[axis]):  # older versions lack some axes
                group = getattr(state, _MEGATRON_GROUPS[axis])
                if isinstance(group, list) or group not in world.pg_group_ranks:
                    return None
                members[axis] = sorted(world.pg_group_ranks[group])
        if not {"tp", "dp", "pp"} <= members.keys():
            return None
        strides = {axis: ranks[1] - ranks[0] for axis, ranks in members.items() if len(ranks) > 1}
        dp_last = "pp" in strides and strides["pp"] < strides.get("dp", 0)
        sizes = {axis: len(ranks) for axis, ranks in members.items()}
        return {**sizes, "order": "tp-cp-pp-ep-dp" if dp_last else "tp-cp-ep-dp-pp"}

    def find(self, name: str, *, on_host: bool = False) -> RankGroup | None:
        """By PyTorch's name."""
        group = self._known.get(name)
        if group is None:
            self.refresh()
            group = self._known.get(name)
        if group is None or not (on_host and group.accelerated):
            return group
        # The calls of a group's two backends are not in order with each other, so it is written as two.
        return self.twin(group, "cpu", accelerated=False)

    def twin(self, group: RankGroup, suffix: str, *, accelerated: bool) -> RankGroup:
        """The same ranks under another name, for calls that are numbered apart."""
        name = f"{group.name}/{suffix}"
        twin = self._known.get(name) or RankGroup(name, group.ranks, None, accelerated)
        if name not in self._known:
            self._remember(name, twin)
        return twin

    def accelerated(self) -> list[RankGroup]:
        return [group for group in list(self._known.values()) if group.accelerated]

    def new_lines(self) -> list[str]:
        return [self._unwritten.pop(key).line() for key in list(self._unwritten)]

    def all_lines(self) -> list[str]:
        return [group.line() for group in list(self._known.values())]


def is_accelerated(c10d: Any, group: Any) -> bool:
    return "ccl" in str(c10d._world.pg_backend_config.get(group, ""))
