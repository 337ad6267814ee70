"""What is stated outright about the rank that wrote a capture: by its files, or by its process."""

import os
import socket
import time
from pathlib import Path

from stream_svc.formats.capture.control import Control, InfoJson
from stream_svc.formats.exports import metadata
from stream_svc.formats.values import rank_number, whole_number
from stream_svc.model.errors import InputError
from stream_svc.model.job import MAX_RANKS, Group, RankInfo
from stream_svc.model.text import clipped
from stream_svc.sources.files.content import read_head
from stream_svc.sources.files.listing import list_folder
from stream_svc.sources.reader import ReadOptions

# Linux keeps a process's start in ticks since boot, and the wall clock may have been stepped since.
START_SLACK_S = 2.0


def recorded_info(control: Control, info: InfoJson, options: ReadOptions) -> RankInfo:
    # A node that is merely this machine's own name says less than the capture, which may be a copy.
    named = options.node if options.node != socket.gethostname() else None
    return RankInfo(
        rank=info.rank,
        attempt=None if info.pid is None else clipped(str(info.pid)),
        node=named or info.hostname or options.node,
        device=control.device,
        clock="device",
        chip=control.chip,
    )


def writer_info(info: InfoJson, begin_ns: int) -> RankInfo:
    """From the environment of the writing process.

    An id is that of the writer only on its host, and only if the process is older than the capture.
    """
    if info.pid is None or info.hostname != socket.gethostname():
        return RankInfo()
    try:
        start_ticks = int(Path(f"/proc/{info.pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")
        if time.time() - age_s > begin_ns / 1e9 + START_SLACK_S:
            return RankInfo()
        entries = Path(f"/proc/{info.pid}/environ").read_bytes().decode(errors="replace").split("\0")
    except (OSError, ValueError, IndexError):
        return RankInfo()
    variables = dict(entry.partition("=")[::2] for entry in entries)
    algorithm = variables.get("HCCL_ALGO")
    return RankInfo(
        rank=rank_number(variables.get("RANK")),
        world_size=whole_number(variables.get("WORLD_SIZE"), MAX_RANKS + 1) or None,
        hccl_algo=clipped(algorithm, 4096) if algorithm else None,
    )


def framework_metadata(folder: Path) -> tuple[RankInfo, list[Group]]:
    """From the files that torch_npu leaves beside a capture. The reader of exports explains bad ones."""
    info = RankInfo()
    groups: list[Group] = []
    try:
        files, folders = list_folder(folder)
    except OSError:
        return info, groups
    names = sorted([*files, *folders], reverse=True)
    infos = [name for name in names if metadata.INFO_NAME.fullmatch(name)]
    if len(infos) > 1 or sum(name.startswith("PROF_") for name in names) > 1:
        return info, groups  # nothing says which capture they are of
    for name in [name for name in names if name == metadata.METADATA_NAME] + infos:
        try:
            data = read_head(folder / name, metadata.MAX_METADATA_BYTES)
            found = (
                metadata.parse_profiler_info(data, name) if name in infos else metadata.parse_metadata(data)
            )
        except (OSError, InputError):
            continue
        info = info.updated(found.info)
        groups += [group for group in found.groups if group.whole]
    return info, groups
