"""Our commands, and Prometheus, as processes on free loopback ports."""

import json
import os
import signal
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.needs import STREAM_SVC, eventually, free_port, program

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_NAMING_VARIABLES = ("STREAM_SVC_", "SLURM", "JOB_NAME", "NODE_NAME", "K8S_", "KUBERNETES_", "TORCHELASTIC_")


def clean_environment(**extra):
    """Ours, without what would name a job or set an option."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(_NAMING_VARIABLES)
    } | extra


def stream_svc(*arguments, **environment):
    """Run a command to its end."""
    command = [*STREAM_SVC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(**environment))


class Metrics:
    """A scrape. Names may leave out `stream_svc_`."""

    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def series(self, name, **labels):
        names = (name, f"stream_svc_{name}")
        return [each for each in self.samples if each.name in names and labels.items() <= each.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.series(name, **labels))

    def by(self, name, label, **labels):
        """Sums for each value of one label."""
        sums = {}
        for sample in self.series(name, **labels):
            sums[sample.labels[label]] = sums.get(sample.labels[label], 0) + sample.value
        return sums


class Server:
    """A process that serves HTTP. After `kill` or `stop`, `start` brings it back on the same port."""

    def __init__(self, command, port, environment=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.process = None
        self._command = [str(word) for word in command]
        self._environment = clean_environment(**(environment or {}))
        self._lines = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(" ".join(self._command), self.log, sep="\n")

    @property
    def log(self):
        return "".join(self._lines)

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=self._environment
        )
        self._logger = threading.Thread(target=self._keep_log, args=[self.process.stdout], daemon=True)
        self._logger.start()

    def kill(self):
        self.stop(signal.SIGKILL)

    def freeze(self):
        """Until SIGCONT."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def stop(self, number=signal.SIGTERM):
        """Its exit status."""
        self.process.send_signal(number)
        status = self.process.wait(timeout=60)
        self._logger.join(timeout=5)
        return status

    def get(self, path):
        """The body. An error status raises `OSError`, which `eventually` takes as not yet."""
        assert self.process.poll() is None, f"it exited with status {self.process.returncode}:\n{self.log}"
        with _DIRECT.open(self.url + path, timeout=30) as response:
            return response.read().decode()

    def status(self, path):
        try:
            self.get(path)
        except urllib.error.HTTPError as error:
            return error.code
        return 200

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mib(self):
        return (
            int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
        )

    def _keep_log(self, stream):
        with stream:
            for line in stream:
                self._lines.append(line.decode(errors="replace"))


class Service(Server):
    """`with Service("run", folder, "--window", 0.2) as service:`. It does not wait; `ready` does."""

    def __init__(self, command, *arguments, environment=None, program=STREAM_SVC):
        port = free_port()
        super().__init__([*program, command, "--listen", f"127.0.0.1:{port}", *arguments], port, environment)

    def ready(self):
        eventually(lambda: self.status("/readyz") == 200, "the service to be ready")
        return self

    def metrics(self):
        return Metrics(self.get("/metrics"))

    def report(self, job):
        return json.loads(self.get("/api/v1/jobs/" + urllib.parse.quote(job, safe="")))


class Prometheus(Server):
    """Scrapes `targets`, which are `Service`s. `config` adds top-level keys, such as `rule_files`."""

    def __init__(self, folder, *targets, interval="200ms", config=None):
        folder, port = Path(folder), free_port()
        folder.mkdir(parents=True, exist_ok=True)
        addresses = [f"127.0.0.1:{target.port}" for target in targets]
        settings = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "scrape_configs": [{"job_name": "stream-svc", "static_configs": [{"targets": addresses}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(settings | (config or {})))
        command = [
            program("prometheus", "prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        super().__init__(command, port)

    def query(self, expression):
        """The result's series, as Prometheus's API gives them."""
        answer = self.get("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(answer)["data"]["result"]

    def value(self, expression):
        """Of a query with one series; None while it has none."""
        series = self.query(expression)
        return float(series[0]["value"][1]) if series else None
