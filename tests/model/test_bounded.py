from stream_svc.model.bounded import BoundedDict
from stream_svc.model.state import pack_state, unpack_state


def test_every_way_of_adding_displaces_the_oldest():
    evicted = []
    memory = BoundedDict(2, {"a": 1, "b": 2}, on_evict=lambda key, _: evicted.append(key))
    memory["c"] = 3
    memory.setdefault("d", 4)
    memory.update(e=5)
    assert memory.remember([("e", 5), ("f", 6)]) == [6]
    assert (list(memory), evicted) == (["e", "f"], ["a", "b", "c", "d"])


def test_a_renewed_key_is_the_newest_also_when_saved():
    memory = BoundedDict(2, {"a": 1, "b": 2})
    memory.renew("a", 1)
    assert list(unpack_state(pack_state({"memory": memory}))["memory"]) == ["b", "a"]
