from pathlib import Path

import pytest

from stream_svc.model.errors import InputError
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.inbox import OVERHEAD_BYTES, Inbox
from stream_svc.transport.link import Message


def test_a_url_gives_the_address_the_user_and_the_prefix_and_hides_the_password():
    broker = Broker("mqtts://n%401:s%2Fecret@[::1]/site/a", Credentials())
    assert (broker.host, broker.port, broker.username, broker.password()) == ("::1", 8883, "n@1", "s/ecret")
    assert (str(broker), broker.topics.hello) == ("mqtts://[::1]/site/a", "site/a/v1/hello")


@pytest.mark.parametrize(
    "url",
    [
        "http://u:secret@h",
        "mqtt://u:secret@",
        "mqtt://u:secret@h:x",
        "mqtt://u:1/secret@h",
        "h:1883",
        "mqtt://h/+",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError) as refusal:
        Broker(url, Credentials())
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("saved", [b"p w", b"p w\n", b"\xef\xbb\xbfp w\r\n", "p w\r\n".encode("utf-16")])
def test_a_password_file_reads_alike_however_it_was_saved(tmp_path, saved):
    (tmp_path / "password").write_bytes(saved)
    assert Broker("mqtt://h", Credentials(password_file=tmp_path / "password")).password() == "p w"


def test_certificates_are_checked_at_the_start():
    with pytest.raises(InputError, match="use mqtts://"):
        Broker("mqtt://h", Credentials(ca_file=Path(__file__)))
    with pytest.raises(InputError, match=r"test_broker\.py: not a readable PEM"):
        Broker("mqtts://h", Credentials(ca_file=Path(__file__)))


def test_a_full_inbox_drops_the_oldest():
    inbox = Inbox(2 * (OVERHEAD_BYTES + 1))
    for topic in "abc":
        inbox.put(Message(topic, b"", retained=False))
    assert ([message.topic for message in inbox.drain()], inbox.take_dropped(), inbox.bytes) == (
        ["b", "c"],
        1,
        0,
    )
