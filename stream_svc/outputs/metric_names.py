"""The metrics of a job. Users' dashboards and alerts rely on these names and labels."""

from typing import NamedTuple, get_args

from stream_svc.model.report import RankState, Status

PREFIX = "stream_svc_"
STATUSES: tuple[Status, ...] = get_args(Status)
RANK_STATES: tuple[RankState, ...] = get_args(RankState)
FINDING_KINDS = ("slow_rank", "slow_stage", "uneven_load", "slow_link", "job_slowdown", "stall", "crash")
LOSS_KINDS = (*FINDING_KINDS, "startup", "checkpoint", "restart")


class MetricSpec(NamedTuple):
    type: str
    labels: tuple[str, ...]  # besides `training_job`
    help: str


def _metrics(labels: str, **helps: str) -> dict[str, MetricSpec]:
    return {
        name: MetricSpec("counter" if name.endswith("_total") else "gauge", tuple(labels.split()), text)
        for name, text in helps.items()
    }


_CALL = "op reported_algorithm group_role"

METRICS = {
    **_metrics("training_node kind", records_total="Records read."),
    **_metrics(
        "training_node reason",
        records_rejected_total="Records that could not be used.",
        mishaps_total="Trouble that is no fault of the records, such as a clock that was set back.",
    ),
    **_metrics("training_node side", unmatched_records_total="Starts or ends given up on."),
    **_metrics(
        "training_node task_class",
        device_tasks_total="Device tasks emitted.",
        device_task_seconds_total="Time of the device tasks emitted.",
    ),
    **_metrics("training_node result", kernel_checks_total="Kernels and graphs checked."),
    **_metrics("training_node kind", kernel_errors_total="Errors found in kernels and graphs."),
    **_metrics(
        "training_node",
        inputs_unreadable="Files and sources of the job that the node cannot read now.",
        node_up="1 while the node's sidecar is alive.",
        last_data_timestamp_seconds="When the node last read data of the job.",
        messages_lost_total="Summaries that were missed. Totals are repaired; their calls are not lined up.",
    ),
    **_metrics("status", job_status="1 for the job's current status."),
    **_metrics("state", job_ranks="Ranks that are reporting, silent or exited."),
    **_metrics(
        "",
        job_step_duration_seconds="The median of recent steps.",
        job_last_progress_timestamp_seconds="When the job last advanced.",
        job_goodput_ratio="The share of the job's time that trained, over all of its attempts.",
    ),
    **_metrics("kind", job_lost_time_ratio="Share of step time lost to the costliest finding of each kind."),
    **_metrics("kind", job_lost_seconds_total="The job's time that was lost, by what it was lost to."),
    **_metrics("part", job_time_ratio="Mean share of recent steps, as in the time budget."),
    **_metrics("kind subject", finding_active="1 for each finding of high confidence."),
    **_metrics("rank training_node device stage", rank_info="Where each rank runs."),
    **_metrics(
        "rank",
        rank_slowdown_ratio="Own time over that of like peers.",
        rank_waited_for_seconds_total="Time that other ranks waited for this one.",
        rank_device_seconds="Kernel time in a recent step.",
        rank_host_seconds="Time in a recent step in which the device waited for its host.",
        rank_wait_seconds="Time in a recent step in communication that no kernel overlapped.",
        rank_lost_time_ratio="Share of step time lost to a slow rank.",
    ),
    **_metrics(
        "rank training_node device",
        rank_slow="1 while the rank is the culprit of a slow_rank finding.",
        rank_stalled="1 while the rank is a culprit of a stall.",
        rank_crashed="1 for a rank that failed first, until five minutes after the job has restarted.",
    ),
    **_metrics("rank cause", rank_slow_info="The cause of a slow rank."),
    **_metrics(
        "stage part", stage_step_seconds="The largest device, host or wait time in a stage's recent step."
    ),
    **_metrics(
        "rank axis", drill_down_synchronize_seconds="Top three of the vendor's drill-down, as evidence."
    ),
    **_metrics(
        _CALL,
        collectives_total="Collective calls, one for each rank of each call.",
        collective_bytes_total="Full buffer sizes, once for each rank of each call.",
    ),
    "collective_duration_seconds": MetricSpec(
        "histogram", tuple(_CALL.split()), "Durations as each rank saw them, waiting included."
    ),
    **_metrics(
        _CALL + " size_class",
        collective_bus_bytes_total="Bus bytes, once for each call.",
        collective_transfer_seconds_total="The shortest duration of each call, which holds no waiting.",
    ),
    **_metrics("", collectives_unaligned_total="Calls that could not be paired with those of other ranks."),
    **_metrics(
        "op group_role expected_algorithm reported_algorithm predicted_algorithm result",
        collective_algorithm_info="What HCCL should choose, beside what it reported.",
    ),
    **_metrics(
        "link",
        link_bytes_total="Bytes that crossed links of each type.",
        link_transfer_seconds_total="Time that those bytes took, added over the links.",
    ),
}

# These outlive the jobs, and have no `training_job`.
FLEET_METRICS = _metrics(
    "training_node device", card_incidents="Incidents with cause device in the last 30 days."
)
