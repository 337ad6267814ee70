import itertools

import pytest
from msgspec.structs import replace

from stream_svc.kernels.accounts import distinct, fuller
from stream_svc.service.analyze import analyze
from stream_svc.simulator.kernels import write_canary


@pytest.fixture(scope="module")
def accounts(tmp_path_factory):
    canary = write_canary(tmp_path_factory.mktemp("canary"), ["unpaired_flag"])
    return [analyze([path]).report.findings[0] for path in (canary.buffer, canary.record_log, canary.report)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_in_any_order_it_is_one_finding_with_its_source_and_its_first_id(accounts, order):
    known, published = {}, set()
    for account in (accounts[index] for index in order):
        known[account.id] = fuller(known.get(account.id), account)
        [finding] = distinct(known.values(), published)
        published.add(finding.id)
    assert published == {accounts[order[0]].id}
    assert "canary_copy" in finding.summary and "canary.cpp:15" in finding.summary


def test_another_error_at_the_same_address_stays_apart(accounts):
    buffer, record_log, _ = accounts
    other = replace(buffer, evidence=buffer.evidence | {"line": 99})
    assert distinct([other, record_log]) == [other, record_log]
