import json
import typing
from typing import Annotated, Literal

import msgspec
import pytest

from stream_svc.analysis.aggregator import AggregatorState
from stream_svc.model.columns import Rows, Table
from stream_svc.model.state import Shape
from stream_svc.state.upgrades import UPGRADES
from tests.compat import shapes

RECORDED = json.loads(shapes.RECORD.read_text())


def test_no_saved_key_or_column_changes_without_an_upgrade():
    now = shapes.current()
    assert shapes.missing_upgrades(RECORDED, now) == [], "add a step to stream_svc/state/upgrades"
    assert now == RECORDED, "run `make generate`"


def test_nothing_is_saved_untyped():
    lines = (f"{part} {line}" for part, each in shapes.current().items() for line in each["saves"])
    # A finding's evidence is free JSON, which is only passed on.
    assert [line for line in lines if line.endswith(shapes.UNTYPED) and ".evidence" not in line] == []
    loose = msgspec.defstruct("Loose", [("rows", Rows), ("rest", dict)], bases=(Shape,))
    assert {".rows untyped", ".rest{} untyped"} <= shapes.lines_of([loose])


def test_the_keys_of_saved_dicts_can_be_unpacked():
    lines = (line for part in shapes.current().values() for line in part["saves"])
    assert [line for line in lines if "{key} list" in line or "{key} struct" in line] == []


def within(hint):
    """The classes that a type is made of, with their bases."""
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        return {*hint.__mro__}.union(*map(within, typing.get_type_hints(hint).values()))
    return set().union(*map(within, typing.get_args(hint)))


def test_every_shape_and_every_upgrade_belongs_to_a_recorded_part():
    parts = shapes.parts()
    assert UPGRADES.keys() <= parts.keys() and all(parts.values())
    packages = ("model", "formats", "matching", "kernels", "analysis", "sources", "transport", "service")
    declared = {each for name in packages for each in shapes.classes_in(f"stream_svc.{name}")}
    recorded = set().union(*(within(shape) for each in parts.values() for shape in each))
    # The aggregator's is stored in pieces: a value for each job, and one for the expired jobs.
    assert {each for each in declared if issubclass(each, Shape)} - recorded == {AggregatorState}


BEFORE = {"count": int, "side": Literal["a", "b"], "rows": Annotated[Rows, Table(start="i8", kind="u1")]}


@pytest.mark.parametrize(
    ("fields", "is_safe"),
    [
        ({}, True),
        ({"added": (int, 0)}, True),
        ({"count": int | None, "side": Literal["a", "b", "c"]}, True),
        ({"rows": Annotated[Rows, Table(kind="u1", added="i4", start="i8")]}, True),
        ({"added": int}, False),
        ({"count": None, "renamed": (int, 0)}, False),
        ({"count": str}, False),
        ({"side": Literal["a"]}, False),
        ({"rows": Annotated[Rows, Table(begin="i8", kind="u1")]}, False),
        ({"rows": Annotated[Rows, Table(start="i4", kind="u1")]}, False),
    ],
)
def test_which_changes_need_an_upgrade(fields, is_safe):
    def record(fields, version=1):
        fields = [
            (name, *kind) if type(kind) is tuple else (name, kind) for name, kind in fields.items() if kind
        ]
        shape = msgspec.defstruct("Part", fields, bases=(Shape,))
        return {"part": {"version": version, "saves": shapes.lines_of([shape])}}

    assert (shapes.missing_upgrades(record(BEFORE), record(BEFORE | fields)) == []) == is_safe
    assert shapes.missing_upgrades(record(BEFORE), record(BEFORE | fields, version=2)) == []
