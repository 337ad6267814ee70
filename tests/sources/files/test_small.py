import pytest

from stream_svc.model.errors import InputError
from stream_svc.sources.files.small import RankTableFile
from tests.support.rank_tables import rank_table


def test_a_rank_table_is_followed_from_before_it_is_written(tmp_path):
    path = tmp_path / "hccl.json"
    table = RankTableFile(str(path), (), may_come_later=True)
    assert table() is None
    for text in ('{"status": "initializing"}', rank_table([8, 4]), rank_table([8])):
        path.write_text(text)
        assert table() == text


def test_a_table_that_is_half_written_or_gone_leaves_the_last_in_use(tmp_path):
    path, text = tmp_path / "hccl.json", rank_table([8])
    path.write_text(text)
    table = RankTableFile(str(path), (), may_come_later=True)
    path.write_text(text[:50])
    assert table() == text
    path.unlink()
    assert table() == text


@pytest.mark.parametrize(("text", "may_come_later"), [(None, False), ("", False), ("nonsense", True)])
def test_a_table_that_cannot_come_right_is_refused_at_the_start(tmp_path, text, may_come_later):
    path = tmp_path / "hccl.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=r"hccl\.json"):
        RankTableFile(str(path), (), may_come_later=may_come_later)
