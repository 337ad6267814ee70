"""The reader and the Recorder against buffers that the vendor's own recorder wrote."""

import gzip
import hashlib
import io
import json

import pytest

from stream_svc.formats.kernels.sanitizer import layout
from stream_svc.formats.kernels.sanitizer.buffer import Damage, Slot, Thread, read_parts
from stream_svc.formats.kernels.sanitizer.record_log import RecordLog
from stream_svc.formats.kernels.sanitizer.record_types import BY_NAME
from stream_svc.formats.kernels.sanitizer.records import ErrorRecord
from stream_svc.kernels.instructions import Instruction
from stream_svc.kernels.online import Region
from stream_svc.simulator.sanitizer.recorder import C220, C310, HOST, BufferRecorder, new_buffer
from stream_svc.simulator.sanitizer.thread_recorder import ThreadRecorder
from tests.support.kernels import check_buffer, check_lines, errors, found

NAMES = ["normal", "overflow", "single_block", "fuse_scope", "mix_c220", "mix_single_c220", "simt_c310"]
BUILDS = {"host": HOST, "c220": C220, "simt": C310}


@pytest.fixture(scope="module")
def ref(shared):
    return json.loads((shared / "vectors/sanitizer_record_sizes.json").read_text())["layouts"]["ref"]


@pytest.fixture(scope="module")
def samples(shared):
    return shared / "data/sanitizer"


def unpacked(path):
    return gzip.decompress(path.read_bytes())


def scripted(event, ref):
    types = {field[0]: field[3] for field in ref["structs"][ref["types"][event["type"]][2]]["fields"]}
    fields = {
        name.rpartition(".")[2]: ref["enums"][types[name]][value] if isinstance(value, str) else value
        for name, value in event["fields"].items()
    }
    block, line, pc, file = (fields.pop(name) for name in ("blockId", "lineNo", "pc", "fileNo"))
    return Instruction(event["type"], block, line, pc, fields, file)


def without_zeros(instruction):
    return instruction._replace(fields={name: value for name, value in instruction.fields.items() if value})


def decoded(data):
    """For each slot: its head, its records, and its threads with theirs."""
    slots = []
    for part in read_parts(io.BytesIO(data)):
        assert not isinstance(part, Damage)
        if isinstance(part, Slot):
            slots.append((part, [], []))
        elif isinstance(part, Instruction):
            slots[-1][1].append(without_zeros(part))
        elif isinstance(part, Thread | ErrorRecord):
            slots[-1][2].append(part)
    return slots


def test_the_table_of_types_is_the_vendors(ref):
    def location(struct):
        return next(field[1] for field in ref["structs"][struct]["fields"] if field[0] == "location.fileNo")

    expected = {
        name: (name, tag, size, location(struct)) for name, (tag, size, struct) in ref["types"].items()
    }
    assert expected == BY_NAME


@pytest.mark.parametrize("name", NAMES)
def test_a_buffer_decodes_to_its_known_contents(samples, ref, name):
    known, data = json.loads((samples / f"{name}.json").read_text()), unpacked(samples / f"{name}.bin.gz")
    script = [without_zeros(scripted(event, ref)) if "type" in event else None for event in known["script"]]
    for (slot, records, threads), wanted in zip(decoded(data), known["slots"], strict=True):
        assert (slot.start, slot.head.head_bytes) == (wanted["start"], known["block_head_size"])
        assert slot.counters._asdict().items() <= wanted.items()
        assert [slot.fields[key] for key in ("core_type", "block", "sub_blocks", "fuse_depth")] == [
            wanted[key] for key in ("block_type", "block_id", "vec_sub_blocks", "fuse_depth")
        ]
        assert [list(region) for region in slot.regions] == known["params"]["host_memory"]
        assert records == [script[index] for index, times in wanted["records"] for _ in range(times)]
        for thread, record, each in zip(threads[::2], threads[1::2], wanted.get("threads", []), strict=True):
            assert {"thread": thread.number, **thread.counters._asdict()}.items() <= each.items()
            assert without_zeros(record.instruction) == script[each["event"]]
            kinds = ref["enums"]["KernelErrorType"]
            assert record.errors == [(kinds[e["kind"]], e["addr"], e["size"]) for e in each["errors"]]
    files = [layout.REGISTERS.read(data, 120 + 512 * index)["control"] for index in range(75)]
    assert {str(index): value for index, value in enumerate(files) if value != 8} == known["ctrl_registers"]


@pytest.mark.parametrize("name", NAMES)
def test_the_recorder_writes_the_same_bytes(samples, ref, name):
    known = json.loads((samples / f"{name}.json").read_text())
    params = known["params"]
    buffer = new_buffer(
        cache_mib=params["cache_mb"],
        target=params["check_block"],
        regions=[Region(*each) for each in params["host_memory"]],
        simt=known["build"] == "simt",
        **{key: params[key] for key in ("slots", "kernel_type", "simt_offset", "simt_size")},
    )
    for event in known["script"]:
        recorder = BufferRecorder(
            buffer, event["block"], build=BUILDS[known["build"]], core_id=event.get("core_id", 0)
        )
        match event["op"]:
            case "record":
                instruction = scripted(event, ref)
                for _ in range(event.get("times", 1)):
                    recorder.record(instruction)
            case "check":
                ThreadRecorder(recorder, (params["threads"], 1, 1)).access(scripted(event, ref))
            case "fuse_begin":
                recorder.enter_fuse_scope()
            case "fuse_end":
                recorder.leave_fuse_scope()
            case "set_ctrl":
                recorder.set_register("control", event["value"])
    assert (len(buffer), hashlib.sha256(buffer).hexdigest()) == (known["size"], known["sha256"])


def test_packets_hold_the_same_records_as_their_buffer(samples):
    packets, buffer = (decoded(unpacked(samples / f"mix_c220.{form}.gz")) for form in ("packets", "bin"))
    assert [(slot.counters, rest) for slot, *rest in packets] == [
        (slot.counters, rest) for slot, *rest in buffer
    ]
    assert check_buffer(2 * unpacked(samples / "mix_c220.packets.gz")).launches == {"clean": 2}


def test_log_and_buffer_show_the_one_unpaired_flag(samples):
    log = check_lines(RecordLog(), (samples / "normal.log").read_text())
    for defects in (log, check_buffer(unpacked(samples / "normal.bin.gz"))):
        (finding,) = found(defects)
        expected = {"error": "unpaired_flag", "cores": ["aiv-1"], "line": 27, "event": 2, "count": 1}
        assert (
            expected | {"source_pipe": "PIPE_MTE3", "target_pipe": "PIPE_MTE2"}
        ).items() <= finding.evidence.items()


@pytest.mark.parametrize(
    ("name", "expected", "outcome"),
    [
        ("overflow", ["lost_records"], "incomplete"),
        ("fuse_scope", ["open_fuse_scope"], "incomplete"),
        ("single_block", [], "clean"),
        ("mix_single_c220", [], "clean"),
        ("simt_c310", ["illegal_read", "illegal_read", "illegal_write", "misaligned_access"], "faulty"),
    ],
)
def test_a_buffer_gets_its_verdict(samples, name, expected, outcome):
    defects = check_buffer(unpacked(samples / f"{name}.bin.gz"))
    assert (errors(defects), defects.launches) == (expected, {outcome: 1})


@pytest.mark.parametrize("name", ["single_block", "mix_c220", "mix_single_c220", "simt_c310"])
def test_a_log_gets_its_verdict(samples, name):
    defects = check_lines(RecordLog(), (samples / f"{name}.log").read_text())
    assert (errors(defects), defects.gaps) == (["simt_error"] * 3 if name == "simt_c310" else [], [])
