"""A real Mosquitto, a real trainer, and daemons that are set up to use them."""

import asyncio
import json
import random
import threading
import time
from contextlib import contextmanager

import aiomqtt

from gotl_models.fleet.control import ask_trainer
from gotl_models.fleet.registry import trainer_key
from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.demo.fleet import constant_model
from support.daemons import PATIENCE_S, Daemon, Rig, run_gotl, wait_for
from support.programs import need


def toml(**values):
    return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in values.items())


class Fleet(Rig):
    def __init__(self, settings="allow_anonymous true"):
        need("mosquitto", "apt install mosquitto")
        super().__init__()
        self.broker = Mosquitto(self.folder, settings).start()
        self.state = self.folder / "trainer"
        self.state.mkdir()
        self.key = trainer_key(self.state)
        self.socket = self.folder / "trainer.sock"

    def __exit__(self, *_):
        self.broker.kill()
        super().__exit__()

    def trainer(self, wait=True, **settings):
        config = self.folder / "trainer.toml"
        usual = {"broker": self.broker.url, "state_dir": self.state, "probation_samples": 500}
        config.write_text(toml(**usual | settings))
        self.daemons.append(Daemon(["trainer", "--config", config, "--socket", self.socket], self.socket))
        return self.daemons[-1].ready() if wait else self.daemons[-1]

    def config(self, gateway="gw", policy=None, **settings):
        """The options that join a daemon to this fleet."""
        path = self.folder / f"{gateway}{len(self.daemons)}.toml"
        usual = {
            "broker": self.broker.url,
            "trainer_key_file": self.state / "trainer.pub",
            "gateway": gateway,
        }
        usual |= {"state_dir": self.folder / gateway, "batch_s": 0.1}
        path.write_text((toml(policy=policy) if policy else "") + "[fleet]\n" + toml(**usual | settings))
        return "--config", path

    def model_file(self, name, admit=True, hidden=1):
        path = self.folder / f"{name}.onnx"
        path.write_bytes(constant_model(name, admit, hidden))
        return path

    def model(self, *words):
        return run_gotl("model", *words, "--socket", self.socket)

    def view(self):
        return ask_trainer(self.socket, "list")

    def seen(self, name):
        daemons = [daemon for site in self.view()["sites"] for daemon in site["daemons"]]
        return next((daemon for daemon in daemons if daemon["name"] == name), {})

    def wait_sampling(self, *names):
        wait_for(lambda: all(self.seen(name).get("sampling") for name in names))

    def publish(self, *messages, retain=False, **login):
        """Each message is a topic and a payload."""

        async def send():
            async with aiomqtt.Client("127.0.0.1", self.broker.port, timeout=PATIENCE_S, **login) as client:
                for topic, payload in messages:
                    await client.publish(topic, payload, qos=1, retain=retain)

        asyncio.run(send())


@contextmanager
def plants(*sensors, **fields):
    """Feed each sensor from an unstable plant that an admitted sample sets right. It outlasts restarts."""
    done = threading.Event()

    def run(sensor):
        rng, x, app = random.Random(0), 0.0, None
        while not done.wait(0.001):
            try:
                app = app or sensor.app()
                x = (0.0 if app.ask({"x": x, **fields})["admitted"] else 1.2 * x) + rng.gauss()
            except (OSError, ValueError):
                app = None
                time.sleep(0.05)

    threads = [threading.Thread(target=run, args=(sensor,)) for sensor in sensors]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
