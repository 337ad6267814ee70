"""Reading back what the probe wrote, and what the product makes of it."""

import json
import subprocess
from pathlib import Path

from tests.support.needs import STREAM_SVC

STAND_IN = Path(__file__).parent / "stand_in"


def read_events(folder, rank=None):
    """Whole lines only, as the files may be growing."""
    paths = sorted(Path(folder).glob(f"events-*-rank{'*' if rank is None else rank}.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]


def of_kind(events, kind):
    return [event for event in events if event["kind"] == kind]


def analyze(folder):
    result = subprocess.run([*STREAM_SVC, "analyze", str(folder), "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def verdicts(report):
    return [
        (finding["kind"], [culprit["rank"] for culprit in finding["culprits"]], finding.get("cause"))
        for finding in report["findings"]
    ]
