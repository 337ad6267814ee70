"""A job's layout: from the options, else its metadata, else the groups seen."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from stream_svc.model.errors import InputError
from stream_svc.model.job import Group, LayoutHint
from stream_svc.topology.parallel.evidence import ByRole, by_role, contradictions
from stream_svc.topology.parallel.hints import layout_from_hint
from stream_svc.topology.parallel.inference import guessed_axes, infer_layout
from stream_svc.topology.parallel.layout import Algorithm, Layout, algorithm_named

Source = Literal["options", "metadata", "groups"]


class Resolution(NamedTuple):
    layout: Layout | None
    source: Source | None
    # Sentences for the user: a stated layout that was unusable, or groups that contradict this one.
    contradictions: tuple[str, ...] = ()
    fits_groups: bool = True
    guessed: tuple[str, ...] = ()  # axes whose sizes the groups leave open

    @property
    def reported_layout(self) -> Layout | None:
        """A guess that all ranks are replicas rests on nothing, so it is kept from the user."""
        unfounded = self.layout and "dp" in self.guessed and self.layout.dp == self.layout.world_size
        return None if unfounded else self.layout

    def as_json(self) -> dict[str, Any] | None:
        if (layout := self.reported_layout) is None:
            return None
        sizes = {name: getattr(layout, name) for name in ("tp", "cp", "dp", "pp", "ep")}
        return sizes | {
            "order": layout.algorithm.order,
            "algorithm": layout.algorithm.value,
            "source": self.source,
            "guessed": list(self.guessed),
            "contradictions": list(self.contradictions),
        }


def resolve_layout(
    option: LayoutHint | None,
    metadata: LayoutHint | None,
    groups: Iterable[Group],
    world_size: int | None,
    point_to_point: Collection[int] | None = None,
) -> Resolution:
    """`point_to_point` is the keys of the groups that carry sends or receives, or None if that is unknown.

    It tells a pipeline from other axes where the groups have no roles.
    """
    groups = list(groups)
    roles = by_role(groups)
    if world_size is None:
        world_size = next((group.size for group in groups if group.role == "default_group"), None)
    unusable: list[str] = []
    stated: dict[Source, LayoutHint | None] = {"options": option, "metadata": metadata}
    for source, hint in stated.items():
        if hint is None:
            continue
        try:
            layout, against = _best_order(hint, roles, world_size)
        except InputError as error:
            unusable.append(f"The layout from the {source} is not used: {error}.")
        else:
            return Resolution(layout, source, (*unusable, *against), not against)
    inferred = infer_layout(groups, roles, world_size, point_to_point) if world_size and groups else None
    guessed = guessed_axes(inferred, roles) if inferred else ()
    return Resolution(inferred, "groups" if inferred else None, tuple(unusable), guessed=guessed)


def _best_order(hint: LayoutHint, roles: ByRole, world_size: int | None) -> tuple[Layout, list[str]]:
    """Metadata does not name the rank order, so take the one that reproduces the groups."""
    orders = [algorithm_named(hint.order)] if hint.order else [Algorithm.MEGATRON, Algorithm.MEGATRON_DP_LAST]
    tried = []
    for algorithm in orders:
        layout = _with_experts(hint, algorithm, world_size)
        tried.append((layout, list(contradictions(layout, roles))))
        if not tried[-1][1]:
            break
    return min(tried, key=lambda each: len(each[1]))


def _with_experts(hint: LayoutHint, algorithm: Algorithm, world_size: int | None) -> Layout:
    """Experts do not move a rank, so an ep that breaks the rule must not cost us the whole layout."""
    # MindSpeed has Megatron-LM's order, and spreads experts over cp too.
    for each in (algorithm, Algorithm.MINDSPEED) if algorithm is Algorithm.MEGATRON else (algorithm,):
        with contextlib.suppress(InputError):
            return layout_from_hint(hint, each, world_size)
    return layout_from_hint(msgspec.structs.replace(hint, ep=1), algorithm, world_size)
