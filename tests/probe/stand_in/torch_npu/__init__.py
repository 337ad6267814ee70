"""Follows Ascend/pytorch 9e73e708, torch_npu/csrc/distributed/ProcessGroupHCCL.cpp.

The numbers are its lines. The names that Python sees are from Init.cpp beside it.
"""

import os
from types import SimpleNamespace

import torch
from torch._device import Ring, state

from torch_npu import npu


class ProcessGroupHCCL(torch._C.Backend):
    ring = Ring("TORCH_HCCL_TRACE_BUFFER_SIZE", 1_000_000_000)

    def __init__(self, name):
        super().__init__(name)
        self.options = SimpleNamespace(group_id=name)
        # 1183, 1223-1232, and OptionsManager.cpp:223
        handling = os.environ.get(
            "TORCH_HCCL_ASYNC_ERROR_HANDLING", os.environ.get("HCCL_ASYNC_ERROR_HANDLING")
        )
        blocking = os.environ.get("TORCH_HCCL_BLOCKING_WAIT", os.environ.get("HCCL_BLOCKING_WAIT"))
        self._has_watchdog = handling != "0" and blocking != "1"

    def _record(self, name, tensors, is_p2p=False):
        work = torch._C.Work(self.launch())
        watched = self._has_watchdog and not state.capturing  # 4235, 4703
        group = (f"group_name_{self.name}", "")  # 1144, 3409
        self.ring.record(group, self.seq, name, tensors, work.end_ns, watched=watched, is_p2p=is_p2p)
        return work

    def collective(self, op, tensors):
        if op.endswith("coalesced"):  # 4253, 4305: neither counted nor recorded
            return torch._C.Work(self.launch())
        self.seq += 1
        return self._record("", tensors)  # 4052

    def transfer(self, op, tensors, peer):
        return None if self.batching else self._record("", tensors, is_p2p=True)  # 4546-4552

    def end_batch(self):
        self.batching = False
        return self._record("hccl:coalesced", [])  # 6421: under the previous collective's number

    def batch_isend_irecv(self, op_type, tensors, remote_rank_list):
        return self.collective("", tensors[:1])  # 4829: before CANN 9, a batch is a collective


torch.npu, torch._C.backends["hccl"] = npu, ProcessGroupHCCL
_C = SimpleNamespace(
    _distributed_c10d=SimpleNamespace(
        ProcessGroupHCCL=ProcessGroupHCCL, _dump_hccl_trace=ProcessGroupHCCL.ring.dump
    )
)
