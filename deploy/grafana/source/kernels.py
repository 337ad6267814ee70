from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.source.layout import JOB, Row, board, job_variable
from deploy.grafana.source.panels import graph, listing, number

# Totals, not rates: a check often ends before its first scrape.
_CHECKS = f"max by (training_job, training_node, result) (stream_svc_kernel_checks_total{{{JOB}}})"
_ERRORS = f"max by (training_job, training_node, kind) (stream_svc_kernel_errors_total{{{JOB}}})"


def _checks(result: str) -> str:
    """0 only where something was checked."""
    chosen = _CHECKS.replace(JOB, f'{JOB},result="{result}"')
    return f"sum({chosen}) or 0 * sum({_CHECKS})"


def build() -> Dashboard:
    counts = [
        number("Clean", "Kernels and graphs with no error.", _checks("clean")),
        number("Faulty", "Kernels and graphs with an error.", _checks("faulty"), bad_above_zero=True),
        number("Incomplete", "Those that could not be checked in full.", _checks("incomplete")),
    ]
    findings = listing(
        "Kernels and graphs at fault",
        "The status page, or `stream-svc check`, gives the lines and addresses.",
        "max by (training_job, kind, subject)"
        f' (stream_svc_finding_active{{{JOB},kind=~"kernel_error|assemble_overlap"}})',
        "training_job kind subject",
    )
    errors = listing(
        "Errors",
        "By node and kind, since the job began.",
        f"{_ERRORS} > 0",
        "training_job training_node kind",
        value=("Errors", "none"),
    )
    history = [
        graph("Checks so far", "By result.", "none", {"{{result}}": f"sum by (result) ({_CHECKS})"}),
        graph("Errors so far", "By kind.", "none", {"{{kind}}": f"sum by (kind) ({_ERRORS})"}),
    ]
    rows: list[Row] = [counts, [findings, errors], history]
    description = "What the sanitizer's records and the assemble check have found."
    return board("kernels", description, [job_variable(many=True)], rows)
