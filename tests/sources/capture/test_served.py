import random
import time

from tests.support.cluster import copy_in_pieces
from tests.support.needs import eventually
from tests.support.services import Service

TASKS = {"eye-2025": 6, "rebuilt-hccl-2of8": 1104, "v4-div-l1": 523, "v4-pypto-ffts": 2096}


def test_real_captures_written_in_pieces_give_their_totals(shared, tmp_path):
    with Service("run", tmp_path, "--window", 0.25) as service:
        service.ready()
        for _ in copy_in_pieces(shared / "data/captures", tmp_path, 7, random.Random(3)):
            time.sleep(0.005)  # so that the service looks in between
        tasks = sum(TASKS.values())
        eventually(lambda: service.metrics().total("device_tasks_total") == tasks, "every task")
        eventually(lambda: service.metrics().total("collectives_total") == 8, "every collective")
        metrics = service.metrics()
    assert metrics.total("records_total", kind="task_end") == tasks
    assert metrics.total("unmatched_records_total") == metrics.total("records_rejected_total") == 0
    waited_for = metrics.by("rank_waited_for_seconds_total", "rank")
    assert max(waited_for, key=waited_for.get) == "6"
