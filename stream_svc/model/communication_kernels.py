"""The one table of kernels that wait for other ranks, by name.

Taken for compute, such a kernel makes a waiting rank look slow. A fused one also computes, but its two
parts cannot be told apart, so all of its time counts as communication and none as evidence against a card.
docs/dev/readers.md lists the sources that the names come from.
"""

import functools
import re
from typing import NamedTuple

from stream_svc.model.errors import InputError
from stream_svc.model.ops import Op
from stream_svc.model.text import MAX_NAME_CHARS


class KernelRole(NamedTuple):
    op: Op
    is_own_call: bool = True  # False for NCCL and HCCL, whose calls the inputs list beside their kernels


_OF_LIBRARY = KernelRole(Op.OTHER, is_own_call=False)

# A user's own entries: a part of a name, in lower case, and its op if the name does not tell it.
ExtraKernels = tuple[tuple[str, Op | None], ...]

# The patterns see a function's name without its arguments, in snake case.
_LIBRARY = re.compile(r"[nr]ccl|msccl|^(hcom|hccl|lccl)|^aiv_?(kernel|all|reduce_?sc|broad)|aicpu_?kernel")
_OP_WORDS = {
    Op.ALL_REDUCE: re.compile(r"(?<![a-z])(?<!block_)(?<!warp_)all_?reduce"),
    Op.REDUCE_SCATTER: re.compile(r"reduce_?scatter"),
    Op.ALL_GATHER: re.compile(r"(?<![a-z])all_?gather"),
    Op.ALL_TO_ALL: re.compile(r"(?<![a-z])all_?(to|2)_?all"),
}
# The first that fits counts. None: it only works on the card's own memory.
_KNOWN: tuple[tuple[str, Op | None], ...] = (
    # torch.compile names a kernel after the neighbouring nodes of its graph, collectives included.
    (r"^triton_(poi|red|per|tem|for)_", None),
    # PyTorch's symmetric memory.
    (r"multimem_one_shot_reduce", Op.ALL_REDUCE),
    (r"symmetric_memory::(barrier|wait_signal|put_signal)_kernel", Op.BARRIER),
    (r"shmem_extension::exchange_split", Op.OTHER),
    # The all-reduces of vLLM, SGLang, AITER and FlashInfer, and the last one's exchanges of tokens.
    (r"cross_device_reduce|pcie_ipc::", Op.ALL_REDUCE),
    (r"rms_norm_lamport", Op.OTHER),
    (r"a2a_?(dispatch_|combine_)?kernel", Op.ALL_TO_ALL),
    # Transformer Engine's user buffers.
    (r"^userbuffers_\w+_ag$", Op.ALL_GATHER),
    (r"^userbuffers_\w+_rs(_|$)", Op.REDUCE_SCATTER),
    (r"^userbuffers_fp16_sum", Op.ALL_REDUCE),
    (r"^kuserbuffers_pu(sh|ll)", Op.OTHER),
    # DeepEP, and its port to Ascend.
    (r"dispatch_layout|deep_ep::.*epilogue", None),
    (r"deep_ep::.*(notify|barrier|clean_low_latency|pp_send|pp_recv|fetch_wait)|notify_dispatch", Op.OTHER),
    (r"deep_ep::.*(dispatch|combine)", Op.ALL_TO_ALL),
    (r"cam_moe_|moe_low_latency_|(dispatch|combine)_normal|fused_deep_moe", Op.ALL_TO_ALL),
    # vLLM's fused experts on Ascend.
    (r"dispatch_(ffn_?|gmm_)combine", Op.ALL_TO_ALL),
    # NVSHMEM and Ascend's SHMEM, where the host puts a wait on a stream.
    (r"barrier_on_stream_kernel", Op.BARRIER),
    (r"wait_until_on_stream_kernel", Op.OTHER),
    # Ascend's MC2 family. Its matrix products, such as MatmulAllReduce, are known by their op.
    (r"moe_distribute_(dispatch|combine)", Op.ALL_TO_ALL),
    (r"distribute_barrier", Op.BARRIER),
)
# Any other name with an op in it counts if it is a kernel's, and not a producer's label for a whole span.
_LOOKS_LIKE_A_KERNEL = re.compile(r"kernel|::|^void_|shot|fusion|mat_?mul|gemm|^lcal")


def parse_extra_kernels(text: str) -> ExtraKernels:
    """From `NAME,NAME=OP,...`."""
    ops, extra = {op.label: op for op in Op}, []
    for item in filter(str.strip, text.lower().split(",")):
        name, _, op = (part.strip() for part in item.partition("="))
        if not name or (op and op not in ops):
            raise InputError(f"`{item[:80]}` is not NAME or NAME=OP, with an op such as all_reduce")
        extra.append((name, ops.get(op)))
    return tuple(extra)


def is_library_kernel(name: str) -> bool:
    """Of NCCL or HCCL."""
    role = role_of(name)
    return role is not None and not role.is_own_call


@functools.lru_cache(maxsize=1 << 16)
def role_of(name: str, extra: ExtraKernels = ()) -> KernelRole | None:
    """None for a kernel that waits for nobody."""
    # HCCL gives each call a name of its own, so these are too many to take apart.
    if name.startswith("hcom_") or _LIBRARY.search(function := _function_name(name)):
        return _OF_LIBRARY
    unqualified = function.rpartition("::")[2]
    named_op = next((op for op, word in _OP_WORDS.items() if word.search(unqualified)), None)
    for part, op in extra:
        if part in name.lower():
            return KernelRole((named_op or Op.OTHER) if op is None else op)
    known = (op for pattern, op in _KNOWN if re.search(pattern, function.removeprefix("void_")))
    found = next(known, named_op if _LOOKS_LIKE_A_KERNEL.search(function) else None)
    # A fused kernel has a helper on the AICPU, which runs beside it.
    return None if found is None else KernelRole(found, is_own_call="aicpu" not in function)


def _function_name(name: str) -> str:
    """`void ns::oneShot<T>(T*)` gives `void_ns::one_shot`."""
    name = re.sub(r"\(anonymous namespace\)|<unnamed>", "", name[:MAX_NAME_CHARS].strip())
    name = _demangled(name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", re.split(r"[<(]", name)[0]).lower()


def _demangled(name: str) -> str:
    """`_ZN2ns4waitILi8EEEvPi` gives `ns::wait`: each part follows its length. Other names stay."""
    parts, at = [], start.end() if (start := re.match("_ZN?L?", name)) else len(name)
    while length := re.match("[0-9]{1,4}", name[at:]):
        first = at + length.end()
        at = first + int(length[0])
        parts.append(name[first:at])
    return "::".join(parts) or name
