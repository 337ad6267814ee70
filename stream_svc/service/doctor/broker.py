"""A check of the broker, by the connection that the services make. Running services do not notice it."""

import asyncio
import re

import aiomqtt

from stream_svc.model.errors import InputError
from stream_svc.service.doctor.local import Check
from stream_svc.transport.broker import Broker, Credentials
from stream_svc.transport.link import BrokerAnswer, BrokerLink, Connection

TIMEOUT_S = 8.0

# By the words of the error, since the client library wraps them all in one type. The first match counts.
_REMEDIES = {
    "not authorized|user name or password": (
        "Check --username and --password-file or STREAM_SVC_PASSWORD. The user is by default the node's name."
    ),
    "certificate verify failed": (
        "Give --ca-file the authority that signed the broker's certificate, and use a name that it lists."
    ),
    "unsupported protocol": "Use a broker that speaks MQTT 5, such as Mosquitto 2.",
    "connection refused": (
        "Start the broker, or correct the host and port. Without a `listener` line, Mosquitto serves only "
        "its own machine."
    ),
    "name or service|name resolution|nodename|no address": "Correct the host name, or this machine's DNS.",
    "ssl|closed|reset|unspecified": (
        "Use mqtts:// for a TLS port and mqtt:// for a plain one. If the broker asks for a client "
        "certificate, give --cert-file."
    ),
    "subscription": "Let this user read that topic in the broker's ACL.",
    "": "Check the host and port, the route to them, and any firewall between.",
}


class _SingleTry(BrokerLink):
    async def publish(self, topic: str | None) -> BrokerAnswer | None:
        outcome = None

        async def use(connection: Connection) -> None:
            nonlocal outcome
            outcome = await connection.send(topic, b"") if topic else None

        async with asyncio.timeout(TIMEOUT_S):
            await self._connect_and(use)
        return outcome


def check_broker(url: str, credentials: Credentials, node: str, *, is_source: bool = False) -> Check:
    try:
        broker = Broker(url, credentials)
    except InputError as error:
        return Check("failed", "broker", str(error), "Correct the URL, or the file that is named.")
    topics = broker.topics
    # Beside the node's own topics, so that the same line of an ACL covers it. Nobody subscribes to it.
    own_topic = topics.offline(node).rpartition("/")[0] + "/doctor"
    link = _SingleTry(
        broker,
        filters=[topics.records(broker.node) if is_source else topics.hello],
        on_message=lambda _message: None,
        max_backoff_s=0,
        username=node,
    )
    try:
        outcome = asyncio.run(link.publish(None if is_source else own_topic))
    except (aiomqtt.MqttError, OSError, ValueError) as error:
        cause = str(error) or f"no answer in {TIMEOUT_S:.0f} s"
        remedy = next(remedy for words, remedy in _REMEDIES.items() if re.search(words, cause, re.IGNORECASE))
        return Check("failed", "broker", f"no connection to {broker}: {cause}", remedy)
    if outcome is BrokerAnswer.REFUSED:
        remedy = (
            f"Sign in as {node}, or change --node, or let this user write there in the broker's ACL. "
            "For an aggregator, check with --username aggregator."
        )
        return Check("failed", "broker", f"{broker} refuses messages on {own_topic}", remedy)
    return Check("ok", "broker", f"{broker} " + ("is connected" if is_source else f"lets {node} publish"))
