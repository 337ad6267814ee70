"""A real Mosquitto on a free loopback port."""

import getpass
import queue
import socket
import subprocess
from pathlib import Path

import paho.mqtt.client as paho

from tests.support.needs import eventually, free_port, program


class Mosquitto:
    """`with Mosquitto(folder) as broker:`. `settings` are lines of its configuration, after the listener."""

    def __init__(self, folder, settings="allow_anonymous true", scheme="mqtt"):
        self._program = program("mosquitto", "mosquitto")
        self.port = free_port()
        self.url = f"{scheme}://127.0.0.1:{self.port}"
        self.process = None
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._log = folder / "mosquitto.log"
        self.config = folder / "mosquitto.conf"
        # Started as root it would change user, and then could not read the test's files.
        self.config.write_text(f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{settings}\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen([self._program, "-c", self.config], stdout=log, stderr=log)
        eventually(self._accepts, "Mosquitto to listen")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _accepts(self):
        assert self.process.poll() is None, self.log
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True


class Client:
    """A plain MQTT client, as another producer or a listener would be."""

    def __init__(self, broker, username=None, password=None):
        self.messages = []
        self._answers = queue.SimpleQueue()
        self._client = paho.Client(paho.CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5)
        self._client.username_pw_set(username, password)
        self._client.on_message = lambda _client, _data, message: self.messages.append(message)
        self._client.on_publish = lambda _client, _data, _mid, reason, _: self._answers.put(reason)
        self._client.on_subscribe = lambda _client, _data, _mid, reasons, _: self._answers.put(reasons[0])
        self._client.connect("127.0.0.1", broker.port)
        self._client.loop_start()

    def __enter__(self):
        eventually(self._client.is_connected, "a connection to Mosquitto")
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def publish(self, topic, payload, retain=False):
        """The broker's answer, such as `Success` or `Not authorized`."""
        self._client.publish(topic, payload, qos=1, retain=retain)
        return str(self._answers.get(timeout=60))

    def subscribe(self, topic):
        self._client.subscribe(topic, qos=1)
        self._answers.get(timeout=60)
