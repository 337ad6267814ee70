"""Containers, units and scripts: their commands parse, and their parts fit each other."""

import os
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import click
import pytest
import yaml

from stream_svc.cli.main import COMMANDS, main
from tests.deploy.kit import DEPLOY, load, optional_tool, run_tool
from tests.support.needs import ROOT, program

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IMAGE = f"stream-svc:{PROJECT['version']}"
COMPOSE = load("compose/compose.yml")
RESOURCES = [
    resource
    for path in sorted(DEPLOY.glob("kubernetes/*/*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
]
PODS = [resource["spec"]["template"] for resource in RESOURCES if "template" in resource.get("spec", {})]
UNITS = sorted(DEPLOY.glob("systemd/*.service"))


def subcommand(name):
    return main.get_command(click.Context(main), name)


def parse(words, variables=()):
    """The values that the real command line makes of `words`, without running the command."""
    command = subcommand(words[0])
    known = {parameter.envvar for parameter in command.params} | {"STREAM_SVC_PASSWORD"}
    assert {name for name in variables if name.startswith("STREAM_SVC_")} <= known
    return command.make_context(words[0], list(words[1:])).params


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"].get("containers", [])]


def ours(pod):
    return [each for each in containers(pod) if each["image"].startswith("stream-svc") and "args" in each]


@pytest.mark.parametrize(
    "container", [each for pod in PODS for each in ours(pod)], ids=lambda each: each["name"]
)
def test_a_pods_command_parses_and_fits_its_ports_and_volumes(container):
    values = parse(container["args"], [variable["name"] for variable in container.get("env", [])])
    assert container["image"] == IMAGE
    if "listen" not in values:
        return
    [port] = container["ports"]
    assert str(values["listen"]) == f"0.0.0.0:{port['containerPort']}"
    probes = [probe["httpGet"] for key, probe in container.items() if key.endswith("Probe")]
    assert {probe["port"] for probe in probes} == {port["name"]}
    assert {probe["path"] for probe in probes} <= {"/healthz", "/readyz"}
    mounts = {mount["mountPath"]: mount.get("readOnly", False) for mount in container["volumeMounts"]}
    assert mounts[str(values["state_dir"])] is False
    assert all(mounts[source] for source in values.get("sources", ()))


def test_containers_are_limited_and_only_a_chown_runs_as_root():
    as_root = []
    for pod in PODS:
        for container in containers(pod):
            assert container["resources"]["limits"].keys() == {"cpu", "memory"}
            security = pod["spec"].get("securityContext", {}) | container["securityContext"]
            assert security["readOnlyRootFilesystem"] and not security["allowPrivilegeEscalation"]
            as_root += [] if security.get("runAsNonRoot") else [container["command"][0]]
    assert as_root == ["chown"]


def test_the_native_sidecar_cannot_hold_the_training_back():
    [sidecar] = load("kubernetes/native-sidecar/sidecar.yaml")["spec"]["template"]["spec"]["initContainers"]
    assert sidecar["restartPolicy"] == "Always"
    assert sidecar.keys().isdisjoint({"startupProbe", "readinessProbe"})
    secrets = [
        each["valueFrom"]["secretKeyRef"] for each in sidecar["env"] if "secretKeyRef" in each["valueFrom"]
    ]
    assert [secret["optional"] for secret in secrets] == [True]


def test_monitors_find_every_service_under_the_job_name_that_alerts_expect():
    def selects(selector, labels):
        needed = {expression["key"] for expression in selector.get("matchExpressions", [])}
        return selector.get("matchLabels", {}).items() <= labels.items() and needed <= labels.keys()

    scraped = []
    for monitor in (resource["spec"] for resource in RESOURCES if resource["kind"] == "PodMonitor"):
        [endpoint] = monitor["podMetricsEndpoints"]
        [job] = [each["replacement"] for each in endpoint["relabelings"] if each.get("targetLabel") == "job"]
        for pod in PODS:
            if selects(monitor["selector"], pod.get("metadata", {}).get("labels", {})):
                [container] = ours(pod)
                assert container["ports"][0]["name"] == endpoint["port"]
                scraped.append((container["args"][0], job))
    assert scraped == [("aggregate", "stream-svc-aggregator"), *[("sidecar", "stream-svc-sidecar")] * 2]
    jobs = {each["job_name"] for each in load("prometheus/prometheus.yml")["scrape_configs"]}
    assert jobs - {"card-exporter"} == {job for _, job in scraped}


@pytest.mark.parametrize(
    "path", sorted(DEPLOY.glob("kubernetes/*/kustomization.yaml")), ids=lambda p: p.parent.name
)
def test_a_kustomization_names_the_files_beside_it(path):
    document = load(path)
    named = {*document.get("resources", []), *document.get("components", [])}
    named |= {patch["path"] for patch in document.get("patches", []) if "path" in patch}
    named |= {name for generator in document.get("configMapGenerator", []) for name in generator["files"]}
    assert all((path.parent / name).exists() for name in named)
    assert {each.name for each in path.parent.iterdir()} - {path.name} <= named


@pytest.mark.parametrize(("folder", "workloads"), [(".", 3), ("example-job", 1)])
def test_kustomize_builds(folder, workloads):
    built = yaml.safe_load_all(run_tool(optional_tool("kustomize"), "build", DEPLOY / "kubernetes" / folder))
    specs = [resource["spec"] for resource in built if "template" in resource.get("spec", {})]
    assert len(specs) == workloads
    for spec in specs:
        volumes = {volume["name"] for volume in spec["template"]["spec"].get("volumes", [])}
        volumes |= {claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])}
        mounted = {mount["name"] for each in containers(spec["template"]) for mount in each["volumeMounts"]}
        assert mounted == volumes


def test_on_the_hosts_network_the_native_sidecar_finds_the_broker_and_takes_no_port(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes") / "example-job"
    usual, settings = load("kubernetes/native-sidecar/sidecar.yaml"), load(folder / "kustomization.yaml")
    settings["components"].append("../host-network")
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(settings))
    pod = yaml.safe_load(run_tool(optional_tool("kustomize"), "build", folder))["spec"]["template"]
    [sidecar], [before] = pod["spec"]["initContainers"], containers(usual["spec"]["template"])
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert before.keys() - sidecar.keys() == {"ports", "livenessProbe"}
    assert set(sidecar["args"]) ^ set(before["args"]) == {"--listen=:9848", "--listen=127.0.0.1:0"}
    assert parse(sidecar["args"])["listen"].port == 0


@pytest.mark.parametrize("path", ["compose/mosquitto.conf", "kubernetes/base/mosquitto.conf"])
def test_brokers_in_containers_have_the_usual_limits(path):
    def limits(path):
        return set(re.findall(r"^max_\w+ \d+", (DEPLOY / path).read_text(), re.MULTILINE))

    assert limits(path) and limits(path) <= limits("mosquitto/mosquitto.conf")


def test_compose_commands_parse_and_prometheus_finds_them():
    services = COMPOSE["services"]
    listening = set()
    for name in ("aggregator", "sidecar", "simulator"):
        assert services[name]["image"] == IMAGE
        if address := parse(services[name]["command"]).get("listen"):
            listening.add(f"{name}:{address.port}")
            assert f":{address.port}/readyz" in services[name]["healthcheck"]["test"][-1]
    names = {path.name for path in DEPLOY.glob("prometheus/targets/*")}
    targets = {entry["targets"][0] for name in names for entry in load(f"compose/targets/{name}")}
    assert targets == listening | {"alertmanager:9093"}


def test_compose_mounts_what_exists_and_publishes_on_loopback_only():
    services = COMPOSE["services"].values()
    sources = {volume.partition(":/")[0] for service in services for volume in service["volumes"]}
    files = {source for source in sources if source.startswith(".")}
    assert all((DEPLOY / "compose" / source).exists() for source in files)
    assert sources - files == {*COMPOSE["volumes"], "${SOURCE:-simulated}"}
    assert all(port.startswith("127.0.0.1:") for service in services for port in service.get("ports", []))
    [provider] = load("grafana/provisioning/dashboards/stream-svc.yml")["providers"]
    assert (
        f"../grafana/dashboards:{provider['options']['path']}:ro" in COMPOSE["services"]["grafana"]["volumes"]
    )


def test_docker_compose_accepts_the_file(tmp_path):
    command = (optional_tool("docker-compose"), "-f", DEPLOY / "compose/compose.yml", "--profile", "demo")
    no_daemon = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    assert (
        yaml.safe_load(run_tool(*command, "config", env=no_daemon))["services"].keys()
        == COMPOSE["services"].keys()
    )


def test_the_image_gets_its_files_and_does_not_run_as_root():
    lines = [
        line.split(maxsplit=1)
        for line in (DEPLOY / "Dockerfile").read_text().splitlines()
        if line[:1].isupper()
    ]
    copied = {
        name for key, rest in lines if key == "COPY" and "--from" not in rest for name in rest.split()[:-1]
    }
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert PROJECT["readme"] in copied and all((ROOT / name).exists() for name in copied)
    last = dict(lines)
    assert re.fullmatch(r"[1-9]\d*:\d+", last["USER"])
    assert yaml.safe_load(last["ENTRYPOINT"]) == list(PROJECT["scripts"])
    assert str(parse(yaml.safe_load(last["CMD"]))["listen"].port) in last["EXPOSE"]


@pytest.mark.parametrize("unit", UNITS, ids=lambda path: path.stem)
def test_a_units_command_parses_with_its_environment_file(unit, monkeypatch):
    settings = dict(re.findall(r"^(\w+)=(.*)", unit.read_text(), re.MULTILINE))
    text = (unit.parent / Path(settings["EnvironmentFile"]).name).read_text()
    for name, value in re.findall(r"^(\w+)=(.*)", text, re.MULTILINE):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/" + settings["StateDirectory"])
    words = os.path.expandvars(settings["ExecStart"]).split()
    values = parse(words[1:], re.findall(r"^#?(\w+)=", text, re.MULTILINE))
    assert values["broker_url"].startswith("mqtts://") and values["state_dir"].name == unit.stem


@pytest.mark.parametrize("unit", UNITS, ids=lambda path: path.stem)
def test_systemd_accepts_the_unit(unit, tmp_path):
    installed = unit.read_text().replace("/opt/stream-svc/bin/stream-svc", sys.executable)
    (tmp_path / unit.name).write_text(installed)
    assert unit.name not in run_tool(program("systemd-analyze", "systemd"), "verify", tmp_path / unit.name)


def test_the_batch_script_sets_only_options_that_exist():
    script = (DEPLOY / "slurm/train.sbatch").read_text()
    assert parse(["sidecar", "data", "--broker=mqtt://broker"], re.findall(r"export (\w+)=", script))


def test_shellcheck_accepts_the_scripts():
    assert (
        run_tool(program("shellcheck", "shellcheck"), *DEPLOY.glob("*/*.sh"), *DEPLOY.glob("*/*.sbatch"))
        == ""
    )


@pytest.mark.parametrize(
    "page", ["start", "findings", "alerts", "pytorch", "ascend", "inputs", "cluster", "tools"]
)
def test_commands_in_the_docs_have_those_options(page):
    text = (ROOT / f"docs/{page}.md").read_text().replace("\\\n", "")
    found = re.findall(rf"stream-svc ({'|'.join(COMMANDS)})\b([^`\n]*)", text)
    assert found
    for name, rest in found:
        words = shlex.split(rest.partition(" -- ")[0], comments=True)
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert flags <= {flag for parameter in subcommand(name).params for flag in parameter.opts}
