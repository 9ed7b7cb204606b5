"""`gotl demo fleet`: a changed network, retraining, a rollout and a rollback, on real processes.

Each step waits for the daemons or the trainer to say that it has happened, and fails if they do not.
"""

import math
import secrets
import signal
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import orjson

from gotl.client import DaemonError
from gotl.plants.spec import load_plant
from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.demo.apps import Apps
from gotl_models.lab.rig import LabRig
from gotl_models.mlp import Layer, Mlp, to_onnx
from gotl_models.network.spec import load_radio
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.policies.card import ModelCard
from gotl_protocol.policies.observation.extended import EXTENDED_INPUTS

START_POLICY = "paper-lqg"
_LOOPS = range(4, 7)  # START_POLICY copes with fewer, and more collapse it
_ADDED_LOSS, _ADDED_DELAY_MS = 0.1, 10
_LIMIT = 80.0
_LOST = 100 * _LIMIT  # left alone, the plant gets there in half a second
_LEAST_GAIN = 1.15
_STRETCH_STEPS = 200
_LOOK_S = 0.25
_PATIENCE_S = 90.0
_TRAINING_PATIENCE_S = 900.0  # the first run compiles the simulator
_SETTLE_S = 2.0
# A deployment checks each minute, trains for minutes and tries a model for 3,000 samples.
_TRAINER = 'network = "testbed"\ncheck_s = 1\neffort = 0.03\nprobation_samples = 600\n'
_CANARY = 1

T = TypeVar("T")


def run(as_json: bool, seconds: float | None, loops: int | None) -> None:
    """`seconds` is how long the retrained fleet is measured."""
    loops = loops or 5
    if loops not in _LOOPS:
        raise UsageError(f"`gotl demo fleet` takes {_LOOPS[0]} to {_LOOPS[-1]} loops, not {loops}")
    if seconds is not None and seconds < 5:
        raise UsageError("`gotl demo fleet` needs --seconds 5 or more to measure the new model")
    seed = secrets.randbits(31)
    with LabRig() as rig, Mosquitto(rig.folder) as broker:
        _start(rig, broker.url, loops, seed)
        jitter_ms = load_radio("testbed").tick_jitter_ms
        try:
            with Apps(rig, [load_plant("lqg")] * loops, jitter_ms, seed, report_u=True) as apps:
                story = _Story(rig, apps, as_json)
                story.retrain(seconds or 8.0)
                story.survive_harm()
        except DaemonError:
            rig.check()  # the daemon's own last words say more
            raise
    if as_json:
        print(orjson.dumps({"started_from": START_POLICY, "loops": loops, **story.facts}).decode())


def constant_model(name: str, admit: bool, hidden: int = 1) -> bytes:
    """A valid model that gives one answer whatever it sees, and never says that it is out of its range."""
    first = Layer(np.zeros((hidden, EXTENDED_INPUTS), np.float32), np.zeros(hidden, np.float32))
    last = Layer(np.zeros((3, hidden), np.float32), np.array([0, 1 if admit else -1, -2], np.float32))
    card = ModelCard(name=name, observation="extended", trained_range=1e30, method="constant")
    return to_onnx(Mlp((first, last)), card)


def _start(rig: LabRig, broker: str, loops: int, seed: int) -> None:
    folder = rig.folder
    (folder / "harmful.onnx").write_bytes(constant_model("harmful", admit=False))
    (folder / "network.toml").write_text('base = "testbed"\n')
    (folder / "trainer.toml").write_text(
        f'broker = "{broker}"\nstate_dir = "trainer"\ncanaries = ["demo/sensor-{_CANARY}"]\n{_TRAINER}'
    )
    (folder / "daemon.toml").write_text(
        f'[fleet]\nbroker = "{broker}"\ntrainer_key_file = "trainer/trainer.pub"\n'
        'gateway = "demo"\nstate_dir = "gateway"\nbatch_s = 0.5\n'
    )
    rig.start("trainer", "trainer", "--config", folder / "trainer.toml")
    rig.radio(folder / "network.toml", loops, "--seed", seed)
    rig.wait_for((folder / "trainer/trainer.pub").exists, "the trainer to start")
    config = "--config", folder / "daemon.toml"
    rig.receiver(*config)
    for loop in range(1, loops + 1):
        rig.sensor(loop, *config, "--policy", START_POLICY, f"--limits=-{_LIMIT}:{_LIMIT}")
    rig.wait_until_up()


@dataclass
class _Story:
    rig: LabRig
    apps: Apps
    as_json: bool
    now_s: float = 0.0
    facts: dict[str, Any] = field(default_factory=lambda: {"retries": 0})

    def retrain(self, measure_s: float) -> None:
        count = len(self.apps.loops)
        self._say(
            f"{count} unstable loops share an emulated radio. All run {START_POLICY}, the paper's model."
        )
        checked = self._trainer_says("network_checked")
        self.facts["mse_at_start"] = mse = self._mse([0] * count)
        self._say(f"MSE {mse:.1f}. The trainer's network is {_off_by(checked)}.")
        if not checked["matches"]:
            self._say("That is already a poor match: on a busy machine the emulated radio runs late.")

        changed = f'base = "testbed"\nloss = {_ADDED_LOSS}\ndelay_ms = {_ADDED_DELAY_MS}\n'
        (self.rig.folder / "network.toml").write_text(changed)
        self.rig.processes["radio"].send_signal(signal.SIGHUP)
        changed_at = self._steps()
        self._say(
            f"The network changes: frames take {_ADDED_DELAY_MS} ms longer, and {_ADDED_LOSS:.0%} more are lost."
        )
        noticed = self._trainer_says("network_changed")
        if all(noticed[error] <= checked[error] for error in ("delivery", "delay", "round_trip")):
            raise GotlError("the trainer refitted, but not for the change; the machine may be too busy")
        # Before the training, whose load on this machine would count as the network's.
        before = self._mse(changed_at)
        self._say(f"MSE {before:.1f} since the change.")
        self._say(f"The trainer notices: its network is now {_off_by(noticed)}. It refits.")
        fitted = self._trainer_says("network_refitted", _TRAINING_PATIENCE_S)
        self._say(
            f"The new fit is off by {fitted['delivery']:.0%} in delivery. It tunes the default model to that."
        )
        offered = self._trainer_says("model_offered", _TRAINING_PATIENCE_S)
        self._say(
            f"Version 1 is {offered['gain']:.2f} times better in paired simulation. "
            f"An operator promotes it, and it goes to the canary, loop {_CANARY}."
        )
        self._promote(offered["version"])
        self._until(lambda: self._all_logged("model_kept", [_CANARY]), "the canary's probation")
        self._say("The canary has passed its probation. The fleet follows.")
        self._until(lambda: self._all_logged("model_on_probation"), "every sensor to take the model")
        taken_at, end_s = self._steps(), self.now_s + measure_s
        self._until(
            lambda: self.now_s >= end_s and self._all_logged("model_kept"),
            "the probations",
            measure_s + _PATIENCE_S,
        )
        # A few seconds of an unstable plant can be unlucky. A model that is no better stays so.
        end_s = self.now_s + _PATIENCE_S
        self._until(
            lambda: self._mse(taken_at) * _LEAST_GAIN <= before or self.now_s >= end_s, "the MSE", math.inf
        )
        after = self._mse(taken_at)
        models = [self.rig.status(app.loop)["model"] for app in self.apps.loops]
        self.facts |= {
            "simulated_gain": offered["gain"],
            "mse_before": before,
            "mse_after": after,
            "models": models,
        }
        self._say(f"All run {models[0]}. MSE {after:.1f}, down from {before:.1f}.")
        if after * _LEAST_GAIN > before:
            raise GotlError(f"the new model's MSE of {after:.1f} is not clearly below {before:.1f}")

    def survive_harm(self) -> None:
        rig, canary = self.rig, self.apps.loops[_CANARY - 1]
        good = rig.status(_CANARY)
        self._say("An operator promotes a harmful model, one that never sends.")
        self._promote(rig.folder / "harmful.onnx")
        self._until(
            lambda: self._logged(f"sensor{_CANARY}", "model_on_probation")[1:], "the canary to take it"
        )
        guarded, taken_at, taken_s = _guarded(rig.status(_CANARY)), len(canary.squared_errors), self.now_s
        back = self._until(
            lambda: self._logged(f"sensor{_CANARY}", "model_rolled_back"), "the canary to go back"
        )
        harm = {
            "seconds": self.now_s - taken_s,
            "guard_admitted": _guarded(rig.status(_CANARY)) - guarded,
            "peak": math.sqrt(max(canary.squared_errors[taken_at - 1 :])),
        }
        self._say(
            f"The guard sent {harm['guard_admitted']} samples in its place, and the plant's state stayed within "
            f"{harm['peak']:.0f}. After {harm['seconds']:.1f} s it went back by itself ({back[0]['reason']})."
        )
        self._until(lambda: self._logged("trainer", "rolled_back"), "the trainer to withdraw it")
        back_at, end_s = len(canary.squared_errors), self.now_s + _SETTLE_S
        self._until(lambda: self.now_s >= end_s, "the plant to settle")
        harm["typical_error_after"] = typical = math.sqrt(statistics.median(canary.squared_errors[back_at:]))
        if not harm["guard_admitted"] or harm["peak"] > _LOST or typical > _LIMIT:
            raise GotlError("the guard did not keep the canary's plant alive")
        spread = [
            app.loop for app in self.apps.loops if self._logged(f"sensor{app.loop}", "model_on_probation")[1:]
        ]
        if spread != [_CANARY] or any(
            rig.status(app.loop)["model"] != good["model"] for app in self.apps.loops
        ):
            raise GotlError("the harmful model went beyond the canary, or is still in use")
        self.facts |= {"harmful": harm, "seconds": self.now_s, "paused_s": self.apps.paused_ms / 1000}
        self._say(f"The trainer has withdrawn it. No other loop got it, and all run {good['model']}.")

    def _until(self, condition: Callable[[], T], what: str, patience_s: float = _PATIENCE_S) -> T:
        """Keep the plants running until `condition` gives something true."""
        end_s = self.now_s + patience_s
        while not (result := condition()):
            self.rig.check()
            if self.now_s > end_s:
                raise GotlError(f"waited {patience_s:.0f} s for {what}")
            self.now_s += _LOOK_S
            self.apps.run_until(self.now_s)
        return result

    def _trainer_says(self, event: str, patience_s: float = _PATIENCE_S) -> dict[str, Any]:
        def endings() -> list[dict[str, Any]]:
            lines = self._logged("trainer", event, "learning_failed", "model_discarded")
            for line in [line for line in lines if line.get("tries_again")][self.facts["retries"] :]:
                self.facts["retries"] += 1
                self._say(f"{line['verdict']} The trainer tries again on longer traces.")
            return [line for line in lines if not line.get("tries_again")]

        first, *_ = self._until(endings, f"the trainer's {event}", patience_s)
        if first["event"] != event:
            raise GotlError(f"the trainer made no better model: {first.get('error') or first}")
        return first

    def _promote(self, model: object) -> None:
        rig = self.rig
        process = rig.start("promote", "model", "promote", model, "--socket", rig.folder / "trainer/socket")
        del rig.processes["promote"]  # it ends by itself
        self._until(lambda: process.poll() is not None, "gotl model promote")
        if process.returncode:
            raise GotlError((rig.folder / "promote.log").read_text().removeprefix("gotl: "))

    def _logged(self, process: str, *events: str) -> list[dict[str, Any]]:
        lines = (self.rig.folder / f"{process}.log").read_bytes().split(b"\n")[:-1]
        starts = tuple(b'{"event":"%b"' % event.encode() for event in events)
        return [orjson.loads(line) for line in lines if line.startswith(starts)]

    def _all_logged(self, event: str, loops: Sequence[int] = ()) -> bool:
        sensors = [f"sensor{loop}" for loop in loops or self.rig.sensor_sockets]
        for sensor in sensors:
            for line in self._logged(sensor, "model_rolled_back"):
                raise GotlError(f"the retrained model was rolled back: {line['reason']}")
        return all(self._logged(sensor, event) for sensor in sensors)

    def _steps(self) -> list[int]:
        return [len(app.squared_errors) for app in self.apps.loops]

    def _mse(self, since: list[int]) -> float:
        """The median over loops and stretches of time, so that one stall of this machine does not decide."""
        return statistics.median(
            statistics.fmean(app.squared_errors[at : at + _STRETCH_STEPS])
            for app, step in zip(self.apps.loops, since, strict=True)
            for at in range(step, len(app.squared_errors) - _STRETCH_STEPS + 1, _STRETCH_STEPS)
        )

    def _say(self, text: str) -> None:
        print(f"{self.now_s:4.0f} s  {text}", file=sys.stderr if self.as_json else sys.stdout, flush=True)


def _off_by(errors: dict[str, Any]) -> str:
    return f"off by {errors['delivery']:.0%} in delivery and {errors['delay']:.0%} in delay"


def _guarded(status: dict[str, Any]) -> int:
    return sum(status["admitted"].get(reason, 0) for reason in ("limits", "max_silence"))
