from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.source.layout import ONE_JOB, Row, board, job_variable, variable
from deploy.grafana.source.panels import durations, graph, listing, per_second

_CHOSEN = f'{ONE_JOB},op=~"$op",group_role=~"$group_role"'
_CALL = "op, group_role, reported_algorithm"
_CALL_LEGEND = "{{op}} {{group_role}} {{reported_algorithm}}"


def _rate(counter: str, by: str = _CALL, chosen: str = _CHOSEN) -> str:
    return per_second(f"stream_svc_{counter}{{{chosen}}}", by)


def build() -> Dashboard:
    columns = "op group_role expected_algorithm reported_algorithm predicted_algorithm result"
    algorithms = listing(
        "Algorithms",
        "What HCCL should choose, what it reported, and what its cost model favours.",
        f"max by ({', '.join(columns.split())}) (stream_svc_collective_algorithm_info{{{_CHOSEN}}})",
        columns,
        empty="No algorithm is reported: profile at level 1",
    )
    calls = graph(
        "Calls", "One for each rank of each call.", "cps", {_CALL_LEGEND: _rate("collectives_total")}
    )
    volume = graph(
        "Data",
        "Full buffers, for each rank of each call.",
        "Bps",
        {_CALL_LEGEND: _rate("collective_bytes_total")},
    )
    sized = f"{_CALL}, size_class"
    bus = graph(
        "Bus bandwidth",
        "Without waiting, so it falls with the network and not with a slow rank. Compare within one size.",
        "Bps",
        {
            _CALL_LEGEND + " {{size_class}}": f"{_rate('collective_bus_bytes_total', sized)}"
            f" / ({_rate('collective_transfer_seconds_total', sized)} > 0)"
        },
    )
    links = graph(
        "Link bandwidth",
        "Of one link of each type, while it carries data. It needs profiler level 1.",
        "Bps",
        {
            "{{link}}": f"{_rate('link_bytes_total', 'link', ONE_JOB)}"
            f" / ({_rate('link_transfer_seconds_total', 'link', ONE_JOB)} > 0)"
        },
    )
    buckets = "collective_duration_seconds_bucket"
    tail = graph(
        "Duration, 95th percentile",
        "As the ranks saw it, waiting included.",
        "s",
        {_CALL_LEGEND: f"histogram_quantile(0.95, {_rate(buckets, _CALL + ', le')})"},
    )
    spread = durations("Durations", "Calls a second, by how long they took.", _rate(buckets, "le"))
    series = f"stream_svc_collectives_total{{{ONE_JOB}}}"
    variables = [
        job_variable(many=False),
        variable("op", "Operation", series, many=True),
        variable("group_role", "Group", series, many=True),
    ]
    rows: list[Row] = [[algorithms], [bus, links], [tail, spread], [calls, volume]]
    return board("collectives", "One job's communication, by algorithm.", variables, rows)
