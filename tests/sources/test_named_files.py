import pytest

from stream_svc.sources.kinds import KINDS
from stream_svc.sources.reader import ReadOptions
from stream_svc.sources.watcher import Watcher
from tests.support.lines import jsonl, step_events
from tests.support.needs import eventually


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("jsonl", lambda rank: jsonl(step_events(rank, 0))),
        ("csv", lambda rank: f"Step,Computing,Communication(Not Overlapped),Free\n1,{rank + 5},2,3\n"),
    ],
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_named_file_is_read_though_it_comes_after_its_sibling(tmp_path, suffix, text, order):
    paths = [tmp_path / f"rank{rank}.{suffix}" for rank in (0, 1)]
    watcher, ranks = Watcher(paths, KINDS, ReadOptions(), live=True), []

    def seen():
        ranks.extend(each.info.rank for update in watcher.round() for each in update.result.activities)
        return ranks

    for rank in order:
        paths[rank].write_text(text(rank))
        eventually(lambda rank=rank: rank in seen(), f"rank {rank}")
    assert tuple(ranks) == order
