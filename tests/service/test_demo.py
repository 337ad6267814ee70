import re
import signal
import socket
import subprocess
import sys

from tests.support.needs import eventually
from tests.support.services import Service, clean_environment, stream_svc


def test_the_pipeline_tells_the_story_and_leaves_no_files(tmp_path):
    done = stream_svc("demo", "--listen", "127.0.0.1:0", "--once", "--duration", 170, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    story = [
        r"Status page: http://127\.0\.0\.1:[1-9]\d+/",
        r"pretrain: FOUND slow_rank\. Rank 13 \(node1, device 5\)",
        r"pretrain: CLEARED slow_rank 13",
        r"finetune: FOUND stall\. [^\n]*rank 22 \(node2, device 6\)",
    ]
    assert re.search(".*".join(story), done.stdout, re.DOTALL), done.stdout
    assert set(re.findall(r"(\S+): FOUND (\w+)", done.stdout)) == {
        ("pretrain", "slow_rank"),
        ("uneven-servers", "algorithm"),
        ("kernel-canary", "kernel_error"),
        ("kernel-canary", "assemble_overlap"),
        ("distill", "slow_rank"),
        ("finetune", "stall"),
    }
    assert set(re.findall(r"FOUND slow_rank\. Rank (\d+)", done.stdout)) == {"13"}
    assert "REPEAT OFFENDER. Device 5 on node1 has been slow in distill and pretrain" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_closed_terminal_ends_it_in_good_order(tmp_path):
    with Service("demo", environment={"TMPDIR": str(tmp_path)}) as demo:
        eventually(lambda: any(tmp_path.glob("*/pretrain/node0")), "the first captures")
        assert demo.stop(signal.SIGHUP) == 0
    assert not list(tmp_path.iterdir())


def test_it_leaves_no_files_when_stopping_takes_longer_than_a_service_may(tmp_path):
    script = (
        "import os, signal, time\n"
        "from stream_svc.cli.main import main\n"
        "from stream_svc.service import lifecycle\n"
        "from stream_svc.service.demo import jobs, story\n"
        "async def interrupted(settings, stop, **_):\n"
        "    os.kill(os.getpid(), signal.SIGINT)\n"
        "    await stop.wait()\n"
        "story.serve, jobs.Players.close, lifecycle.DRAIN_S = interrupted, lambda _: time.sleep(1.5), 0\n"
        "main(['demo'])"
    )
    subprocess.run([sys.executable, "-c", script], env=clean_environment(TMPDIR=str(tmp_path)), check=True)
    assert not list(tmp_path.iterdir())


def test_a_port_in_use_is_explained(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = stream_svc("demo", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", TMPDIR=str(tmp_path))
    assert done.returncode == 2
    assert "choose another with --listen" in done.stderr
    assert not list(tmp_path.iterdir())
