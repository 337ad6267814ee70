import contextlib
import sqlite3

import pytest

from stream_svc.model.errors import InputError
from stream_svc.state.parts import LOST
from stream_svc.state.store import DATABASE, FORMAT_VERSION, MAX_SET_ASIDE, Store
from stream_svc.transport.outbox import OVERHEAD_BYTES, Outbox


@contextlib.contextmanager
def opened(folder, owner="run"):
    with contextlib.closing(Store(folder, owner)) as store:
        yield store


def test_values_outlive_the_process(tmp_path):
    with opened(tmp_path / "new/state") as store:
        assert store.commit({"a": b"1", "b": b"2", "空": b""}) and store.commit({"a": None})
    with opened(tmp_path / "new/state") as store:
        assert store.read("") == {"owner": b"run", "b": b"2", "空": b""}


def test_a_large_value_is_replaced_whole_or_not_at_all(tmp_path):
    first, second = (bytes(range(start, start + 200)) * 10_000 for start in (0, 1))
    with opened(tmp_path) as store:
        assert store.commit({"a": first})
        store._db.execute("PRAGMA max_page_count = 1")
        assert not store.commit({"a": second * 2}) and store.get("a") == first
        store._db.execute("PRAGMA max_page_count = 10000")
        assert store.commit({"b": second})
    with opened(tmp_path) as store:
        assert (store.get("a"), store.get("b")) == (second * 2, second)


def test_a_second_process_and_another_service_are_refused(tmp_path):
    with opened(tmp_path), pytest.raises(InputError, match="another stream-svc is using it"):
        Store(tmp_path, "run")
    with pytest.raises(InputError, match="holds the state of `run`"), opened(tmp_path, "aggregate"):
        pass


def test_the_state_of_a_later_release_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / DATABASE)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (tmp_path / DATABASE).read_bytes()
    with pytest.raises(InputError, match=f"version {FORMAT_VERSION + 1}"), opened(tmp_path):
        pass
    assert (tmp_path / DATABASE).read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"junk" * 2000, lambda data: data[:5000]],
    ids=["overwritten", "cut"],
)
def test_damaged_state_is_set_aside_with_a_message(tmp_path, caplog, damage):
    for _ in range(MAX_SET_ASIDE + 1):
        with opened(tmp_path) as store:
            assert store.get("a") is None
            store.commit({"a": b"precious"})
        (tmp_path / DATABASE).write_bytes(damage((tmp_path / DATABASE).read_bytes()))
    with opened(tmp_path) as store:
        assert store.load_failures == 1
        assert len(list(tmp_path.glob(f"damaged-*/{DATABASE}"))) == MAX_SET_ASIDE
    assert "set aside" in caplog.text


@pytest.mark.parametrize("text", [b"precious", b"the owner", b"0001/a", b"first message"])
def test_one_wrong_byte_costs_one_value(tmp_path, text):
    with opened(tmp_path, "the owner") as store:
        Outbox(store, 1 << 20).commit({"a": b"precious"}, [("a", b"first message"), ("b", b"second")])
    data = (tmp_path / DATABASE).read_bytes()
    (tmp_path / DATABASE).write_bytes(data.replace(text, b"\xff" + text[1:]))
    with opened(tmp_path, "the owner") as store:
        outbox = Outbox(store, 1 << 20)
        assert ("b", b"second") in payloads(outbox)
        assert store.get("a").startswith(LOST if text == b"precious" else b"precious")
        assert outbox.shed["damaged"] == (text in (b"0001/a", b"first message"))


def test_unsent_messages_are_rescued_from_a_database_that_is_set_aside(tmp_path):
    with opened(tmp_path) as store:
        outbox = Outbox(store, 1 << 20)
        outbox.commit({}, [("a", b"before")])
        outbox.commit({"large": b"large value " * 8000}, [("b", b"after")])
    data = bytearray((tmp_path / DATABASE).read_bytes())
    place = len(data) - 2 * int.from_bytes(data[16:18])  # the header has the size of a page
    data[place : place + 4] = b"\x7f" * 4  # the link to the large value's last page
    (tmp_path / DATABASE).write_bytes(data)
    with opened(tmp_path) as store:
        assert (store.load_failures, store.get("large")) == (1, None)
        assert payloads(Outbox(store, 1 << 20)) == [("a", b"before"), ("b", b"after")]


def payloads(outbox):
    return [(entry.job, outbox.payload(entry)) for entry in outbox.waiting()]


def test_a_message_is_not_offered_until_it_is_stored_with_its_state(tmp_path):
    with opened(tmp_path) as store:
        outbox = Outbox(store, 1 << 20)
        store._db.execute("PRAGMA max_page_count = 4")  # SQLite's own "disk is full"
        assert not outbox.commit({"offset": b"9"}, [("job", bytes(100_000))])
        assert (store.failing, store.get("offset"), payloads(outbox)) == (True, None, [])
        store._db.execute("PRAGMA max_page_count = 1000")
        assert outbox.commit({})
        assert (store.failing, store.get("offset"), payloads(outbox)) == (
            False,
            b"9",
            [("job", bytes(100_000))],
        )


def test_a_full_outbox_sheds_the_oldest_and_the_rest_survives_a_restart(tmp_path, caplog):
    with opened(tmp_path) as store:
        outbox = Outbox(store, 3 * (OVERHEAD_BYTES + 2))
        for number in range(10, 30):
            outbox.commit({}, [("a/b", b"%d" % number)])
        outbox.delivered(outbox.waiting()[0])
        outbox.commit({})
    assert outbox.shed == {"outbox_full": 17} and caplog.text.count("the outbox is full") == 1
    with opened(tmp_path) as store:
        outbox = Outbox(store, 1 << 20)
        outbox.commit({}, [("c", b"30")])
        assert payloads(outbox) == [("a/b", b"28"), ("a/b", b"29"), ("c", b"30")]
