"""A small text export, invented: rank 3 computes, reduces and sends in each of two steps."""

import json

from stream_svc.model.job import group_key

EPOCH_US = 1_790_000_000_123_456
KEY = group_key("group_name_7")
DIGITS = f"{KEY % 1000:03}"

KERNELS = [
    ["Step Id", "Device_id", "Task ID", "Name", "Accelerator Core",
     "Start Time(us)", "Duration(us)", "Input Shapes"],
    ["7", "5", "11", "矩阵乘_0", "AI_CORE", f"{EPOCH_US}.125", "1200.500", '"32,3;224"'],
    ["7", "5", "N/A", f"hcom_allReduce__{DIGITS}_0_1", "HCCL", f"{EPOCH_US + 1301}.250", "1.250", "N/A"],
    ["8", "5", "12", "=Add", "AI_VECTOR_CORE", f"{EPOCH_US + 5003}.000", "53.741", '"8"'],
    ["8", "5", "N/A", f"hcom_allReduce__{DIGITS}_1_1", "HCCL", f"{EPOCH_US + 6007}.500", "2500.000", "N/A"],
]  # fmt: skip
STEPS = [
    ["Step", "Computing", "Communication(Not Overlapped)", "Overlapped", "Free", "Bubble", "Preparing"],
    ["7", "1200.5", "1.250", "0.0", "100.625", "0", "205.0"],
    ["8", "53.741", "2500.0", "0.0", "4651.25", "0", "190.5"],
]
CLUSTER_STEPS = [
    ["Type", "Index", *STEPS[0]],
    ["rank", "3", *STEPS[1]],
    ["rank", "1", *STEPS[1]],
    ["stage", "(1, 3)", *STEPS[1]],
]

CALLS = {
    f"hcom_allReduce__{DIGITS}_{index}_1@{KEY}": {
        "Communication Time Info": {"Start Timestamp(us)": EPOCH_US + start_us, "Elapse Time(ms)": ms},
        "Communication Bandwidth Info": {
            link: {"Transit Size(MB)": 2.5, "Transit Time(ms)": 0.125} for link in ("HCCS", "SDMA")
        },
    }
    for index, (start_us, ms) in enumerate([(1301.25, 0.00125), (6007.5, 2.5)])
}
_TOTAL = {"Total Op Info": {"Communication Time Info": {"Elapse Time(ms)": 2.5}}}
COMMUNICATION = {
    f"step{step}": {"p2p": {}, "collective": {name: entry, **_TOTAL}}
    for step, (name, entry) in enumerate(CALLS.items(), 7)
}
_LINKS = {
    "1-1": {"Transport Type": "LOCAL", "Transit Size(MB)": 9.0, "Transit Time(ms)": 0.01},
    "1-0": {"Transport Type": "HCCS", "Transit Size(MB)": 5.0, "Transit Time(ms)": 0.25},
}
MATRIX = {"step7": {"collective": {f"allreduce-{sample}@{KEY}": _LINKS for sample in ("top1", "total")}}}
CLUSTER_COMMUNICATION = {
    "(1, 3)": {"step7": {name: {"3": entry, "1": entry} for name, entry in CALLS.items()}}
}
METADATA = {
    "ENV_VARIABLES": {"HCCL_ALGO": "level0:NA;level1:NHR"},
    "parallel_group_info": {"group_name_7": {"group_name": "dp", "group_rank": 1, "global_ranks": [1, 3]}},
}
INFO = {"config": {"common_config": {}, "experimental_config": {"_profiler_level": "Level1"}}, "rank_id": "3"}

TABLES = {"kernel_details.csv": KERNELS, "step_trace_time.csv": STEPS}
DOCUMENTS = {"communication.json": COMMUNICATION, "communication_matrix.json": MATRIX}
IDENTITY = {"profiler_metadata.json": METADATA, "profiler_info_3.json": INFO}


def as_csv(rows, delimiter=",", end="\n"):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if {delimiter, '"', "\n"} & set(cell) else cell

    return "".join(delimiter.join(map(quoted, row)) + end for row in rows)


def text_of(name):
    return as_csv(TABLES[name]) if name in TABLES else json.dumps((DOCUMENTS | IDENTITY)[name], indent=1)


def write_export(folder, names=(*TABLES, *DOCUMENTS, *IDENTITY)):
    """Returns the folder of the data files."""
    files = folder / "ASCEND_PROFILER_OUTPUT"
    files.mkdir(parents=True, exist_ok=True)
    for name in names:
        ((folder if name in IDENTITY else files) / name).write_text(text_of(name), encoding="utf-8")
    return files
