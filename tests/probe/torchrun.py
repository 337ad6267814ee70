"""A real job: torchrun and gloo on loopback, under `exec`."""

import contextlib
import os
import re
import subprocess
import sys
import urllib.request

from tests.support.needs import STREAM_SVC, free_port, python_module


class Job:
    def __init__(self, out, process, port):
        self.out, self.process, self._port = out, process, port

    def get(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}{path}", timeout=10) as response:
            return response.read().decode()

    def culprits(self, gauge):
        pattern = rf'^stream_svc_{gauge}{{(?:.*,)?rank="(\d+)".*}} 1(?:\.0)?$'
        return {int(rank) for rank in re.findall(pattern, self.get("/metrics"), re.MULTILINE)}


@contextlib.contextmanager
def torchrun(out, *arguments, ranks=4, serve=False, log=None):
    python_module("torch", "torch")
    port = free_port()
    options = ["--serve", "--listen", f"127.0.0.1:{port}", "--window", "1"] if serve else []
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*STREAM_SVC, "exec", "--out", out, "--job", "ddp", *options, "--", *launcher, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log) as process:
        try:
            yield Job(out, process, port)
        finally:
            process.terminate()
