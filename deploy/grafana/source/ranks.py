from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.source.layout import ONE_JOB as JOB
from deploy.grafana.source.layout import Row, board, job_variable, variable
from deploy.grafana.source.panels import TOP, graph, listing, number, per_second, status, top

_RANKS = f'{JOB},rank=~"$rank"'


def _against_median(title: str, description: str, metric: str) -> timeseries.Panel:
    return graph(
        title,
        f"{description} The highest of the chosen ranks, and the median of all.",
        "s",
        {
            "rank {{rank}}": top("rank", f"{metric}{{{_RANKS}}}"),
            "median": f"quantile(0.5, max by (rank) ({metric}{{{JOB}}}))",
        },
    )


def _headline() -> Row:
    return [
        status("Status", "The job's verdict.", f"max by (status) (stream_svc_job_status{{{JOB}}}) == 1"),
        number("Step time", "The recent median.", f"max(stream_svc_job_step_duration_seconds{{{JOB}}})", "s"),
        number(
            "Step time lost",
            "To the costliest finding.",
            f"max(stream_svc_job_lost_time_ratio{{{JOB}}})",
            "percentunit",
            bad_above_zero=True,
        ),
        number(
            "Last progress",
            "How long ago the job last advanced.",
            f"time() - max(stream_svc_job_last_progress_timestamp_seconds{{{JOB}}})",
            "s",
        ),
        number("Reporting", "Ranks that send data.", f'max(stream_svc_job_ranks{{{JOB},state="reporting"}})'),
        number(
            "Silent",
            "Ranks that have stopped sending, and have not exited.",
            f'max(stream_svc_job_ranks{{{JOB},state="silent"}})',
            bad_above_zero=True,
        ),
    ]


def _goodput() -> Row:
    return [
        graph(
            "Step time",
            "The recent median, and what it would be without the job's slowdown as a whole.",
            "s",
            {
                "step": f"max(stream_svc_job_step_duration_seconds{{{JOB}}})",
                "without the slowdown": f"max(stream_svc_job_step_duration_seconds{{{JOB}}})"
                f' * (1 - max(stream_svc_job_lost_time_ratio{{{JOB},kind="job_slowdown"}}))',
            },
        ),
        graph(
            "Goodput",
            "The share of the job's time that has trained, over all of its attempts.",
            "percentunit",
            {"goodput": f"max(stream_svc_job_goodput_ratio{{{JOB}}})"},
        ),
        listing(
            "Time lost",
            "Since the job began. Time that two findings share counts once.",
            f"max by (kind) (stream_svc_job_lost_seconds_total{{{JOB}}}) > 0",
            "kind",
            value=("Time", "s"),
        ),
    ]


def _card_health(title: str, reading: str, unit: str) -> timeseries.Panel:
    health, card = f'card:stream_svc_card_health:max{{reading="{reading}"}}', "on (training_node, device)"
    return graph(
        title,
        "Of the slow ranks' cards, and the job's median. It needs an exporter and stream-svc's rules.",
        unit,
        {
            "{{training_node}} device {{device}}": f"{health} and {card}"
            f" max_over_time(stream_svc_rank_slow{{{JOB}}}[$__range] @ end()) == 1",
            "median": f"quantile(0.5, {health} and {card} stream_svc_rank_info{{{JOB}}})",
        },
    )


def build() -> Dashboard:
    place = "rank, training_node, device"
    culprits = listing(
        "Culprits",
        "Slow ranks, with the cause, and those that a stall waits for. The device is the physical card.",
        f"(max by ({place}) (stream_svc_rank_slow{{{JOB}}}) == 1) * on (rank) group_left (cause)"
        f" topk by (rank) (1, max by (rank, cause) (stream_svc_rank_slow_info{{{JOB}}}))"
        f" or label_replace(max by ({place}) (stream_svc_rank_stalled{{{JOB}}}) == 1,"
        ' "cause", "stall", "", "")',
        "rank training_node device cause",
    )
    table = listing(
        "Ranks",
        "Own time over that of like peers: 1 is normal. Above 4,096 ranks, only suspects are listed.",
        f"max by ({place}, stage) (stream_svc_rank_info{{{_RANKS}}}) * on (rank) group_left ()"
        f" max by (rank) (stream_svc_rank_slowdown_ratio{{{JOB}}})",
        "rank training_node device stage",
        value=("Slowdown", "none"),
        empty="No rank can be compared yet",
    )
    slowdown = graph(
        "Slowdown",
        "Own time over that of like peers, for the slowest of the chosen ranks.",
        "none",
        {"rank {{rank}}": top("rank", f"stream_svc_rank_slowdown_ratio{{{_RANKS}}}")},
    ).axis_soft_min(0.9)
    waits = per_second(f"stream_svc_rank_waited_for_seconds_total{{{_RANKS}}}", "rank")
    waited_for = graph(
        "Waited for",
        "Seconds of waiting for a rank, in each second. Only evidence: it may itself have waited.",
        "none",
        {"rank {{rank}}": f"topk({TOP}, {waits})"},
    )
    parts = [
        _against_median("Device time", "Kernels in a step: a slow card.", "stream_svc_rank_device_seconds"),
        _against_median("Host time", "Gaps in a step: a slow host.", "stream_svc_rank_host_seconds"),
        _against_median("Waiting", "In collectives: high for victims.", "stream_svc_rank_wait_seconds"),
    ]
    stages = graph(
        "Pipeline stages",
        "The largest device time in each stage. A whole stage above the others needs fewer layers.",
        "s",
        {"stage {{stage}}": f'max by (stage) (stream_svc_stage_step_seconds{{{JOB},part="device"}})'},
    )
    lost = graph(
        "Step time lost",
        "By kind of finding.",
        "percentunit",
        {"{{kind}}": f"max by (kind) (stream_svc_job_lost_time_ratio{{{JOB}}})"},
    )
    drill_down = listing(
        "The vendor's drill-down",
        "What MindStudio Insight's method would name. It needs a layout, and can name victims.",
        f"max by (rank, axis) (stream_svc_drill_down_synchronize_seconds{{{JOB}}})",
        "rank axis",
        value=("Synchronisation", "s"),
    )
    errors = listing(
        "Card errors",
        "The exporter's latest error code, and uncorrectable memory errors, on the job's cards.",
        "max by (training_node, device, reading)"
        ' (card:stream_svc_card_health:max{reading=~"error_code|memory_errors"}) > 0'
        f" and on (training_node, device) stream_svc_rank_info{{{JOB}}}",
        "training_node device reading",
        value=("Count or code", "none"),
    )
    health = [
        _card_health("Card temperature", "celsius", "celsius"),
        _card_health("Card clock", "megahertz", "rotmhz"),
        errors,
    ]
    variables = [
        job_variable(many=False),
        variable("rank", "Rank", f"stream_svc_rank_info{{{JOB}}}", many=True),
    ]
    rows: list[Row] = [
        _headline(),
        [culprits, table],
        [slowdown, waited_for],
        parts,
        health,
        _goodput(),
        [stages, lost, drill_down],
    ]
    return board("ranks", "Which rank holds one job back, and why.", variables, rows)
