"""The profiler's CSV and JSON exports, of a rank and of a cluster, and msprof's CSV."""

from collections.abc import Iterator

from fuzz.case import Case
from fuzz.pipeline import file_case
from fuzz.seeds import as_json
from tests.support import export_samples as samples

_ARGUMENTS = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 1, "rank": 3, "world_size": 4}
_GROUP = {"group_name": str(samples.KEY), "group_id": "group_name_7", "pg_name": "dp", "rank_set": [1, 3]}


def cases() -> Iterator[Case]:
    names = (*samples.TABLES, *samples.DOCUMENTS, *samples.IDENTITY)
    rank = {name: samples.text_of(name).encode() for name in names}
    rank["profiler_metadata.json"] = as_json(samples.METADATA | {"distributed_args": _ARGUMENTS})
    cluster = {
        "cluster_step_trace_time.csv": samples.as_csv(samples.CLUSTER_STEPS).encode(),
        "cluster_communication.json": as_json(samples.CLUSTER_COMMUNICATION),
        "cluster_communication_matrix.json": as_json(
            {"(1, 3)": {"step7": samples.MATRIX["step7"]["collective"]}}
        ),
        "communication_group.json": as_json({"collective": [[1, 3]], "comm_group_parallel_info": [_GROUP]}),
    }
    for files in (rank, cluster):
        yield from (file_case(name, files, name) for name in files)
    titles = {"Name": "Op Name", "Start Time(us)": "Task Start Time(us)", "Duration(us)": "Task Duration(us)"}
    header = [(titles | {"Accelerator Core": "Task Type"}).get(title, title) for title in samples.KERNELS[0]]
    path = "PROF_1/mindstudio_profiler_output/op_summary_1.csv"
    summary = {
        path: samples.as_csv([header, *samples.KERNELS[1:]]).encode(),
        "PROF_1/device_5/info.json.5": b'{"rank_id": 3}',
    }
    yield file_case("op_summary", summary, path)
    sheet = samples.as_csv(samples.KERNELS, ";", "\r\n").replace(".", ",").encode("gbk")
    yield file_case(
        "spreadsheet", {"kernel_details.csv": sheet, "profiler_info_3.json": b"{}"}, "kernel_details.csv"
    )
