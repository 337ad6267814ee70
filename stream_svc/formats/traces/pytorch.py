"""PyTorch's names for process groups and data types, as its traces and dumps have them."""

import math
import re
from typing import Any

from stream_svc.formats.values import rank_list, whole_number
from stream_svc.model.columns import UNKNOWN
from stream_svc.model.job import Group, group_key
from stream_svc.model.text import MAX_NAME_CHARS, clipped

WORLD = "world"

# Elements of one call. Times the widest type, it fits 64 bits with room for sums.
MAX_ELEMENTS = 1 << 50
# Tensors of one call, and dimensions of one tensor; the size of a call with more is left unknown.
MAX_TENSORS = 1024
MAX_DIMENSIONS = 16

# Megatron's descriptions, without `_GROUP` and `_GLOO`.
_ROLES = {
    "DEFAULT_PG": WORLD,
    "TENSOR_MODEL_PARALLEL": "tp",
    "PIPELINE_MODEL_PARALLEL": "pp",
    "DATA_PARALLEL": "dp",
    "DATA_PARALLEL_WITH_CP": "dp_cp",
    "CONTEXT_PARALLEL": "cp",
    "MODEL_PARALLEL": "mp",
    "EMBEDDING": "embd",
    "POSITION_EMBEDDING": "pos_embd",
    "TENSOR_AND_DATA_PARALLEL": "tp_dp",
    "TENSOR_AND_DATA_PARALLEL_WITH_CP": "tp_dp_cp",
    "TENSOR_AND_CONTEXT_PARALLEL": "tp_cp",
    "EXPERT_MODEL_PARALLEL": "ep",
    "EXPERT_TENSOR_PARALLEL": "etp",
    "EXPERT_DATA_PARALLEL": "edp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL": "etp_ep",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL": "etp_ep_pp",
}
_MESH_AXIS = re.compile(r"mesh_(tp|cp|dp|pp|ep)")  # of a `DeviceMesh`

_WIDTHS = {
    1: ("byte", "char", "bool", "signedchar", "unsignedchar", "int8", "uint8"),
    2: ("half", "bfloat16", "short", "shortint", "float16", "int16", "uint16"),
    4: ("float", "int", "float32", "int32", "uint32", "complexhalf"),
    8: ("double", "long", "longint", "float64", "int64", "uint64", "complexfloat"),
    16: ("complexdouble",),
}
_ELEMENT_BYTES = {name: width for width, names in _WIDTHS.items() for name in names}


def text(value: Any) -> str:
    """A name. The cost is bounded, since a pickle can use one long string a million times."""
    if isinstance(value, int) and abs(value) < 1 << 64:
        return str(value)
    return clipped(value[:MAX_NAME_CHARS].strip()) if isinstance(value, str) else ""


def process_group(name: str, description: str, members: Any) -> Group:
    ranks = rank_list(members)
    axis = _MESH_AXIS.fullmatch(description)
    role = axis[1] if axis else _ROLES.get(description.upper().replace("_GROUP", "").removesuffix("_GLOO"))
    return Group(key=group_key(name), name=name, role=role, ranks=ranks, size=len(ranks) or None)


def elements(shapes: Any) -> int:
    """In all the tensors of a list of shapes."""
    if not isinstance(shapes, list | tuple) or not 0 < len(shapes) <= MAX_TENSORS:
        return UNKNOWN
    total = 0
    for shape in shapes:
        if not isinstance(shape, list | tuple) or len(shape) > MAX_DIMENSIONS:
            return UNKNOWN
        sizes = [whole_number(size, MAX_ELEMENTS) for size in shape]
        if None in sizes:
            return UNKNOWN
        total += math.prod(size or 0 for size in sizes)
    return total if total < MAX_ELEMENTS else UNKNOWN


def byte_count(count: int, data_type: str) -> int:
    name = data_type.lower().removeprefix("c10::").removeprefix("torch.").replace(" ", "")
    width = 1 if name.startswith("float8") else _ELEMENT_BYTES.get(name)
    return count * width if width and 0 <= count < MAX_ELEMENTS else UNKNOWN
