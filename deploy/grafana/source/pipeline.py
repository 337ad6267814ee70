from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.source.layout import JOB, NODE, Row, board, job_variable, variable
from deploy.grafana.source.panels import TOP, graph, listing, number, per_second, top

_CHOSEN = f"{JOB},{NODE}"
_UP = f"max by (training_node) (stream_svc_node_up{{{_CHOSEN}}})"


def _rate(counter: str, by: str) -> str:
    """Over all jobs, which may be on different shards."""
    return f"sum by ({by}) ({per_second(f'stream_svc_{counter}{{{_CHOSEN}}}', f'training_job, {by}')})"


def _worst(counter: str) -> str:
    return f"topk({TOP}, {per_second(counter, 'training_node')})"


def _ingest() -> list[Row]:
    evaluations = "stream_svc_evaluation_duration_seconds"
    counts = [
        number("Aggregators", "Those that Prometheus reaches.", f"count({evaluations})"),
        number("Nodes up", "Nodes with a job and a live sidecar.", f"sum({_UP})"),
        number(
            "Nodes silent", "Nodes with a job and no live sidecar.", f"sum(1 - {_UP})", bad_above_zero=True
        ),
    ]
    records = graph("Records read", "By kind.", "rps", {"{{kind}}": _rate("records_total", "kind")})
    unused = graph(
        "Records not used",
        "Rejected, or left without their other half. A few are normal when a capture starts.",
        "rps",
        {
            "{{reason}}{{side}}": f"{_rate('records_rejected_total', 'reason')} or label_replace("
            f'{_rate("unmatched_records_total", "side")}, "side", "unmatched $1", "side", "(.*)")'
        },
    )
    lost = graph(
        "Summaries lost",
        "Between sidecar and aggregator, in each second. Totals are repaired; the detail of calls is not.",
        "none",
        {"{{training_node}}": _worst(f"stream_svc_messages_lost_total{{{_CHOSEN}}}")},
    )
    ages = listing(
        "Age of the data",
        "Since each node last read data of a job. Raw captures come in bursts, up to minutes apart.",
        "time() - max by (training_job, training_node)"
        f" (stream_svc_last_data_timestamp_seconds{{{_CHOSEN}}})",
        "training_job training_node",
        value=("Age", "s"),
    )
    work = graph(
        "Aggregators' work",
        "For each window. Keep it well under --window.",
        "s",
        {"{{instance}}": evaluations},
    )
    memory = graph(
        "Aggregators' memory",
        "Resident.",
        "bytes",
        {"{{instance}}": f"process_resident_memory_bytes and {evaluations}"},
    )
    return [counts, [records, unused, lost], [ages, work, memory]]


def _transport() -> list[Row]:
    """These need a broker, and a scrape of the sidecars."""
    lag = graph(
        "Sidecars' unread input",
        "On disk and not yet read. If it grows, the sidecar needs more CPU.",
        "bytes",
        {"{{training_node}}": top("training_node", f"stream_svc_sidecar_lag_bytes{{{NODE}}}")},
    )
    outbox = graph(
        "Sidecars' outboxes",
        "Summaries that wait for the broker. Past --outbox-limit, the oldest are shed.",
        "bytes",
        {"{{training_node}}": top("training_node", f"stream_svc_sidecar_outbox_bytes{{{NODE}}}")},
    )
    cpu = graph(
        "Sidecars' CPU",
        "In cores, taken from the training node.",
        "none",
        {"{{training_node}}": _worst(f'process_cpu_seconds_total{{job="stream-svc-sidecar",{NODE}}}')},
    )
    connections = graph(
        "Broker connections",
        "Processes that are scraped and not connected.",
        "none",
        {
            "sidecars cut off": f"sum(1 - stream_svc_sidecar_connected{{{NODE}}})",
            "aggregators cut off": "sum(1 - stream_svc_connected)",
        },
    )
    sent = f"stream_svc_sidecar_messages_sent_total{{{NODE}}}"
    messages = graph(
        "Broker messages",
        "In each second.",
        "none",
        {
            "sent by sidecars": f"sum(rate({sent}[$__rate_interval]))",
            "received by {{instance}}": "rate(stream_svc_messages_received_total[$__rate_interval])",
        },
    )
    return [[lag, outbox, cpu], [connections, messages]]


def build() -> Dashboard:
    nodes = variable("training_node", "Node", f"stream_svc_node_up{{{JOB}}}", many=True)
    description = "Whether stream-svc itself keeps up, and loses nothing."
    return board("pipeline", description, [job_variable(many=True), nodes], _ingest() + _transport())
