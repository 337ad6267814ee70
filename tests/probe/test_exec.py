"""`exec` and the probe in real processes, with a stand-in for PyTorch and no site-packages.

STREAM_SVC_TEST_PYTHON names another interpreter for the job, such as the oldest that the probe supports.
"""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.probe.events import STAND_IN, of_kind, read_events
from tests.support.needs import ROOT, STREAM_SVC, free_port

PYTHON = os.environ.get("STREAM_SVC_TEST_PYTHON") or os.path.realpath(sys.executable)
PRELUDE = """
import os, sys, time
import torch

def train(steps=3):
    optimizer = torch.optim.Optimizer()
    for _ in range(steps):
        torch.distributed.all_reduce()
        optimizer.step()

def wait_for_file():
    while not (os.path.isdir("out") and os.listdir("out")):
        time.sleep(0.01)
"""
JOIN = "torch.distributed.init_process_group()\n"


@pytest.fixture
def run(tmp_path):
    def run(script, *options, prelude=PRELUDE, path=(STAND_IN,), prefixed=True, **variables):
        (tmp_path / "train.py").write_text(prelude + textwrap.dedent(script))
        prefix = [*STREAM_SVC, "exec", "--out", "out", *options, "--"] if prefixed else []
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), **variables}
        result = subprocess.run(
            [*prefix, PYTHON, "-B", "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        result.events = read_events(tmp_path / "out")
        result.warnings = result.stderr.splitlines()
        return result

    return run


def test_an_unchanged_script_reports_itself(run):
    options = ["--job", "llama", "--node", "n7", "--timing"]
    script = JOIN + "os.chdir('/'); train(); print(os.environ['TORCH_HCCL_TRACE_BUFFER_SIZE'])"
    result = run(script, *options, LOCAL_RANK="1", ASCEND_RT_VISIBLE_DEVICES="4,5", HCCL_ALGO="level1:ring")
    assert (result.returncode, result.stdout, result.stderr) == (0, "256\n", "")
    stated = {"kind": "rank", "job": "llama", "node": "n7", "device": 5, "hccl_algo": "level1:ring"}
    # An earlier `rank` line may have been written before the process group was joined.
    assert of_kind(result.events, "rank")[-1].items() >= stated.items()
    kinds = [event["kind"] for event in result.events if event["kind"] in ("collective", "step", "exit")]
    assert kinds == ["collective", "step"] * 3 + ["exit"]


def test_a_process_that_joins_no_group_is_left_alone(run):
    result = run("import threading; torch.optim.Optimizer().step(); print(threading.active_count())")
    assert (result.stdout, result.stderr, result.events) == ("1\n", "", [])


def test_the_job_sees_the_probe_and_nothing_else_of_ours(run):
    script = """
        import importlib.util, sys
        print([name for name in sys.modules if name.startswith("stream_svc")])
        from stream_svc import probe
        with probe.phase("checkpoint"):
            probe.step()
        print([path for path in sys.path if "stream_svc" in path], importlib.util.find_spec("benchmarks"))
    """
    result = run(script, prelude="")
    assert (result.stdout, result.stderr) == ("[]\n[] None\n", "")


def test_an_existing_sitecustomize_still_runs(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("THEIRS = 7")
    result = run(JOIN + "print(sys.modules['sitecustomize'].THEIRS)", path=(STAND_IN, tmp_path / "site"))
    assert (result.stdout, result.stderr) == ("7\n", "")
    assert of_kind(result.events, "exit")


@pytest.mark.parametrize(
    ("ending", "status", "code"),
    [
        ("sys.exit(3)", 3, 3),
        ("sys.exit()", 0, 0),
        ("1 / 0", 1, 1),
        ("try:\n sys.exit(3)\nexcept SystemExit:\n pass", 0, 0),
        ("try:\n 1 / 0\nfinally:\n torch.distributed.destroy_process_group()", 1, 1),
        ("raise SystemExit(4)", 4, None),
    ],
)
def test_the_exit_status_is_passed_on_and_reported(run, ending, status, code):
    result = run(JOIN + ending)
    assert (result.returncode, result.events[-1]["kind"], result.events[-1].get("code")) == (
        status,
        "exit",
        code,
    )


@pytest.mark.parametrize("serve", [False, True])
def test_signals_reach_the_command(tmp_path, serve):
    options = ["--serve", "--listen", f"127.0.0.1:{free_port()}"] if serve else []
    script = "trap 'echo usr1' USR1; trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    command = [*STREAM_SVC, "exec", "--out", tmp_path, *options, "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGUSR1)
            assert process.stdout.readline() == "usr1\n"
        finally:
            process.terminate()
    assert process.returncode == 42


def test_a_service_that_cannot_start_leaves_the_job_running(tmp_path):
    command = [
        *STREAM_SVC,
        "exec",
        "--out",
        tmp_path,
        "--serve",
        "--window",
        "soon",
        "sh",
        "-c",
        "read a; exit 5",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("the service has stopped" in line for line in process.stderr)
    assert process.returncode == 5


def test_a_missing_command_is_refused_in_one_line(tmp_path):
    command = [*STREAM_SVC, "exec", "--out", tmp_path, "--", "no-such-launcher"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == "Error: cannot run `no-such-launcher`: No such file or directory\n"


@pytest.mark.parametrize(
    "order", ["probe.start('out'); {join}", "{join}; probe.start('out'); probe.start('b')"]
)
def test_a_script_can_start_the_probe_and_mark_its_own_steps(run, order):
    script = f"""
        from stream_svc import probe
        {order.format(join=JOIN.strip())}
        for _ in range(4):
            train(1)
            probe.step()
        probe.phase("checkpoint")(train)(5)
    """
    result = run(script, path=(STAND_IN, ROOT), prefixed=False)
    assert result.stderr == ""
    assert [step["step"] for step in of_kind(result.events, "step")] == [0, 1, 2, 3]
    assert ["end_ns" in phase for phase in of_kind(result.events, "phase")][-2:] == [False, True]


def test_a_second_process_group_is_a_new_attempt(run):
    result = run(
        f"{JOIN}train()\ntorch.distributed.destroy_process_group()\ntime.sleep(0.01)\n{JOIN}train(2)"
    )
    assert len({rank["attempt"] for rank in of_kind(result.events, "rank")}) == 2
    assert [step["step"] for step in of_kind(result.events, "step")] == [0, 1, 2, 0, 1]
    assert (len(of_kind(result.events, "collective")), len(of_kind(result.events, "exit"))) == (5, 1)


def test_a_forked_child_writes_nothing(run):
    result = run(JOIN + "train()\nif os.fork() == 0:\n train(9); sys.exit(7)\nos.wait()")
    assert [event["code"] for event in of_kind(result.events, "exit")] == [0]
    assert len(of_kind(result.events, "step")) == 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_of_multiprocessing_reports_to_its_end(run, method):
    script = f"""
        import multiprocessing
        def work():
            {JOIN.strip()}; train(); sys.exit(6)
        if __name__ == "__main__":
            multiprocessing.get_context("{method}").Process(target=work).start()
    """
    result = run(script)
    assert (len(of_kind(result.events, "step")), result.events[-1].get("code")) == (3, 6)


NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))\n"
ON_GPU = "torch.distributed.init_process_group('nccl')\n"
STREAM = "torch._device.state.stream = torch.cuda.Stream()\n"
BREAKAGES = {
    "full disk": (NO_ROOM + JOIN, "events are dropped"),
    "removed folder": (JOIN + "wait_for_file(); __import__('shutil').rmtree('out')\n", "events are dropped"),
    "no recorder": ("del torch._C._distributed_c10d._dump_nccl_trace\n" + ON_GPU, "Recorder is not read"),
    "other entries": ("torch._C.Nccl.ring._now = lambda *_: {}\n" + ON_GPU, "reading it failed"),
    "other events": (
        "del torch.cuda.Event.query\n" + JOIN + "torch._device.state.kind = 'cuda'\n" + STREAM,
        "--timing is off",
    ),
    "no hooks": ("del torch.optim.optimizer.register_optimizer_step_pre_hook\n" + JOIN, "probe.step()"),
    "other groups": ("del torch.distributed.distributed_c10d.ProcessGroup.size\n" + JOIN, "not reported"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_breakage_costs_one_warning(run, breakage):
    script, warning = BREAKAGES[breakage]
    result = run(script + "train(5); print('trained')", "--timing", PYTHONWARNINGS="error")
    assert (result.returncode, result.stdout, len(result.warnings)) == (0, "trained\n", 1), result.stderr
    assert warning in result.stderr


def test_steps_without_collectives_cannot_pass_for_health(run):
    result = run(JOIN + "torch.distributed.all_reduce = int; train(9)")
    assert (len(of_kind(result.events, "step")), of_kind(result.events, "rank")[-1]["clock"]) == (9, "host")


def test_when_the_taps_do_not_fit_the_ring_gives_arrivals(run):
    result = run("del torch.distributed.distributed_c10d.Work\n" + JOIN + "train()")
    assert [call.get("finished") for call in of_kind(result.events, "collective")] == [True] * 3
    assert [spot["hides_waits"] for spot in of_kind(result.events, "blind_spot")] == [True]


@pytest.mark.parametrize(
    "ending", ["{fail}", "try:\n {fail}\nexcept KeyError:\n sys.exit(2)", "try:\n {fail}\nfinally:\n {leave}"]
)
def test_an_exception_is_reported_with_its_place_and_time(run, tmp_path, ending):
    leave = "torch.distributed.destroy_process_group(); print(time.time_ns())"
    result = run("def load():\n raise KeyError('shard')\n" + JOIN + ending.format(fail="load()", leave=leave))
    place = f"{tmp_path}/train.py:{PRELUDE.count(chr(10)) + 2}"
    assert result.events[-1]["error"] == f"KeyError: 'shard' ({place})"
    assert result.events[-1]["time_ns"] < int(result.stdout or 1 << 62)


def test_a_rank_that_fails_in_start_up_leaves_that_phase_open(run):
    result = run("torch._C.backends['gloo'] = lambda _: 1 / 0\n" + JOIN, RANK="3", WORLD_SIZE="8")
    rank, phase, *_, end = result.events
    assert (rank["rank"], rank["world_size"], phase["name"]) == (3, 8, "startup")
    assert (of_kind(result.events, "phase"), end["error"][:17]) == ([phase], "ZeroDivisionError")


def test_the_collectors_time_and_the_scripts_work_are_in_the_step(run):
    script = """
        import gc
        from stream_svc import probe
        gc.disable()
        probe.step(work=512); probe.step(); gc.collect(); probe.step(work="many")
    """
    result = run(JOIN + textwrap.dedent(script))
    steps = [(step.get("work"), step["gc_ns"] > 0) for step in of_kind(result.events, "step")]
    assert (steps[0][0], steps[1:], len(result.warnings)) == (512, [(None, False), (None, True)], 1)


def test_a_save_by_a_library_imported_later_is_a_phase_unless_it_is_short(run, tmp_path):
    (tmp_path / "safetensors").mkdir()
    (tmp_path / "safetensors/torch.py").write_text("import time\ndef save_file(seconds): time.sleep(seconds)")
    result = run(JOIN + "from safetensors.torch import save_file; save_file(0); save_file(0.06)")
    (saved,) = (e for e in of_kind(result.events, "phase") if e["name"] == "checkpoint" and "end_ns" in e)
    assert saved["end_ns"] - saved["start_ns"] >= 60_000_000


def test_enqueue_times_come_with_the_option_that_shows_more(run):
    result = run("import torch_npu; torch.distributed.init_process_group('hccl'); train(9)")
    assert {rank["clock"] for rank in of_kind(result.events, "rank")[-1:]} == {"host"}
    assert ["--timing" in warning for warning in result.warnings] == [True]


ASCEND_JOB = """
    import torch_npu
    torch.distributed.init_process_group("hccl")
    start = time.time_ns()
    mspti.ran_kernel("MatMulV2", start, start + 10)
    mspti.ran_collective("AllReduce", "group_name_0", start + 10, start + 20)
    train(1)
    print(mspti.state.uses)
"""


@pytest.mark.parametrize("options", [[], ["--mspti"]])
def test_mspti_is_used_on_request_only(run, options):
    result = run(ASCEND_JOB, *options, prelude=PRELUDE + "import mspti\n")
    assert (result.stdout, result.stderr) == ("2\n" if options else "0\n", "")
    assert [task["name"] for task in of_kind(result.events, "task")] == ["MatMulV2"] * len(options)
    assert of_kind(result.events, "collective")[0].get("algorithm") == ("MESH-RING-NHR" if options else None)


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ("mspti.state.refusal = mspti.MsptiResult(2)", "one profiler slot"),
        ("mspti.state.refusal = mspti.MsptiResult(6)", "LD_PRELOAD"),
        ("os.environ['MSMONITOR_USE_DAEMON'] = '1'", "msMonitor (MSMONITOR_USE_DAEMON is set)"),
        ("sys.modules['mspti'] = None", "mspti is off"),
    ],
)
def test_a_refusal_of_mspti_is_explained_and_the_rest_goes_on(run, setup, advice):
    result = run(ASCEND_JOB, "--mspti", prelude=f"{PRELUDE}import mspti\n{setup}\n")
    assert (result.returncode, [advice in warning for warning in result.warnings]) == (0, [True])
    assert (len(of_kind(result.events, "step")), of_kind(result.events, "task")) == (1, [])
