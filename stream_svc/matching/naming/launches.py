"""Reads one batch of host records: which launch each task belongs to, and whether all of it has come."""

import numpy as np

from stream_svc.formats.capture import host, streams
from stream_svc.matching.naming.spans import ThreadSpans, first_within, innermost, is_followed, outermost
from stream_svc.matching.naming.string_table import StringTable
from stream_svc.matching.pairing.watermarks import Watermarks
from stream_svc.model.arrays import MAX_TIME, ordinals
from stream_svc.model.columns import Columns, Ints, Mask, Rows
from stream_svc.model.job import group_key

_VECTOR_CORE_SPAN = group_key("AivKernel")
_IS_KERNEL = np.isin(np.arange(256), host.KERNEL_TYPES)
# A task in an HCCL span is known to have a launch span, so it waits this many times longer for it.
_HCCL_GRACE_FACTOR = 20


class LaunchBatch:
    """Every table is sorted by thread and time. An attribute named `<a>_of_<b>` has, for each row of
    the table of `b`, a row of the table of `a`, or -1."""

    def __init__(self, tables: dict[str, Columns], names: StringTable) -> None:
        threads = ThreadSpans(tables["tasks"])
        self.tables = {name: threads.place(table) for name, table in tables.items()}
        self.tasks, self._launches = self.tables["tasks"], self.tables["launches"]
        self.is_kernel = _IS_KERNEL.take(self.tasks["type"])
        self._launch_of_task = innermost(self._launches, self.tasks["at"])
        self._launch_of_operator = innermost(self._launches, self.tables["operators"]["at"])
        self._operator_of_task = np.append(first_within(self._launches, self._launch_of_operator), -1).take(
            self._launch_of_task
        )
        self.span_of_task = innermost(self.tables["hccl_spans"], self.tasks["at"])
        # The runtime slips these in among the tasks of any launch.
        self.span_of_task[(self.tasks["type"] == host.FLIP) | (self.tasks["type"] == host.MAINTENANCE)] = -1
        self._find_collectives(names)
        self._attach_details()

    def _find_collectives(self, names: StringTable) -> None:
        in_span = self.span_of_task >= 0
        is_collective = np.append(names.are_collectives(self._launches["item"]), False)
        is_collective[self._launch_of_task[in_span]] = True
        self.collectives = outermost(self._launches.where(is_collective[:-1]))
        owners = innermost(self.collectives, self.tasks["at"])
        self.members = np.flatnonzero((owners >= 0) & (in_span | self.is_kernel))  # rows of `tasks`
        self.collective_of_member = owners[self.members]
        described = innermost(self.collectives, self.tables["ops"]["at"])
        self.op_of_collective = first_within(self.collectives, described)

    def _attach_details(self) -> None:
        """An FFTS+ launch has one task and a detail for each context; others have one of each, in order."""
        spans, details = self.tables["hccl_spans"], self.tables["members"]
        self._span_of_detail = innermost(spans, details["at"])
        whole_task = np.flatnonzero(details["context"] == host.NONE)
        rows = np.append(first_within(spans, self.span_of_task), -1)[self._span_of_detail]
        rows[whole_task] += ordinals(self._span_of_detail[whole_task])
        rows = np.minimum(rows, self.tasks.size - 1)
        attached = (self._span_of_detail >= 0) & (self.span_of_task[rows] == self._span_of_detail)
        self.task_of_detail = np.where(attached, rows, -1)

    def begins(self) -> Ints:
        """For each task, the stamp at which its launch began. Tasks of one launch are taken together."""
        begins = np.minimum(self._launches.pick("begin", self._launch_of_task, MAX_TIME), self.tasks["stamp"])
        begins[self.members] = self.collectives["begin"][self.collective_of_member]
        return begins

    def name_hashes(self) -> Rows:
        """The operator's name, else the launch's, else the kernel's. Only kernels have one."""
        hashes = self.tables["operators"].pick("name", self._operator_of_task, 0)
        if len(rows := ((hashes == 0) & self.is_kernel).nonzero()[0]):
            items = self._launches.pick("item", self._launch_of_task.take(rows), 0)
            hashes[rows] = np.where(items, items, self.tasks["kernel"].take(rows))
        named: Rows = hashes * (self.is_kernel & (self.span_of_task < 0))
        return named

    def context_owners(self) -> tuple[Columns, Ints]:
        """Contexts named apart from their task, as in a launch of several operators, and that task."""
        contexts = self.tables["context_names"]
        owners = self._launch_of_operator
        if not (contexts.size and (owners[1:] <= owners[:-1]).any()):
            return contexts.take(slice(0)), np.empty(0, np.int64)
        launches = innermost(self._launches, contexts["at"])
        operators = np.bincount(owners + 1, minlength=self._launches.size + 1)
        kernels = first_within(self._launches, np.where(self.is_kernel, self._launch_of_task, -1))
        tasks = np.append(kernels, -1)[launches]
        apart = (tasks >= 0) & (operators[launches + 1] > 1)
        return contexts.where(apart), tasks[apart]

    def incomplete(self, watermarks: Watermarks, *, detailed: bool, grace_ticks: int) -> Mask:
        """Tasks for which a record may be yet to come."""
        lacking = self._lack_spans(watermarks, grace_ticks)
        if detailed or watermarks.has_come(streams.OPERATORS):
            undescribed = (self._operator_of_task < 0) & self.is_kernel & (self._launch_of_task >= 0)
            undescribed[self.members] = False
            rows = np.flatnonzero(undescribed)
            through = watermarks.through_each(streams.OPERATORS, self.tasks["lasting"][rows])
            lacking[rows] |= through < self._launches["stamp"][self._launch_of_task[rows]]
        lasting, ends = (
            self.tasks["lasting"][self.members],
            self.collectives["stamp"][self.collective_of_member],
        )
        has_op = self.op_of_collective[self.collective_of_member] >= 0
        unfinished = watermarks.through_each(streams.HOST_TASKS, lasting) <= ends
        unfinished |= ~has_op & (watermarks.through_each(streams.COLLECTIVE_OPS, lasting) < ends)
        if detailed or watermarks.has_come(streams.COMMUNICATION_TASKS):
            unfinished |= self._lack_details(watermarks.through_each(streams.COMMUNICATION_TASKS, lasting))
        lacking[self.members] |= unfinished
        return lacking

    def _lack_spans(self, watermarks: Watermarks, grace_ticks: int) -> Mask:
        """A span is written after all that it holds. An AICPU kernel's may itself lie in a collective's."""
        rows = np.flatnonzero((self._launch_of_task < 0) | (self.tasks["type"] == host.KERNEL_AICPU))
        in_span = self.span_of_task[rows] >= 0
        lead = watermarks.through_each(streams.API, self.tasks["lasting"][rows]) - self.tasks["stamp"][rows]
        moved_on = is_followed(self._launches, self.tasks["at"][rows]) & (lead > 0) & ~in_span
        lacking = np.zeros(self.tasks.size, bool)
        lacking[rows] = ~moved_on & (lead < np.where(in_span, _HCCL_GRACE_FACTOR * grace_ticks, grace_ticks))
        lacking[self.members] &= self.op_of_collective[self.collective_of_member] < 0
        return lacking

    def _lack_details(self, through: Ints | int) -> Mask:
        spans, ranges = self.tables["hccl_spans"], self.tables["context_ranges"]
        span = self.span_of_task[self.members]
        types = self.tasks["type"][self.members]
        expected = (
            (span >= 0) & (types != host.KERNEL_AICPU) & (spans.pick("item", span, 0) != _VECTOR_CORE_SPAN)
        )
        last_seen = np.full(self.tasks.size + 1, -1)
        last_seen[self.task_of_detail] = self.tables["members"]["context"]
        range_of_span = np.append(first_within(spans, innermost(spans, ranges["at"])), -1)
        last_due = np.where(types == host.FFTS_PLUS, ranges.pick("last", range_of_span[span], host.NONE), 0)
        lacking: Mask = (
            expected & (last_seen[self.members] < last_due) & (through <= spans.pick("stamp", span, 0))
        )
        return lacking
