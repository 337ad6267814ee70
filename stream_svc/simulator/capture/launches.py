"""What launching one operation leaves behind: host records, and the device tasks that they describe."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture import records
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.records import HCCL, LAUNCH, MASTER, NODE, NONE, SLAVE, HostRecords, Link
from stream_svc.simulator.capture.transfers import END, IDLE, LOCAL, START, Moment, Plan, Transfer, plan
from stream_svc.simulator.program import COMPUTE_STREAM, Channel, Instruction

SLOT = 30  # host ticks that submitting one task takes
STREAMS_PER_CHANNEL = 16  # a master stream, one for an AICPU kernel, and one for each plane
MAX_LISTED_STREAMS = 8  # in one mc2_comm_info record
AICPU_KERNEL_NS = 20_000

ENGINE_CUBE, ENGINE_AICPU, ENGINE_VECTOR, ENGINE_MIXED, ENGINE_HCCL = 0, 1, 2, 4, 9
SQE_CORE, SQE_AICPU, SQE_V6_VECTOR = 0, 1, 1
SUBTASK_MIXED = 6


class TaskKind(NamedTuple):
    host_type: str
    sqe: int
    subtask: int


TRANSFER_KINDS = {
    "Memcpy": TaskKind("MEMCPY_ASYNC", 11, 8),
    "Reduce_Inline": TaskKind("REDUCE_ASYNC_V2", 11, 8),
    "Notify_Record": TaskKind("NOTIFY_RECORD", 6, 5),
    "Notify_Wait": TaskKind("NOTIFY_WAIT", 7, 3),
    "RDMASend": TaskKind("RDMA_DB_SEND", 8, 5),
}


class Task(NamedTuple):
    stream: int
    sqe: int = SQE_CORE
    start: Moment = (START, 0)
    end: Moment = (END, 0)
    context: int = NONE  # an FFTS+ sub-task has one, and shares the id of the task before it
    subtask: int = 0
    from_aicpu: bool = False  # then it has no task_track record


@dataclass
class Launch:
    tasks: list[Task] = field(default_factory=list)
    files: defaultdict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    ticks: int = SLOT  # the length of its span so far
    plan: Plan | None = None

    def slot(self) -> tuple[int, int, int]:
        """The begin, a stamp inside, and the end of the next inner span."""
        self.ticks += SLOT
        return self.ticks - SLOT + 1, self.ticks - SLOT // 2, self.ticks - 1


class Launcher:
    """One rank's launches."""

    def __init__(self, algorithms: Algorithms, rank: int, host: HostRecords, form: CaptureFormat) -> None:
        self._algorithms, self._rank, self._host, self._form = algorithms, rank, host, form
        self._streams: dict[Channel | None, int] = {None: COMPUTE_STREAM}
        self._launches: dict[Instruction, Launch] = {}
        self.communicators: dict[tuple[int, ...], bytes] = {}  # mc2_comm_info records, by their streams

    def launch(self, op: Instruction) -> Launch:
        if op not in self._launches:
            self._launches[op] = self._kernel(op) if op.role is None else self._collective(op)
        return self._launches[op]

    def _submit(self, launch: Launch, stamp: int, task: Task, host_type: str, kernel: str = "") -> None:
        launch.tasks.append(task)
        launch.files[records.TRACK].append(self._host.track(stamp, task.stream, host_type, kernel))

    def _close(self, launch: Launch, begin: int, end: int, name: str, engine: int) -> None:
        launch.files[records.API].append(self._host.span(NODE, LAUNCH, begin, end, name))
        if self._form.level or engine in (ENGINE_HCCL, ENGINE_AICPU):
            launch.files[records.NODE_INFO].append(self._host.node_info(end, name, engine))

    def _vector_task(self, stream: int) -> Task:
        return Task(stream, SQE_V6_VECTOR if self._form.v6 else SQE_CORE)

    def _kernel(self, op: Instruction) -> Launch:
        launch, task = Launch(), Task(COMPUTE_STREAM)
        if op.name.startswith(("MatMul", "GroupedMatmul")):
            host_type, engine = "KERNEL_AICORE", ENGINE_CUBE
        elif op.name.startswith("FlashAttention"):
            host_type, engine = "KERNEL_MIX_AIC", ENGINE_MIXED
        else:
            host_type, engine, task = "KERNEL_AIVEC", ENGINE_VECTOR, self._vector_task(COMPUTE_STREAM)
        _, stamp, _ = launch.slot()
        self._submit(launch, stamp, task, host_type, op.name)
        if engine == ENGINE_MIXED and not self._form.v6:
            launch.tasks.append(task._replace(start=(START, 40), context=0, subtask=SUBTASK_MIXED))
            launch.files[records.CONTEXTS].append(self._host.contexts(NODE, launch.ticks, op.name, 0))
        self._close(launch, 0, launch.ticks, op.name, engine)
        return launch

    def _collective(self, op: Instruction) -> Launch:
        planned = plan(self._algorithms, self._rank, op)
        if self._form.early_wait:
            parked = Transfer("Notify_Wait", (IDLE, 0), (START, 400), Link(transport=LOCAL))
            planned = planned._replace(transfers=[parked, *planned.transfers])
        launch = Launch(plan=planned)
        stream = self._streams.setdefault(op.channel, len(self._streams) * STREAMS_PER_CHANNEL)
        dispatch = {
            "ffts": self._as_contexts,
            "tasks": self._one_by_one,
            "vector": self._on_vector_cores,
            "aicpu": self._through_aicpu,
        }
        dispatch[self._form.dispatch_of(point_to_point=bool(op.peer))](launch, planned, stream)
        self._close(launch, 0, launch.ticks, planned.call.op_type, ENGINE_HCCL)
        launch.files[records.OP_INFO].append(self._host.op_info(launch.ticks, planned.call))
        return launch

    def _describe(self, launch: Launch, stamp: int, planned: Plan, transfer: Transfer, context: int) -> None:
        if self._form.level:
            record = self._host.hccl_info(stamp, transfer.name, planned.call, transfer.link, context)
            launch.files[records.HCCL_INFO].append(record)

    def _as_contexts(self, launch: Launch, planned: Plan, stream: int) -> None:
        begin, stamp, end = launch.slot()
        self._submit(launch, stamp, Task(stream), "FFTS_PLUS")
        for context, transfer in enumerate(planned.transfers):
            subtask = TRANSFER_KINDS[transfer.name].subtask
            launch.tasks.append(Task(stream, SQE_CORE, transfer.start, transfer.end, context, subtask))
            self._describe(launch, end, planned, transfer, context)
        last = len(planned.transfers) - 1
        launch.files[records.CONTEXTS].append(self._host.contexts(HCCL, end, planned.call.op_type, 0, last))
        launch.files[records.API].append(self._host.span(HCCL, MASTER, begin, end, "Launch_Ffts"))

    def _one_by_one(self, launch: Launch, planned: Plan, stream: int) -> None:
        first = launch.ticks
        for transfer in planned.transfers:
            begin, stamp, end = launch.slot()
            self._submit(launch, stamp, _own_task(transfer, stream), TRANSFER_KINDS[transfer.name].host_type)
            self._describe(launch, end, planned, transfer, NONE)
            if self._form.level:
                kind = SLAVE if transfer.link.plane else MASTER
                launch.files[records.API].append(self._host.span(HCCL, kind, begin, end, transfer.name))
        if not self._form.level:
            span = self._host.span(HCCL, MASTER, first + 1, launch.ticks - 1, planned.call.op_type)
            launch.files[records.API].append(span)

    def _on_vector_cores(self, launch: Launch, planned: Plan, stream: int) -> None:
        begin, stamp, end = launch.slot()
        self._submit(launch, stamp, self._vector_task(stream), "KERNEL_AIVEC")
        launch.files[records.API].append(self._host.span(HCCL, MASTER, begin, end, "AivKernel"))

    def _through_aicpu(self, launch: Launch, planned: Plan, stream: int) -> None:
        """The host launches a kernel, and its own stream waits until that kernel's tasks are done."""
        name = planned.call.op_type.split("_")[1].lower() + "AicpuKernel"
        begin, stamp, end = launch.slot()
        kernel = Task(stream + 1, SQE_AICPU, end=(START, AICPU_KERNEL_NS))
        self._submit(launch, stamp, kernel, "KERNEL_AICPU", name)
        self._close(launch, begin, end, name, ENGINE_AICPU)
        submitted = [_own_task(each, stream + 2)._replace(from_aicpu=True) for each in planned.transfers]
        launch.tasks += submitted
        wait = Transfer("Notify_Wait", (START, 0), (END, 0), Link(transport=LOCAL))
        self._one_by_one(launch, planned._replace(transfers=[wait]), stream)

        streams = sorted({task.stream for task in submitted})
        for first in range(0, len(streams), MAX_LISTED_STREAMS):
            listed = streams[first : first + MAX_LISTED_STREAMS]
            record = self._host.communicator(0, planned.call, self._rank, kernel.stream, listed)
            self.communicators[tuple(listed)] = record


def _own_task(transfer: Transfer, master_stream: int) -> Task:
    sqe = TRANSFER_KINDS[transfer.name].sqe
    return Task(master_stream + transfer.link.plane, sqe, transfer.start, transfer.end)
