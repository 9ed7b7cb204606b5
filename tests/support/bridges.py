"""The walkthroughs of docs/guide/signals.md as processes, and plain MQTT clients."""

import json
import os
import shlex
import subprocess
import threading
from contextlib import ExitStack, contextmanager

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from support.daemons import GOTL, PATIENCE_S, wait_for
from support.manual import code_blocks


class Process:
    def __init__(self, command, log_file, **popen):
        self.log_file, self._command, self._popen = log_file, [*map(str, command)], popen
        self.start()

    def start(self):
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(self._command, stderr=log, **self._popen)

    def logged(self, event, text=""):
        assert self.process.poll() is None, self.log_file.read_text()
        lines = self.log_file.read_text().split("\n")[:-1]
        return [
            line
            for line in lines
            if line.startswith("{") and json.loads(line)["event"] == event and text in line
        ]

    def close(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def walkthrough(kind, rig, changes, prefix=()):
    """Yields the page's four processes, by the order of its commands."""
    [script] = [each for each in code_blocks("guide/signals.md", "sh") if f"bridge {kind} --socket" in each]
    for old, new in ({"udp://0.0.0.0:7600": rig.link, "udp://HUB:7600": rig.link} | changes).items():
        assert old in script
        script = script.replace(old, new)
    keygen, *others = script.splitlines()
    assert len(others) <= 4
    subprocess.run([*GOTL, *keygen.split()[1:]], cwd=rig.folder, check=True, capture_output=True)
    with ExitStack() as stack:
        processes = []
        for number, line in enumerate(others):
            words = shlex.split(line.removesuffix(" &"))
            command = [*GOTL, *words[1:]] if words[0] == "gotl" else [*prefix, "env", *words]
            processes.append(Process(command, rig.folder / f"{number}.log", cwd=rig.folder, env=os.environ))
            stack.callback(lambda process=processes[-1]: print(process.log_file.read_text()))
            stack.callback(processes[-1].close)
        yield processes


class Peer:
    """A client of a broker that keeps every message."""

    def __init__(self, broker, topics="#", port=None):
        self.messages = []
        subscribed = threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5)
        client.on_message = lambda _, __, message: self.messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", port or broker.port)
        client.subscribe(topics, 1)
        client.loop_start()
        assert subscribed.wait(PATIENCE_S)

    def publish(self, topic, payload, retain=False):
        self._client.publish(topic, payload, 1, retain).wait_for_publish(PATIENCE_S)

    def got(self, topic):
        return [message.payload for message in self.messages if message.topic == topic]

    def wait(self, topic, payload):
        wait_for(lambda: self.got(topic)[-1:] == [payload])

    def reach(self, other, topic, far_topic=None):
        """Publish until the other peer hears it. Whatever was published before has had its turn by then."""
        before, count = len(other.got(far_topic or topic)), iter(range(10**6))
        wait_for(
            lambda: self.publish(topic, f"{id(self)}.{next(count)}") or other.got(far_topic or topic)[before:]
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()
