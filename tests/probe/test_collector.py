"""One rank's lines, on the stand-ins for gloo, NCCL, HCCL and mspti."""

import importlib
import os
import threading

import pytest

from tests.probe.accelerator import MS, probed

on_devices = pytest.mark.parametrize("backend", ["nccl", "hccl"])
FOREVER_MS = 10**9


def brief(script):
    return [
        f"step {event['step']}"
        if event["kind"] == "step"
        else f"{'ended' if 'end_ns' in event or 'finished' in event else 'open'} {event['seq']}"
        for event in script.events("step", "collective")
    ]


def waited_ms(call):
    return round((call["end_ns"] - call["start_ns"]) / MS)


def train(script, steps, body=None, step_ms=100):
    for _ in range(steps):
        script.compute(step_ms) if script.device.stream else script.host(step_ms)
        (body or script.all_reduce)()
        script.step()
        script.until(script.device.stream.run() if script.device.stream else 0)


def test_only_the_time_in_which_the_rank_is_blocked_is_a_wait(tmp_path):
    with probed(tmp_path, "gloo") as script:
        script.calls_take(30)

        def body():
            script.all_reduce()
            work = script.group.allreduce([script.torch.Tensor()])
            script.host(20)
            work.wait()
            work.wait()

        train(script, 2, body)  # the second step takes the short way
        script.host(2000)
        calls = [
            (c["seq"], waited_ms(c), c.get("overlapped"), c["bytes"]) for c in script.events("collective")
        ]
    assert calls == [(n + 1, 10, True, 4096) if n % 2 else (n + 1, 30, None, 4096) for n in range(4)]


def test_a_call_is_in_flight_only_while_the_rank_waits_for_it(tmp_path):
    with probed(tmp_path, "gloo") as script:
        train(script, 1)
        script.calls_take(9000)
        work = script.group.allreduce([script.torch.Tensor()])
        script.host(4000)
        assert brief(script) == ["ended 1", "step 0"]
        work.wait()
        script.host(2000)
        assert brief(script)[2:] == ["open 2", "ended 2"]


def test_a_background_threads_call_is_no_wait_of_the_step(tmp_path):
    with probed(tmp_path, "gloo") as script:
        train(script, 1)
        script.calls_take(5000)
        thread = threading.Thread(target=script.all_reduce)
        thread.start()
        thread.join()
        script.host(2000)
        assert [(call["seq"], waited_ms(call)) for call in script.events("collective")] == [(1, 0), (2, 0)]


@on_devices
def test_a_call_that_the_device_is_stuck_in_is_in_flight_and_its_step_waits(tmp_path, backend):
    with probed(tmp_path, backend) as script:
        train(script, 1)
        script.calls_take(7000)
        script.all_reduce()
        script.step()
        script.host(5000)
        assert brief(script) == ["ended 1", "step 0", "open 2"]
        script.host(4000)
        assert brief(script)[3:] == ["ended 2", "step 1"]
        assert {(call["group"], call["op"]) for call in script.events("collective")} == {
            ("pg0@0", "all_reduce")
        }


@on_devices
@pytest.mark.parametrize("timing", [False, True])
def test_a_call_that_timed_out_stays_in_flight_behind_the_last_that_ended(tmp_path, backend, timing):
    with probed(tmp_path, backend, timing=timing) as script:
        train(script, 30)
        script.all_reduce()
        script.calls_take(FOREVER_MS)
        script.all_reduce()
        script.host(700_000)
        assert {"ended 31", "open 32"} <= set(brief(script))
        assert "ended 32" not in brief(script)


def batch(script):
    group, tensor = script.group, script.torch.Tensor()
    group._start_coalescing("device")
    group.send([tensor], 2, 0)
    group.recv([tensor], 0, 0)
    group._end_coalescing("device").wait()


def older_batch(script):
    tensor = script.torch.Tensor()
    script.group.backend.batch_isend_irecv(["isend", "irecv"], [tensor, tensor], [2, 0]).wait()


@pytest.mark.parametrize(("backend", "send"), [("nccl", batch), ("hccl", batch), ("hccl", older_batch)])
def test_a_batch_has_its_transfers_and_leaves_the_groups_numbers_alone(tmp_path, backend, send):
    with probed(tmp_path, backend, rank=1) as script:
        for _ in range(2):
            send(script)
            script.all_reduce()
        script.host(2000)
        script.calls_take(FOREVER_MS)
        send(script)
        script.host(4000)
        calls = [(c["op"], c.get("peer"), c["seq"], "finished" in c) for c in script.events("collective")]
    each = [("send", 2), ("receive", 0), ("all_reduce", None)]
    assert calls == [(*call, seq, seq < 3) for seq in (1, 2, 3) for call in each][:-1]


def test_nccls_gather_of_unequal_sizes_is_one_call_that_ends(tmp_path):
    with probed(tmp_path, "nccl") as script:
        parts = [script.torch.Tensor(size) for size in (1, 2, 3, 4)]
        train(script, 8, lambda: script.group.allgather([parts], parts[:1]).wait())
        script.host(4000)
        calls = [(c["op"], c["seq"], c["bytes"], c.get("finished")) for c in script.events("collective")]
        assert calls == [("all_gather", n + 1, 40, True) for n in range(8)]
        assert script.events("blind_spot") == []


def test_a_call_that_hccl_does_not_record_is_timed_all_the_same(tmp_path):
    with probed(tmp_path, "hccl", timing=True) as script:
        script.calls_take(25)
        train(script, 5, lambda: script.group.allreduce_coalesced([script.torch.Tensor()] * 2).wait())
        script.host(2000)
        timed = [(waited_ms(c), c["bytes"]) for c in script.events("collective") if "end_ns" in c]
    assert timed == [(25, 8192)] * 3


@on_devices
def test_a_call_on_another_stream_counts_as_far_as_the_compute_stream_waits_for_it(tmp_path, backend):
    with probed(tmp_path, backend, timing=True) as script:
        compute = script.device.stream
        side, done = type(compute)(), script.torch.cuda.Event()
        script.calls_take(130)

        def prefetch():
            script.device.stream = side
            script.all_reduce()
            done.record()
            script.device.stream = compute
            compute.wait_event(done)

        train(script, 4, prefetch)
        script.host(2000)
        assert [waited_ms(call) for call in script.events("collective") if "end_ns" in call] == [30, 30]


def test_device_events_are_used_again(tmp_path):
    with probed(tmp_path, "hccl", timing=True) as script:
        train(script, 100)
        assert script.device.events <= 18


@pytest.mark.parametrize("backend", ["gloo", "nccl", "hccl"])
def test_calls_past_the_taps_come_from_the_ring_and_are_a_blind_spot(tmp_path, backend):
    with probed(tmp_path, backend) as script:

        def from_cpp():
            script.all_reduce()
            script.group.backend.collective("all_reduce", [script.torch.Tensor()])

        train(script, 10, from_cpp)
        script.host(2000)
        native = [call for call in script.events("collective") if call["group"] == "pg0@0/native"]
        assert [(call["seq"], call["finished"]) for call in native] == [(2 * n + 2, True) for n in range(10)]
        assert [spot["hides_waits"] for spot in script.events("blind_spot")] == [True]


@pytest.mark.parametrize(
    ("backend", "name", "value"),
    [
        ("hccl", "HCCL_ASYNC_ERROR_HANDLING", "0"),
        ("hccl", "TORCH_HCCL_ASYNC_ERROR_HANDLING", "0"),
        ("hccl", "HCCL_BLOCKING_WAIT", "1"),
        ("nccl", "TORCH_NCCL_BLOCKING_WAIT", "1"),
    ],
)
def test_a_ring_without_a_watchdog_is_not_read_and_timing_goes_on(tmp_path, backend, name, value):
    users_ring = dict.fromkeys(("TORCH_FR_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE"), "100")
    with probed(tmp_path, backend, variables={name: value, **users_ring}, timing=True) as script:
        train(script, 30)
        script.host(6000)
        (spot,) = script.events("blind_spot")
        assert (script.group.backend.ring.reads, spot["hides_waits"], name in spot["what"]) == (
            0,
            False,
            True,
        )
        assert (len(script.events("step")), script.events("rank")[-1]["clock"]) == (28, "device")


@on_devices
def test_the_device_is_left_alone_during_a_capture_and_the_ring_after_it(tmp_path, backend):
    with probed(tmp_path, backend, timing=True) as script:
        train(script, 30)
        graph = script.torch.cuda.CUDAGraph() if backend == "nccl" else script.torch.npu.NPUGraph()
        reads = script.group.backend.ring.reads
        graph.capture_begin()
        script.all_reduce()
        script.step()
        script.host(6000)
        graph.capture_end()
        train(script, 30)
        script.host(6000)
        assert script.group.backend.ring.reads == reads > 0
        assert sorted(spot["hides_waits"] for spot in script.events("blind_spot")) == [False, True]
        assert script.events("step")[-1]["step"] > 55


def test_a_huge_ring_is_read_only_when_the_job_stops(tmp_path):
    with probed(tmp_path, "nccl", variables={"TORCH_FR_BUFFER_SIZE": "20000"}) as script:
        train(script, 100)
        assert (script.group.backend.ring.reads, len(script.events("step")) > 50) == (0, True)
        script.calls_take(FOREVER_MS)
        script.all_reduce()
        script.host(20_000)
        assert (script.group.backend.ring.reads, brief(script)[-3:]) == (
            1,
            ["ended 100", "step 99", "open 101"],
        )
        assert os.environ["TORCH_FR_BUFFER_SIZE"] == "20000"


def test_a_busy_job_is_sampled_in_whole_steps_that_ranks_have_in_common(tmp_path):
    taken = []
    for rank, calls in enumerate((60, 130)):
        with probed(tmp_path, "gloo", rank) as script:
            train(script, 80, lambda calls=calls: [script.all_reduce() for _ in range(calls)])
            script.host(2000)
            steps = [step["step"] for step in script.events("step")]
            timed = [(call["seq"] - 1) // calls for call in script.events("collective") if "end_ns" in call]
        assert timed == [step for step in steps for _ in range(calls)]
        taken.append(set(steps))
    assert set(range(16)) < taken[1] < taken[0] < set(range(80))


def mspti_step(script, mspti, name="group_name_0"):
    start_ns = script.now_ns
    mspti.ran_kernel('MatMul "V2"', start_ns, start_ns + 100 * MS)
    mspti.ran_collective("AllGather", name, start_ns + 100 * MS, start_ns + 101 * MS)
    script.all_reduce()


def test_mspti_gives_kernels_and_collectives_even_without_a_ring(tmp_path):
    with probed(tmp_path, "hccl", variables={"HCCL_ASYNC_ERROR_HANDLING": "0"}, mspti=True) as script:
        mspti = importlib.import_module("mspti")
        train(script, 10, lambda: mspti_step(script, mspti))
        script.host(2000)
        calls = [
            (c["group"], c["op"], c["bytes"], c["algorithm"], waited_ms(c))
            for c in script.events("collective")
        ]
        assert calls == [("pg0@0", "all_gather", 1024 * 2 * 4, "MESH-RING-NHR", 1)] * 10
        assert [task["name"] for task in script.events("task")] == ['MatMul "V2"'] * 10
        assert (len(script.events("step")), script.events("rank")[-1]["clock"]) == (10, "device")


def test_with_mspti_a_hang_still_has_its_number(tmp_path):
    with probed(tmp_path, "hccl", mspti=True) as script:
        mspti = importlib.import_module("mspti")
        train(script, 10, lambda: mspti_step(script, mspti, "10.0.0.1%eth0_60000_0_1"))
        script.calls_take(FOREVER_MS)
        script.all_reduce()
        script.host(8000)
        calls = script.events("collective")
        assert {call["group"] for call in calls} == {"pg0@0"}
        assert {(call["seq"], "finished" in call) for call in calls if "seq" in call} == {
            (10, True),
            (11, False),
        }


@pytest.mark.parametrize(("calls", "pause_ms"), [(1, 9000), (3000, 0)])
def test_a_timed_step_that_pauses_or_needs_too_many_events_is_left_out_alone(tmp_path, calls, pause_ms):
    with probed(tmp_path, "nccl", timing=True) as script:
        train(script, 5)
        script.calls_take(0.1)
        train(script, 1, lambda: ([script.all_reduce() for _ in range(calls)], script.host(pause_ms)))
        train(script, 5)
        script.host(6000)
        steps = [step["step"] for step in script.events("step")]
        assert 5 not in steps
        assert steps[-4:] == [6, 7, 8, 9]


@pytest.mark.parametrize(("every", "blind"), [(1, True), (2, False)])
def test_waiting_for_an_unknown_call_step_after_step_is_a_blind_spot(tmp_path, every, blind):
    with probed(tmp_path, "gloo") as script:
        for step in range(20):
            train(script, 1)
            script.torch._C.Work(script.now_ns + 20 * MS * (step % every == 0)).wait()
        script.host(2000)
        assert [spot["hides_waits"] for spot in script.events("blind_spot")] == [True] * blind
