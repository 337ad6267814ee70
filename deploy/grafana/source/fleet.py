from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.source.layout import JOB, Row, board, job_variable
from deploy.grafana.source.panels import graph, listing, number, top

_STATUS = f"max by (training_job, status) (stream_svc_job_status{{{JOB}}})"


def _jobs(statuses: str) -> str:
    return f'sum(max by (training_job) (stream_svc_job_status{{{JOB},status=~"{statuses}"}}))'


def build() -> Dashboard:
    counts = [
        number("Healthy", "Jobs that nothing holds back.", _jobs("healthy")),
        number("Degraded", "Jobs that run, with a finding.", _jobs("degraded"), bad_above_zero=True),
        number("Stalled", "Jobs that have stopped in a collective.", _jobs("stalled"), bad_above_zero=True),
        number("Not judged", "Jobs with too little data to tell.", _jobs("insufficient_data|no_data")),
        number("Ended", "Jobs that lately finished, failed or were lost.", _jobs("finished|failed|lost")),
        number(
            "Ranks",
            "Ranks that are reporting.",
            f'sum(max by (training_job) (stream_svc_job_ranks{{{JOB},state="reporting"}}))',
        ),
    ]
    jobs = listing("Jobs", "A job's name leads to its ranks.", f"{_STATUS} == 1", "training_job status")
    culprits = listing(
        "Slow ranks",
        "The culprits, and the share of step time that each costs. Those who merely wait are not listed.",
        f"(max by (training_job, rank, training_node, device) (stream_svc_rank_slow{{{JOB}}}) == 1)"
        " * on (training_job, rank) group_left ()"
        f" (max by (training_job, rank) (stream_svc_rank_lost_time_ratio{{{JOB}}})"
        f" or max by (training_job, rank) (stream_svc_rank_slow{{{JOB}}}) * NaN)",
        "training_job rank training_node device",
        value=("Cost", "percentunit"),
    )
    findings = listing(
        "Findings",
        "All those of high confidence. The subject is a rank, stage, group or kernel.",
        f"max by (training_job, kind, subject) (stream_svc_finding_active{{{JOB}}})",
        "training_job kind subject",
    )
    alerts = listing(
        "Alerts",
        "Pending and firing. It needs stream-svc's rules in this Prometheus.",
        "max by (alertname, alertstate, severity, training_job, rank, training_node)"
        ' (ALERTS{alertname=~"StreamSvc.*"})',
        "alertname alertstate severity training_job rank training_node",
    )
    lost = graph(
        "Step time lost",
        "To each job's costliest finding, for the jobs that lose most.",
        "percentunit",
        {"{{training_job}}": top("training_job", f"stream_svc_job_lost_time_ratio{{{JOB}}}")},
    )
    steps = graph(
        "Step time",
        "The median of recent steps, for the jobs with the longest.",
        "s",
        {"{{training_job}}": top("training_job", f"stream_svc_job_step_duration_seconds{{{JOB}}}")},
    )
    goodput = listing(
        "Time not trained",
        "One less each job's goodput, over all of its attempts.",
        f"1 - max by (training_job) (stream_svc_job_goodput_ratio{{{JOB}}})",
        "training_job",
        value=("Lost", "percentunit"),
    )
    cards = listing(
        "Repeat offenders",
        "Incidents that each card has caused in 30 days, in any job. `stream-svc history` has their cost.",
        "max by (training_node, device) (stream_svc_card_incidents)",
        "training_node device",
        value=("Incidents", "none"),
    )
    rows: list[Row] = [counts, [jobs, culprits], [findings, alerts], [goodput, cards], [lost, steps]]
    return board("fleet", "Which jobs need attention.", [job_variable(many=True)], rows)
