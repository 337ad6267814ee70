"""Process groups and their backends.

NCCL follows pytorch/pytorch, torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp (`allgather`, `pointToPoint`,
`endCoalescing`), and the calls that torch/distributed/distributed_c10d.py of cf30153c (2.13.0) makes.
"""

import os
import time
from types import SimpleNamespace

from torch._device import Ring, state


class Work:
    def __init__(self, end_ns):
        self.end_ns = end_ns

    def wait(self):
        if state.kind is None:
            time.sleep(max(self.end_ns - time.time_ns(), 0) / 1e9)
        else:
            state.stream.free_ns = max(state.stream.free_ns, self.end_ns)


class Backend:
    def __init__(self, name):
        self.name, self.seq, self.p2p_seq, self.batching = name, 0, 0, False

    def launch(self):
        return state.call_ends(state.stream.run() if state.stream else time.time_ns())

    def start_batch(self):
        self.batching = True
        self.p2p_seq += 1


class Gloo(Backend):
    ring = Ring("TORCH_FR_BUFFER_SIZE", 0)

    def collective(self, op, tensors):
        self.seq += 1
        work = Work(self.launch())
        self.ring.record((self.name, "default_pg"), self.seq, f"gloo:{op}", tensors, work.end_ns)
        return work


class Nccl(Backend):
    ring = Ring("TORCH_FR_BUFFER_SIZE", 100_000_000)

    def _record(self, name, tensors, *, is_part=False, is_p2p=False):
        work = Work(None if is_part else self.launch())
        watched = not state.capturing and os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        fields = {"watched": watched, "p2p_seq": self.p2p_seq, "is_p2p": is_p2p}
        self.ring.record((self.name, "default_pg"), self.seq, f"nccl:{name}", tensors, work.end_ns, **fields)
        return work

    def collective(self, op, tensors):
        self.seq += 1
        if len({tensor.elements for tensor in tensors}) == 1:
            return self._record(op, tensors)
        for tensor in tensors:
            self._record("_broadcast_oop", [tensor], is_part=True)
        return self._record("ALLGATHER_coalesced", [])

    def transfer(self, op, tensors, peer):
        self.p2p_seq += not self.batching
        name = f"send 0->{peer}" if op == "send" else f"recv 0<-{peer}"
        work = self._record(name, tensors, is_part=self.batching, is_p2p=True)
        return None if self.batching else work

    def end_batch(self):
        self.batching = False
        return self._record("coalesced", [], is_p2p=True)


class ProcessGroup:
    def __init__(self, backend, rank, size):
        self.backend, self.group_name, self._rank, self._size = backend, backend.name, rank, size

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def allreduce(self, tensors):
        return self.backend.collective("all_reduce", tensors)

    def allreduce_coalesced(self, tensors):
        return self.backend.collective("allreduce_coalesced", tensors)

    def allgather(self, outputs, inputs):
        return self.backend.collective("all_gather", outputs[0])

    def send(self, tensors, peer, tag):
        return self.backend.transfer("send", tensors, peer)

    def recv(self, tensors, peer, tag):
        return self.backend.transfer("recv", tensors, peer)

    def _start_coalescing(self, device):
        self.backend.start_batch()

    def _end_coalescing(self, device):
        return self.backend.end_batch()


backends = {"gloo": Gloo, "nccl": Nccl}
_distributed_c10d = SimpleNamespace(_dump_fr_trace=Gloo.ring.dump, _dump_nccl_trace=Nccl.ring.dump)
