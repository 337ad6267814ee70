"""The files of deploy/, run for real on loopback, with their minutes shortened to seconds."""

import json
import re
import shutil
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from tests.support.needs import ROOT, eventually, free_port, program
from tests.support.services import Prometheus, Server

DEPLOY = ROOT / "deploy"


def load(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def rules(name):
    return [rule for group in load(f"prometheus/{name}.yml")["groups"] for rule in group["rules"]]


def optional_tool(name):
    """For validators that `make validators` installs where it can. Other tests cover the same files."""
    found = shutil.which(name, path=ROOT / ".venv/tools/bin") or shutil.which(name)
    return found or pytest.skip(f"needs {name}")


def run_tool(*command, **options):
    """All that a validator prints. It must succeed."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


def promtool(*arguments, **options):
    return run_tool(program("promtool", "prometheus"), *arguments, **options)


def assert_clean_metrics(service):
    assert promtool("check", "metrics", input=service.get("/metrics")) == ""


def shipped_prometheus(folder, *, aggregators, sidecars=None, alertmanagers=(), exporters=()):
    """`sidecars` has a service for each node name; `exporters` has entries of the targets' file."""

    def entry(server, **labels):
        return {"targets": [f"127.0.0.1:{server.port}"], "labels": labels}

    targets = {
        "aggregators": [entry(each) for each in aggregators],
        "sidecars": [entry(each, training_node=node) for node, each in (sidecars or {}).items()],
        "alertmanagers": [entry(each) for each in alertmanagers],
        "exporters": list(exporters),
    }
    (folder / "targets").mkdir(parents=True)
    for name, entries in targets.items():
        (folder / f"targets/{name}.yml").write_text(json.dumps(entries))
    config = load("prometheus/prometheus.yml")
    for name in config["rule_files"]:
        (folder / name).write_text(re.sub(r"\b(\d+)m\b", r"\1s", (DEPLOY / "prometheus" / name).read_text()))
    # Prometheus gives a scrape no longer than the interval, which must be enough on a loaded machine.
    return Prometheus(
        folder, config=config | {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    )


class Alertmanager(Server):
    """The shipped configuration. `notifications` has what its receivers were sent."""

    def __init__(self, folder):
        self.notifications = notifications = []

        class Hook(BaseHTTPRequestHandler):
            def do_POST(self):
                notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        executable, port = program("prometheus-alertmanager", "prometheus-alertmanager"), free_port()
        self._hook = ThreadingHTTPServer(("127.0.0.1", 0), Hook)
        threading.Thread(target=self._hook.serve_forever, args=[0.05], daemon=True).start()
        config = load("alertmanager/alertmanager.yml")
        for route in (config["route"], *config["route"]["routes"]):
            route.update(group_wait="1s", group_interval="1s")
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": f"http://127.0.0.1:{self._hook.server_port}/"}]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "alertmanager.yml").write_text(json.dumps(config))
        command = [
            executable,
            f"--config.file={folder / 'alertmanager.yml'}",
            f"--storage.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
        ]
        super().__init__(command, port)

    def __enter__(self):
        super().__enter__()
        eventually(lambda: self.get("/-/ready"), "Alertmanager to be ready")
        return self

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._hook.shutdown()
        self._hook.server_close()

    def post(self, *alerts):
        body = json.dumps([{"labels": labels} for labels in alerts]).encode()
        request = urllib.request.Request(
            self.url + "/api/v2/alerts", body, {"Content-Type": "application/json"}
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()

    def uninhibited(self):
        return [alert["labels"] for alert in json.loads(self.get("/api/v2/alerts?inhibited=false"))]
