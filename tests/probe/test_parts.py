import json
import sys
from types import SimpleNamespace

import pytest

from stream_svc.probe import files
from stream_svc.probe.capture import CaptureWatch
from stream_svc.probe.groups import Groups
from stream_svc.probe.identity import card_in_use, physical_card
from stream_svc.probe.marks import LEAD_PATIENCE, Marks
from stream_svc.probe.ring_switch import switch_on
from tests.probe.events import of_kind, read_events


def count_steps(calls):
    """A capital enters an optimizer's step, the small letter leaves it, and `.` is `probe.step()`."""
    marks = Marks()
    for call in calls:
        if call == ".":
            marks.step_by_script()
        else:
            (marks.optimizer_entered if call.isupper() else marks.optimizer_left)(ord(call.upper()))
    return len(marks.steps)


@pytest.mark.parametrize("one_step", ["Aa", "AaBbCc", "ABba", "AAaa", "Aa.", "Aa.Bb", "."])
def test_a_step_counts_once_whatever_its_optimizers(one_step):
    assert count_steps(one_step * 20) == 20


def test_steps_go_on_when_the_optimizer_is_replaced():
    assert count_steps("Aa" * 3 + "Bb" * 20) == 3 + 20 - (LEAD_PATIENCE - 1)


@pytest.mark.parametrize(
    ("kind", "environment", "card"),
    [
        ("cuda", {}, 1),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "6, 3"}, 3),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-a1,GPU-b2"}, None),
        ("cuda", {"NVIDIA_VISIBLE_DEVICES": "all"}, 1),
        ("cuda", {"NVIDIA_VISIBLE_DEVICES": "GPU-a1,GPU-b2"}, None),
        ("npu", {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6,7"}, 5),
        ("npu", {"ASCEND_VISIBLE_DEVICES": "Ascend910-7,Ascend910-2"}, 7),
        ("npu", {"ASCEND_VISIBLE_DEVICES": "4-7", "ASCEND_RT_VISIBLE_DEVICES": "2,3"}, 7),
    ],
)
def test_the_device_is_the_physical_card(kind, environment, card):
    assert physical_card(kind, 1, environment) == card


def test_only_an_initialised_accelerator_is_asked(monkeypatch):
    npu = SimpleNamespace(
        is_initialized=lambda: True, current_device=lambda: 1, get_device_name=lambda _: "Ascend910B3"
    )
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5")
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(is_initialized=bool)))
    assert card_in_use() == {}
    sys.modules["torch"].npu = npu
    assert card_in_use() == {"device": 5, "chip": "910B"}


@pytest.mark.parametrize(
    ("environment", "buffer", "size"),
    [
        ({}, None, "256"),
        ({"TORCH_FR_BUFFER_SIZE": "0"}, None, "256"),
        ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "900"}, None, "900"),
        ({"TORCH_FR_BUFFER_SIZE": "900"}, 64, "64"),
    ],
)
def test_the_ring_is_switched_on_at_the_users_size(environment, buffer, size):
    switch_on(environment, buffer)
    assert environment["TORCH_FR_BUFFER_SIZE"] == environment["TORCH_HCCL_TRACE_BUFFER_SIZE"] == size


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [
        ("HCCL_ASYNC_ERROR_HANDLING", "0", "TORCH_HCCL_TRACE_BUFFER_SIZE"),
        ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "off", "TORCH_HCCL_TRACE_BUFFER_SIZE"),
        ("TORCH_HCCL_BLOCKING_WAIT", "True", "TORCH_HCCL_TRACE_BUFFER_SIZE"),
        ("NCCL_BLOCKING_WAIT", "1", "TORCH_FR_BUFFER_SIZE"),
        ("HCCL_ASYNC_ERROR_HANDLING", "3", None),
    ],
)
def test_a_ring_is_switched_off_again_when_the_script_turns_off_its_watchdog(name, value, off):
    environment = {}
    switch_on(environment, None)
    environment[name] = value
    switch_on(environment, None)
    rings = {"TORCH_FR_BUFFER_SIZE", "TORCH_HCCL_TRACE_BUFFER_SIZE"}
    assert rings & environment.keys() == rings - {off}


@pytest.mark.parametrize(
    ("dp", "pp", "order"), [([1, 3], [1, 5], "tp-cp-ep-dp-pp"), ([1, 5], [1, 3], "tp-cp-pp-ep-dp")]
)
def test_megatron_gives_roles_and_the_layout(monkeypatch, dp, pp, order):
    members = {"tp": [0, 1], "dp": dp, "pp": pp}
    world = SimpleNamespace(
        pg_names={role: str(number) for number, role in enumerate(members)},
        pg_group_ranks={role: {rank: place for place, rank in enumerate(members[role])} for role in members},
        pg_backend_config={},
    )
    state = SimpleNamespace(
        _TENSOR_MODEL_PARALLEL_GROUP="tp", _DATA_PARALLEL_GROUP="dp", _PIPELINE_MODEL_PARALLEL_GROUP=None
    )
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    groups = Groups(SimpleNamespace(_world=world))
    groups.refresh()
    assert groups.layout is None
    state._PIPELINE_MODEL_PARALLEL_GROUP = "pp"
    groups.refresh()
    assert groups.layout == {"tp": 2, "dp": 2, "pp": 2, "order": order}
    assert {group["role"]: group["ranks"] for group in map(json.loads, groups.new_lines())} == members


def test_a_graph_capture_is_known_from_its_start_to_its_end(monkeypatch):
    class CUDAGraph:
        def capture_begin(self, pool=None):
            return pool

        def capture_end(self):
            raise RuntimeError("invalid capture")

    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(CUDAGraph=CUDAGraph))
    watch = CaptureWatch()
    watch.watch()
    assert (CUDAGraph().capture_begin(pool=3), watch.active) == (3, True)
    with pytest.raises(RuntimeError):
        CUDAGraph().capture_end()
    assert not watch.active


def test_files_rotate_in_time_order_within_the_bound_across_attempts(tmp_path):
    other = tmp_path / "events-1-rank13.jsonl"
    other.write_text("")
    for attempt in range(2):
        out = files.EventFiles(str(tmp_path), 3, 16_000, lambda: [files.line({"kind": "rank"})])
        for first in range(0, 1000, 250):
            out.write([files.line({"kind": "step", "step": attempt * 1000 + first + n}) for n in range(250)])
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 16_000
        out.close()
    steps = [step["step"] for step in of_kind(read_events(tmp_path, 3), "step")]
    assert len(steps) > 400
    assert steps == list(range(steps[0], 2000))
    assert all(path.read_text().startswith('{"kind":"rank"}') for path in tmp_path.glob("*rank3.jsonl"))
    assert other.exists()


def test_writing_resumes_in_a_new_file_after_the_old_one_was_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RETRY_S", 0)
    out = files.EventFiles(str(tmp_path), 0, 16_000, lambda: [files.line({"kind": "rank"})])
    out.write([files.line({"kind": "before"})])
    next(tmp_path.iterdir()).unlink()
    out.write([files.line({"kind": "dropped"})])
    out.write([files.line({"kind": "after"})])
    out.close()
    assert read_events(tmp_path) == [{"kind": "rank"}, {"kind": "after"}]
