"""A rank's PROF folder, its clocks, and the small files that describe them."""

import json
from datetime import UTC, datetime
from pathlib import Path
from string import ascii_uppercase

import numpy as np

from stream_svc.simulator.algorithms import Algorithms
from stream_svc.simulator.capture.format import CaptureFormat
from stream_svc.simulator.capture.slices import mark_done
from stream_svc.simulator.steps import PlayedAttempt

HOST_TICK_NS, DEVICE_TICK_NS = 10, 20
FIRST_PID = 5_000_000  # above Linux's largest, so that a reader never finds a real process under it
DRIVER_VERSION = 467_992
HOST_AS_DEVICE = 64  # the device id under which the profiler files host data
FRAMEWORK_ROLES = {"world": "default_group", "ep": "exp"}


class WrittenFolder:
    def __init__(
        self, out: Path, algorithms: Algorithms, rank: int, form: CaptureFormat, attempt: PlayedAttempt
    ) -> None:
        cluster = self._cluster = algorithms.cluster
        self._rank, self._form, self._hccl_algo = rank, form, algorithms.setting(rank)
        self.pid = FIRST_PID + attempt.number * cluster.job.world_size + rank
        self.device, self._began_ns = int(cluster.device[rank]), int(attempt.began)
        # What each clock reads when the job starts.
        self._unix_ns = cluster.clock_origin_ns(rank)
        self._monotonic_ns = (80_000 + 1_013 * int(cluster.node[rank])) * 10**9
        self.host_tick = self._monotonic_ns // HOST_TICK_NS + 3_000_000_000
        self.device_tick = self._monotonic_ns // DEVICE_TICK_NS + 70_000_000 * self.device

        node = cluster.node_name(rank)
        moment = datetime.fromtimestamp((self._unix_ns + self._began_ns) / 1e9, UTC).strftime(
            "%Y%m%d%H%M%S%f"
        )[:-3]
        self._has_metadata = form.metadata or bool(self._hccl_algo)
        self._parent = out / node / (f"{node}_{self.pid}_{moment}_ascend_pt" if self._has_metadata else "")
        letters = "".join(cluster.random("folder", rank).choice(list(ascii_uppercase), 16))
        root = self._parent / f"PROF_000001_{moment}_{letters}"
        self._host, self._device = root / "host", root / f"device_{self.device}"
        self.host_data, self.device_data = self._host / "data", self._device / "data"

    def begin(self) -> None:
        for folder in (self.host_data, self.device_data):
            folder.mkdir(parents=True)
        if self._has_metadata:
            (self._parent / "profiler_metadata.json").write_text(json.dumps(self._metadata()))
        monotonic = f"clock_monotonic_raw: {self._monotonic_ns + self._began_ns}\n"
        anchor = f"{monotonic}cntvct: {self.host_tick + self._began_ns // HOST_TICK_NS}\ncntvct_diff: 0\n"
        level = f"level{self._form.level}"
        for folder, suffix in self._sides():
            on_device = folder == self._device
            _control(folder / f"info.json{suffix}", json.dumps(self._info(on_device)))
            options = {"devices": str(self.device if on_device else HOST_AS_DEVICE), "prof_level": level}
            _control(folder / "sample.json", json.dumps(options))
            section = f"[Device{self.device}]\n" if on_device else "[Host]\n"
            _control(folder / f"host_start.log{suffix}", section + anchor)
        counted_ns = int(self._cluster.drifted(self._rank, np.array(self._began_ns)))
        device_anchor = f"{monotonic}cntvct: {self.device_tick + counted_ns // DEVICE_TICK_NS}\n"
        _control(self._device / f"dev_start.log.{self.device}", device_anchor)
        self._moment("start_info", "collectionTimeBegin", self._began_ns)

    def end(self, now: float) -> None:
        self._moment("end_info", "collectionTimeEnd", int(now))

    def _sides(self) -> tuple[tuple[Path, str], ...]:
        return (self._host, ""), (self._device, f".{self.device}")

    def _moment(self, name: str, key: str, elapsed_ns: int) -> None:
        blank = ("collectionTimeBegin", "collectionTimeEnd", "collectionDateBegin", "collectionDateEnd")
        content = dict.fromkeys(blank, "")
        content["clockMonotonicRaw"] = str(self._monotonic_ns + elapsed_ns)
        content[key] = str((self._unix_ns + elapsed_ns) // 1000)
        for folder, suffix in self._sides():
            _control(folder / (name + suffix), json.dumps(content))

    def _info(self, on_device: bool) -> dict[str, object]:
        card = {
            "id": self.device,
            "hwts_frequency": f"{1000 / DEVICE_TICK_NS:f}",
            "aic_frequency": "1800",
            "aiv_frequency": "1800",
            "ai_core_num": 24,
            "aiv_num": 48,
        }
        return {
            "version": "1.0",
            "platform_version": "15" if self._form.v6 else "5",
            "drvVersion": DRIVER_VERSION,
            "devices": str(self.device) if on_device else "",
            "rank_id": self._rank if self._form.rank_id else -1,
            "pid": str(self.pid),
            "pid_name": "python3",
            "jobInfo": "NA",
            "hostname": self._cluster.node_name(self._rank),
            "DeviceInfo": [card] if on_device else [],
            "CPU": [{"Id": 0, "Frequency": f"{1000 / HOST_TICK_NS:f}"}],
        }

    def _metadata(self) -> dict[str, object]:
        job, rank = self._cluster.job, self._rank
        metadata: dict[str, object] = {"ENV_VARIABLES": {"HCCL_ALGO": self._hccl_algo}}
        if self._form.metadata:
            metadata["distributed_args"] = {
                "tensor_model_parallel_size": job.tp,
                "pipeline_model_parallel_size": job.pp,
                "data_parallel_size": job.dp,
                "context_parallel_size": job.cp,
                "expert_model_parallel_size": job.ep,
                "sequence_parallel": job.sharded,
                "rank": rank,
                "world_size": job.world_size,
            }
            metadata["parallel_group_info"] = {
                groups.name(rank): {
                    "group_name": FRAMEWORK_ROLES.get(groups.label, groups.label),
                    "group_rank": int(groups.ranks(rank).searchsorted(rank)),
                    "global_ranks": groups.ranks(rank).tolist(),
                }
                for groups in self._cluster.groups.values()
            }
        return metadata


def _control(path: Path, text: str) -> None:
    path.write_text(text)
    mark_done(path)
