import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stream_svc.formats.capture import control, streams, task_log
from stream_svc.formats.capture.framing import Framer
from stream_svc.model.errors import InputError

WORD = st.integers(0, 0xFFFF)


def plain_ids(stream, task, sqe_type, expanded):
    if expanded:
        swapped = stream & 0x8000 and sqe_type not in (3, 4)
        return (task & 0x7FFF, (task & 0x8000) + (stream & 0x7FFF)) if swapped else (stream & 0x7FFF, task)
    if stream & 0x1000:
        return stream & 0x7FF, (stream & 0xE000) + (task & 0x1FFF)
    if stream & 0x2000:
        return task & 0x7FF, (task & 0xF000) + (stream & 0x0FFF)
    return stream & 0x7FF, task


@given(st.lists(st.tuples(WORD, WORD, st.integers(0, 8)), min_size=1), st.booleans())
def test_v4_ids_in_every_mode(words, expanded):
    ids = task_log.v4_ids(*np.array(words, np.uint16).T, expanded=expanded)
    assert [divmod(each, 1 << 16) for each in ids.tolist()] == [plain_ids(*each, expanded) for each in words]


def cut_up(data, piece):
    framer = Framer(streams.framing(streams.TASK_LOG, v6=True))
    cuts = [framer.cut(data[at : at + piece]) for at in range(0, len(data), piece)]
    cuts.append(framer.cut(b"", last=True))
    return [int(record[4]) for records, valid, _ in cuts for record in records[valid]], sum(
        cut[2] for cut in cuts
    )


@pytest.mark.parametrize("piece", [1, 7, 32, 1000])
@pytest.mark.parametrize("front", [0, 1, 13, 31])
def test_records_are_found_after_a_cut_front_however_the_bytes_come(piece, front):
    data = b"".join(struct.pack("<HHI24x", 0, 0x6BD3, number) for number in range(10))
    assert cut_up(data[front:-5], piece) == (list(range(bool(front), 9)), -front % 32 + 27)


def test_slice_names():
    assert streams.parse_slice_name("stars_soc.data.12.slice_10") == (streams.TASK_LOG, 10)
    assert streams.parse_slice_name("unaging.additional.hash_dic.slice_0") == (streams.DICTIONARY, 0)
    assert streams.parse_slice_name("stars_soc.data.0.slice_0.done") is None


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"{", b'{"platform_version": []}', b'{"platform_version": 1e999}', b"\xff\xfe\x00"]
)
def test_a_bad_info_file_is_refused(data):
    with pytest.raises(InputError):
        control.parse_info(data)


@pytest.mark.parametrize("mhz", [0, -1, float("nan"), float("inf")])
def test_a_clock_must_run(mhz):
    with pytest.raises(InputError):
        control.Clock(mhz=mhz, tick=0, unix_ns=0)
