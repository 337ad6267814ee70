"""The record of every saved key and column. `make generate` brings it up to date, where that is safe.

Each part has one line for each value that it saves, as in `.unsent_calls:rank <i4`. Class names are
not in it, since they are not saved.
"""

import importlib
import inspect
import json
import pkgutil
import sys
import typing
from pathlib import Path

import msgspec.inspect as types
import numpy as np

from stream_svc.analysis.job_analysis import JobAnalysis
from stream_svc.analysis.node.summariser import Summariser
from stream_svc.formats.lines.events import EventParser
from stream_svc.model.columns import Columns
from stream_svc.model.state import Shape, shape_of, tables_of
from stream_svc.service.aggregator.windows import ExpiredJobsState
from stream_svc.service.node import NodeJobState
from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import Reader
from stream_svc.state.store import FORMAT_VERSION
from stream_svc.state.upgrades import version_of

RECORD = Path(__file__).with_name("shapes.json")
OTHER_PARTS = {
    "summariser": shape_of(Summariser),
    "node job": NodeJobState,
    "mqtt events": shape_of(EventParser),
    "job analysis": shape_of(JobAnalysis),
    "expired jobs": ExpiredJobsState,
}
REQUIRED, UNTYPED = "required", "untyped"


def classes_in(package):
    """Of a package with all that lies below it, or of one module."""
    path = getattr(importlib.import_module(package), "__path__", [])
    names = [package, *(module.name for module in pkgutil.walk_packages(path, package + "."))]
    members = (each for name in names for each in vars(importlib.import_module(name)).values())
    return {each for each in members if inspect.isclass(each) and each.__module__ in names}


def parts():
    """The shapes of each part. Those of a kind of input are those of the readers in its folder."""
    found = {part: {shape} for part, shape in OTHER_PARTS.items()}
    for kind in KINDS:
        folder = ".".join(getattr(kind.claim, "func", kind.claim).__module__.split(".")[:3])
        found[kind.name] = {shape_of(each) for each in classes_in(folder) if _is_reader(each)}
    return found


def _is_reader(cls):
    polled = inspect.signature(cls.poll).parameters.keys() if hasattr(cls, "poll") else None
    return hasattr(cls, "load") and polled == inspect.signature(Reader.poll).parameters.keys()


def lines_of(shapes):
    return {line for shape in shapes for line in _lines(types.type_info(shape), "", None)}


def _lines(kind, path, table):
    match kind:
        case types.Metadata():
            yield from _lines(kind.type, path, table)
        case types.UnionType():
            for each in kind.types:
                yield from _lines(each, path, table)
        case types.StructType() | types.DataclassType() | types.NamedTupleType() | types.TypedDictType():
            yield from _field_lines(kind, path)
        case types.CollectionType():  # sets and tuples are saved as lists
            yield f"{path} list"
            yield from _lines(kind.item_type, f"{path}[]", table)
        case types.TupleType():
            yield f"{path} list of {len(kind.item_types)}"
            for place, each in enumerate(kind.item_types):
                yield from _lines(each, f"{path}[{place}]", table)
        case types.DictType():
            yield from _lines(kind.key_type, f"{path}{{key}}", None)
            yield from _lines(kind.value_type, f"{path}{{}}", table)
        case types.LiteralType():
            yield from (f"{path} ={value!r}" for value in kind.values)
        case types.EnumType():
            yield from (f"{path} ={member.value!r}" for member in kind.cls)
        case types.CustomType() | types.AnyType() | types.RawType():
            yield from _array_lines(getattr(kind, "cls", None), path, table)
        case _:
            yield f"{path} {type(kind).__name__.removesuffix('Type').lower()}"


def _field_lines(kind, path):
    by_place = isinstance(kind, types.NamedTupleType) or getattr(kind, "array_like", False)
    hints = typing.get_type_hints(kind.cls)
    tables = tables_of(kind.cls) if issubclass(kind.cls, Shape) else {}
    path += f"({kind.tag})" if getattr(kind, "tag", None) is not None else ""
    yield f"{path} struct"
    for place, field in enumerate(kind.fields):
        key = f"{path}.{f'{place}=' if by_place else ''}{field.encode_name}"
        if field.required:
            yield f"{key} {REQUIRED}"
        if "dtype[typing.Any]" in repr(hints[field.name]) and field.name not in tables:
            yield f"{key} {UNTYPED}"  # `Rows` whose columns are not declared
        yield from _lines(field.type, key, tables.get(field.name))


def _array_lines(cls, path, table):
    if table is not None and cls is not None:
        yield f"{path} {'columns' if cls is Columns else 'rows'}"
        yield from (f"{path}:{name} {table.dtype[name].str}" for name in table.names)
    else:
        yield f"{path} {'array' if cls is np.ndarray else UNTYPED}"


def breaks(recorded, now):
    """What keeps a state of the recorded shape from loading whole."""
    lost = [f"gone or changed: {line}" for line in recorded - now if not line.endswith(REQUIRED)]
    needed = (line for line in now - recorded if line.endswith(REQUIRED))
    lacking = [
        f"has no default: {line}" for line in needed if f"{line.rpartition('.')[0]} struct" in recorded
    ]
    return sorted(lost + lacking)


def current():
    saved = {part: sorted(lines_of(shapes)) for part, shapes in sorted(parts().items())}
    return {part: {"version": version_of(part), "saves": lines} for part, lines in saved.items()}


def missing_upgrades(recorded, now):
    problems = []
    for part, old in recorded.items():
        new = now.get(part, {"version": 0})
        if new["version"] < old["version"]:
            problems.append(f"{part}: the part, or one of its upgrades, is gone")
        elif new["version"] == old["version"]:
            problems += [f"{part}: {each}" for each in breaks(set(old["saves"]), set(new["saves"]))]
    return problems


if __name__ == "__main__":
    recorded, now = json.loads(RECORD.read_text()), current()
    if problems := missing_upgrades(recorded, now):
        sys.exit(
            "\n".join([*problems, "Add a step to stream_svc/state/upgrades; see docs/dev/architecture.md."])
        )
    if now != recorded and any(RECORD.parent.glob(f"state-v{FORMAT_VERSION}[.-]*")):
        sys.exit(f"Version {FORMAT_VERSION} of the state folder is released: raise FORMAT_VERSION.")
    RECORD.write_text(json.dumps(now, indent=1) + "\n")
