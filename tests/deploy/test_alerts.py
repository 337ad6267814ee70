import re

import pytest

from stream_svc.outputs.metric_names import FLEET_METRICS, METRICS, PREFIX
from tests.deploy.kit import DEPLOY, Alertmanager, load, promtool, rules
from tests.support.needs import ROOT, eventually

ALERTS = {rule["alert"]: rule for rule in rules("alerts")}
RULE_TESTS = sorted(DEPLOY.glob("prometheus/tests/*.yml"))


def test_promtool_accepts_the_configuration():
    assert "2 rule files found" in promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


@pytest.mark.parametrize("path", RULE_TESTS, ids=lambda path: path.stem)
def test_rules_fire_and_stay_quiet(path):
    assert "SUCCESS" in promtool("test", "rules", path)


def test_each_alert_is_seen_to_fire():
    cases = [
        case
        for path in RULE_TESTS
        for test in load(path)["tests"]
        for case in test.get("alert_rule_test", [])
    ]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == ALERTS.keys()


def test_rules_read_only_series_that_exist():
    recorded = {rule["record"] for rule in rules("recording")}
    own = {"connected", "evaluation_duration_seconds"}
    exported = {PREFIX + name for name in (*METRICS, *FLEET_METRICS, *own)}
    used = set(re.findall(r"(?:\w+:)?stream_svc_\w+(?::\w+)?", str([*rules("recording"), *ALERTS.values()])))
    assert used - exported == recorded


def test_the_operator_gets_the_same_rules():
    groups = load("kubernetes/monitoring/prometheus-rule.yaml")["spec"]["groups"]
    assert [rule for group in groups for rule in group["rules"]] == rules("recording") + rules("alerts")


@pytest.mark.parametrize("name", ALERTS)
def test_the_runbook_has_each_alert_as_it_is(name):
    rule, runbook = ALERTS[name], (ROOT / "docs/alerts.md").read_text()
    assert rule["annotations"]["runbook_url"] == f"docs/alerts.md#{name.lower()}"
    assert f"\n### {name}\n" in runbook
    cells = (f"[{name}](#{name.lower()})", rule["labels"]["severity"], rule["for"], rule["keep_firing_for"])
    assert f"| {' | '.join(cells)} |" in runbook


def alert(name, **labels):
    name = f"StreamSvc{name}"
    return {"alertname": name, **ALERTS[name]["labels"], **labels}


@pytest.fixture
def alertmanager(tmp_path):
    with Alertmanager(tmp_path) as server:
        yield server


def test_a_slow_node_is_one_notification_and_each_severity_has_its_receiver(alertmanager):
    node = [alert("SlowRank", training_job="a", training_node="n1", rank=str(rank)) for rank in range(8, 16)]
    alertmanager.post(*node, alert("JobStalled", training_job="b"), alert("SlowStage", training_job="c"))
    eventually(lambda: sum(len(each["alerts"]) for each in alertmanager.notifications) >= 10, "notifications")
    sent = [
        (each["groupLabels"]["training_job"], each["receiver"], len(each["alerts"]))
        for each in alertmanager.notifications
    ]
    assert sorted(sent) == [("a", "chat", 8), ("b", "pager", 1), ("c", "owners", 1)]


@pytest.mark.parametrize(
    ("cause", "effects", "unrelated"),
    [
        (
            alert("JobStalled", training_job="a"),
            [alert("SlowRank", training_job="a"), alert("SlowLink", training_job="a")],
            [alert("SlowRank", training_job="b"), alert("KernelErrors", training_job="a")],
        ),
        (
            alert("BrokerUnreachable"),
            [alert("SidecarSilent", training_node="n1"), alert("DataLoss", training_job="a")],
            [alert("JobStalled", training_job="b")],
        ),
        (alert("AggregatorMissing"), [alert("SidecarSilent", training_node="n1")], []),
        (
            alert("SidecarSilent", training_node="n1"),
            [alert("DataLoss", training_job="a", training_node="n1")],
            [alert("DataLoss", training_job="a", training_node="n2")],
        ),
    ],
    ids=["stall", "broker", "aggregator", "sidecar"],
)
def test_a_cause_inhibits_its_effects_and_nothing_else(alertmanager, cause, effects, unrelated):
    alertmanager.post(cause, *effects, *unrelated)

    def as_set(alerts):
        return {frozenset(labels.items()) for labels in alerts}

    eventually(lambda: as_set(alertmanager.uninhibited()) == as_set([cause, *unrelated]), "the inhibition")
