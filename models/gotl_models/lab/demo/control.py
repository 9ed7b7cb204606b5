"""The main demo: the paper's loops through real daemons, and then through a plain relay."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gotl.client import DaemonError
from gotl.plants.spec import load_plant
from gotl_models.lab.demo.apps import Apps
from gotl_models.lab.rig import LabRig
from gotl_models.network.spec import load_radio

_WARMUP_SHARE = 0.2  # as in the paper
_LOOK_EVERY_S = 0.5


@dataclass
class LoopResult:
    loop: int
    plant: str
    model: str
    squared_errors: list[float]
    admitted: list[bool]
    rtts_ms: list[float] = field(default_factory=list)  # the sensor's smoothed estimate, at each look

    @property
    def mse(self) -> float:
        return _scored_mean(self.squared_errors)

    @property
    def admitted_share(self) -> float:
        return _scored_mean(self.admitted)

    @property
    def rtt_ms(self) -> float:
        return _scored_mean(self.rtts_ms)


@dataclass
class DemoRun:
    """One run, so far."""

    title: str
    loops: list[LoopResult]
    seconds: float = 0.0
    paused_s: float = 0.0

    @property
    def median_mse(self) -> float:
        return statistics.median(loop.mse for loop in self.loops)

    def as_json(self) -> dict[str, Any]:
        names = ("loop", "plant", "model", "mse", "admitted_share", "rtt_ms")
        loops = [{name: getattr(loop, name) for name in names} for loop in self.loops]
        return {"median_mse": self.median_mse, "paused_s": self.paused_s, "loops": loops}


@dataclass(frozen=True)
class Experiment:
    network: str
    plants: Sequence[str]
    seconds: float
    seed: int

    def run(self, title: str, policies: Sequence[str], look: Callable[[DemoRun], None]) -> DemoRun:
        """Run with a policy for each loop, or with none as a plain relay. Call `look` twice a second."""
        tick_jitter_ms = load_radio(self.network).tick_jitter_ms
        specs = [load_plant(name) for name in self.plants]
        with LabRig() as rig:
            rig.radio(self.network, len(specs), "--seed", self.seed, *([] if policies else ["--udp"]))
            if policies:
                rig.receiver()
            for loop, policy in enumerate(policies, 1):
                rig.sensor(loop, "--policy", policy)
            rig.wait_until_up()
            try:
                with Apps(rig, specs, tick_jitter_ms, self.seed, plain=not policies) as apps:
                    return self._watch(title, rig, apps, look)
            except DaemonError:
                rig.check()  # the daemon's own last words say more
                raise

    def _watch(self, title: str, rig: LabRig, apps: Apps, look: Callable[[DemoRun], None]) -> DemoRun:
        loops = [
            LoopResult(
                app.loop,
                plant,
                rig.status(app.loop)["model"] if rig.sensor_sockets else "",
                app.squared_errors,
                app.admitted,
            )
            for app, plant in zip(apps.loops, self.plants, strict=True)
        ]
        result = DemoRun(title, loops)
        while result.seconds < self.seconds:
            start_s, result.seconds = result.seconds, min(result.seconds + _LOOK_EVERY_S, self.seconds)
            # One sensor at a time, so that asking fits between two ticks.
            for loop in loops:
                apps.run_until(start_s + (result.seconds - start_s) * loop.loop / len(loops))
                if rig.sensor_sockets and (rtt_ms := rig.status(loop.loop)["rtt_ms"]):
                    loop.rtts_ms.append(rtt_ms)
            rig.check()
            result.paused_s = apps.paused_ms / 1000
            look(result)
        return result


def _scored_mean(values: Sequence[float]) -> float:
    return statistics.fmean(values[int(_WARMUP_SHARE * len(values)) :]) if values else math.nan
