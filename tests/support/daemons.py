"""Real daemon processes, and plain apps for their sockets.

with Rig() as rig:
    receiver, sensor = rig.pair("--policy", "all")
    controller = receiver.app()
    sensor.app().ask({"x": 1.5})
    assert controller.sample()["x"] == [1.5]
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gotl.client.status import connect, fetch_status
from gotl_models.lab.process import free_port
from gotl_protocol.wire.keys import SECRET_BYTES, format_key

PATIENCE_S = 30.0
GOTL = [sys.executable, "-m", "gotl"]


def wait_for(condition, timeout_s=PATIENCE_S):
    """Return the first true result of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"not true after {timeout_s} s: {condition}"
        time.sleep(0.01)
    return result


def now_ms():
    return time.monotonic() * 1000


def scrape(port):
    """Every series that a daemon's metrics have."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_S) as answer:
        families = text_string_to_metric_families(answer.read().decode())
        return [series for family in families for series in family.samples]


def run_gotl(*words, under=(), timeout=2 * PATIENCE_S, **options):
    command = [*under, *GOTL, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


class App:
    """A connection that speaks JSON lines, as a program in any language would."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        connect(self.socket, path, PATIENCE_S)
        self._lines = self.socket.makefile("rb")

    def write(self, line):
        self.socket.sendall((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n")

    def read(self):
        return json.loads(self._lines.readline())

    def ask(self, line):
        self.write(line)
        return self.read()

    def until(self, **fields):
        """Every line up to and including the first that has these fields."""
        lines = [self.read()]
        while any(lines[-1].get(name) != value for name, value in fields.items()):
            lines.append(self.read())
        return lines

    def sample(self):
        while "age_ms" not in (line := self.read()):
            pass
        return line

    def answer(self, line):
        """The reply to a sample, on a connection that gets other lines too."""
        self.write(line)
        while not ("admitted" in (reply := self.read()) or "error" in reply):
            pass
        return reply

    def close(self):
        self._lines.close()
        self.socket.close()


class Daemon:
    def __init__(self, words, path, under=(), **popen):
        self.socket = path
        self.log_file = path.with_suffix(".log")
        self._command = [*under, *GOTL, *map(str, words)]
        self._popen = popen
        self._apps = []
        self.start(wait=False)

    def start(self, wait=True):
        """Also starts it again, with the same options, after `stop` or `kill`."""
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(self._command, **{"stderr": log, **self._popen})
        return self.ready() if wait else self

    def ready(self):
        def listening():
            assert self.process.poll() is None, self.log_file.read_text()
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(self.socket)) == 0

        wait_for(listening)
        return self

    def app(self):
        self._apps.append(App(self.socket))
        return self._apps[-1]

    def subscriber(self, *loops, **fields):
        """An app whose subscription is in place. Its `greeting` is what came at once."""
        app = self.app()
        app.write({"subscribe": loops, "status": True, **fields})
        app.greeting = app.until(version=1)[:-1]
        return app

    def status(self):
        return fetch_status(self.socket, PATIENCE_S)

    def loop(self, loop=1):
        """The loop's part of the status; empty if the daemon does not know it."""
        return next((each for each in self.status()["loops"] if each["loop"] == loop), {})

    def wait_state(self, state, loop=1):
        wait_for(lambda: self.loop(loop).get("state") == state)
        return self

    def wait_up(self):
        """For a sensor's session, which needs no loop."""
        wait_for(lambda: self.status()["state"] == "up")
        return self

    def events(self, name=None):
        lines = self.log_file.read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    def wait_event(self, name, count=1):
        return wait_for(lambda: self.events(name)[count - 1 :])[0]

    def reload(self):
        """Send SIGHUP and return the event that tells how it went."""

        def outcomes():
            return [event for event in self.events() if event["event"] in ("reloaded", "reload_failed")]

        before = len(outcomes())
        self.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: outcomes()[before:])[0]

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        for app in self._apps:
            app.close()


class Rig:
    """A folder with a short path, a key and a UDP port. On exit it ends its daemons, and fails if one hit a bug.

    An option that is given again among `words` overrides the rig's own.
    """

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gotl-"))
        self.key_file = self.new_key("key")
        self.link = f"udp://127.0.0.1:{free_port()}"
        self.daemons = []

    def new_key(self, name):
        path = self.folder / name
        path.touch(0o600)
        path.write_text(format_key(os.urandom(SECRET_BYTES)))
        return path

    def start(self, role, *words, wait=True, **popen):
        """A daemon with a socket and no other option of the rig's."""
        path = self.folder / f"{role}{len(self.daemons)}.sock"
        self.daemons.append(Daemon([role, "--socket", path, *words], path, **popen))
        return self.daemons[-1].ready() if wait else self.daemons[-1]

    def receiver(self, *words, **options):
        return self.start("receiver", "--link", self.link, "--key-file", self.key_file, *words, **options)

    def sensor(self, *words, loop=1, **options):
        own = ("--loop", loop, "--link", self.link, "--key-file", self.key_file)
        return self.start("sensor", *own, *words, **options)

    def gateway(self, name, *words, **options):
        """A sensor with a name and no numbered loop."""
        own = ("--name", name, "--link", self.link, "--key-file", self.key_file)
        return self.start("sensor", *own, *words, **options)

    def pair(self, *sensor_words):
        """A receiver and the sensor of loop 1, with their session up."""
        receiver, sensor = self.receiver(wait=False), self.sensor(*sensor_words, wait=False)
        return receiver.ready(), sensor.ready().wait_state("up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self.daemons:
            daemon.close()
        faults = [event for daemon in self.daemons for event in daemon.events("internal_error")]
        shutil.rmtree(self.folder)
        assert not faults
