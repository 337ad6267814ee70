import pytest

from stream_svc.model.errors import InputError
from stream_svc.model.job import LayoutHint
from stream_svc.simulator.program import Program
from stream_svc.simulator.spec import Fault, Job
from tests.support.databases import write_databases
from tests.support.exports import by_rank, read, warnings


def test_the_export_reads_back_as_the_job(tmp_path):
    job = Job(tp=2, dp=2, pp=2, steps=3, sharded=True, cards=(4,))
    write_databases(job, tmp_path)
    reading = read(tmp_path)
    ranks = by_rank(reading)
    assert sorted(ranks) == list(range(8)) and not warnings(reading)
    last, program = ranks[7], Program(job, stage=1)
    assert (last.info.device, last.info.layout) == (3, LayoutHint(tp=2, dp=2, pp=2))
    assert last.step_marks["step"].tolist() == [0, 1, 2]
    assert sorted(last.collectives["bytes"]) == sorted([*program.bytes[~program.is_kernel]] * 3)


def test_a_job_that_never_ends_is_refused(tmp_path):
    with pytest.raises(InputError, match="ends"):
        write_databases(Job(faults=(Fault("stall", rank=1),)), tmp_path)
