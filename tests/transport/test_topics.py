import pytest
from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub

from stream_svc.model.errors import InputError
from stream_svc.transport.topics import JobShare, MessageKind, NodeTopic, Topics, bucket, parse_shard

TOPICS = Topics()
NAMES = st.text(min_size=1, max_size=30) | st.sampled_from(
    ["a/b", "+", "#", "%2F", '训练 "一"', "\0", "\uffff"]
)


@given(NAMES, NAMES)
def test_any_name_is_one_level_and_comes_back(node, job):
    topic = TOPICS.of_job(MessageKind.SUMMARY, node, job)
    assert topic.count("/") == 6 and not set(topic) & set("+#\0\uffff")
    assert TOPICS.parse_node_topic(topic) == NodeTopic(MessageKind.SUMMARY, node, job)


def test_the_layout_is_that_of_the_contract():
    assert TOPICS.of_job(MessageKind.SNAPSHOT, "n-1.a", "team/训练") == (
        f"stream-svc/v1/nodes/n-1.a/{bucket('team/训练')}/team%2F训练/snapshot"
    )
    assert bucket("123456789") == 0xCBF43926 % 256


@pytest.mark.parametrize(
    "rest",
    [f"%6Eode/{bucket('j')}/j/summary", "node/999/j/summary", f"node/{bucket('j')}/j/other", "/offline"],
)
def test_a_second_spelling_a_wrong_bucket_or_an_unknown_kind_is_refused(rest):
    with pytest.raises(InputError):
        TOPICS.parse_node_topic(f"stream-svc/v1/nodes/{rest}")


def serves(share, job):
    topic = TOPICS.of_job(MessageKind.SUMMARY, "node", job)
    return sum(topic_matches_sub(pattern, topic) for pattern in TOPICS.filters(share))


@given(NAMES, st.integers(1, 7))
def test_each_job_falls_to_exactly_one_shard(job, shards):
    assert sum(serves(JobShare((), shard, shards), job) for shard in range(shards)) == 1
    assert sum(serves(JobShare((job, job), shard, shards), job) for shard in range(shards)) == 1
    assert not serves(JobShare((job + "x",)), job)


@pytest.mark.parametrize("text", ["2/2", "0/0", "1", "-1/2", "0/257"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(InputError):
        parse_shard(text)
