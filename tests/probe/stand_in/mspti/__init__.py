"""Follows Ascend/mspti a3891605: mspti/monitor/base_monitor.py, mspti/activity_data.py and mspti/constant.py.

Results are returned and all truthy, records wait in a buffer until `flush_all`, they come out of time order,
and a start after a failed one reports a false success.
"""

import enum
from types import SimpleNamespace


class MsptiResult(enum.Enum):
    MSPTI_SUCCESS = 0
    MSPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED = 2
    MSPTI_ERROR_WITHOUT_LD_PRELOAD = 6


class MsptiCommunicationDataType(enum.Enum):
    MSPTI_ACTIVITY_COMMUNICATION_BFP16 = 11


state = SimpleNamespace(refusal=None, uses=0, callbacks={}, buffer=[])


class _Monitor:
    def start(self, callback):
        state.uses += 1
        if state.refusal is None:
            state.callbacks[type(self)] = callback
        return state.refusal if state.refusal and state.uses == 1 else MsptiResult.MSPTI_SUCCESS

    def stop(self):
        self.flush_all()
        state.callbacks.pop(type(self), None)
        return MsptiResult.MSPTI_SUCCESS

    @classmethod
    def flush_all(cls):
        while state.buffer:
            monitor, record = state.buffer.pop()
            if monitor in state.callbacks:
                state.callbacks[monitor](record)
        return MsptiResult.MSPTI_SUCCESS


class KernelMonitor(_Monitor):
    pass


class CommunicationMonitor(_Monitor):
    pass


class HcclMonitor(_Monitor):
    pass


def ran_kernel(name, start, end):
    record = SimpleNamespace(name=name, type="KERNEL_AICORE", start=start, end=end, device_id=0, stream_id=2)
    state.buffer.append((KernelMonitor, record))


def ran_collective(op, comm_name, start, end):
    """`op` is spelled as in `AllReduce`."""
    common = {"start": start, "end": end, "device_id": 0, "stream_id": 5, "comm_name": comm_name}
    record = SimpleNamespace(
        name=f"hcom_{op[0].lower()}{op[1:]}_",
        alg_type="MESH-RING-NHR",
        count=1024,
        data_type=MsptiCommunicationDataType(11),
        **common,
    )
    state.buffer.append((globals().get("CommunicationMonitor"), record))
    state.buffer.append((HcclMonitor, SimpleNamespace(name=f"Hccl{op}", bandwidth=1.0, **common)))
