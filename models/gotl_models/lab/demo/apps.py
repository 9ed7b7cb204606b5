"""Plants and their controllers as ordinary apps on the daemons' sockets, ticking as the simulator's do."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from gotl.client import Receiver, Sample, Sensor
from gotl.plants.spec import PlantSpec
from gotl.runtime.clock import clock_ms
from gotl_models.lab.demo.plain import PlainEnd
from gotl_models.lab.rig import LabRig
from gotl_models.plants.dynamics import Plant, new_plant, squared_error, step_plant
from gotl_protocol.control import receive
from gotl_protocol.rng import Rng, exponential, reseed, uniform

_LATE_MS = 2.0
_PATIENCE_S = 30.0


@dataclass
class PlantApp:
    loop: int
    spec: PlantSpec
    plant: Plant
    sensor: Sensor | PlainEnd
    timing: Rng = field(default_factory=Rng)
    tick_ms: float = 0.0
    # An item for each step so far.
    squared_errors: list[float] = field(default_factory=list)
    admitted: list[bool] = field(default_factory=list)


class Apps:
    """Loops 1, 2 and so on of a rig that is up, all in this thread. If `plain`, they take the daemons' places.

    When this process is held up, the plants' clock stops for as long. Catching up in a burst would run
    them without a network, and would bring their ticks into step.
    """

    def __init__(
        self,
        rig: LabRig,
        specs: Sequence[PlantSpec],
        tick_jitter_ms: float,
        seed: int,
        report_u: bool = False,
        plain: bool = False,
    ) -> None:
        self.loops: list[PlantApp] = []
        self.paused_ms = 0.0
        self._tick_jitter_ms = tick_jitter_ms
        self._report_u = report_u
        with ExitStack() as sockets:
            self._receiver = (
                PlainEnd(rig.receiver_url(), listens=True) if plain else Receiver(rig.receiver_socket)
            )
            sockets.enter_context(self._receiver)
            for loop, spec in enumerate(specs, 1):
                sensor = (
                    PlainEnd(rig.sensor_url(loop))
                    if plain
                    else Sensor(rig.sensor_sockets[loop], timeout_s=_PATIENCE_S)
                )
                sockets.enter_context(sensor)
                app = PlantApp(loop, spec, new_plant(spec), sensor)
                reseed(app.plant.rng, seed, 2 * loop)
                reseed(app.timing, seed, 2 * loop + 1)
                app.tick_ms = spec.period_ms * uniform(app.timing)
                self.loops.append(app)
            self._sockets = sockets.pop_all()
        self._start_ms = clock_ms()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sockets.close()

    def run_until(self, seconds: float) -> None:
        """Tick in real time until the plants' clock, which starts at zero, reads `seconds`."""
        while (app := min(self.loops, key=lambda app: app.tick_ms)).tick_ms < 1000 * seconds:
            time.sleep(max(0.0, app.tick_ms - self._now_ms()) / 1000)
            if (late_ms := self._now_ms() - app.tick_ms) > _LATE_MS:
                self.paused_ms += late_ms
            self._tick(app)
            app.tick_ms += app.spec.period_ms + self._tick_jitter_ms * exponential(app.timing)

    def _now_ms(self) -> float:
        return clock_ms() - self._start_ms - self.paused_ms

    def _tick(self, app: PlantApp) -> None:
        for loop, step, x in self._arrived():
            receive(self.loops[loop - 1].plant.controller, step, x)
        plant, controller, set_point = app.plant, app.plant.controller, app.spec.set_point
        step_plant(plant)
        x, admitted = plant.measured[: controller.states], True
        if isinstance(app.sensor, PlainEnd):
            app.sensor.send_sample(app.loop, controller.step, x)
        else:
            reference = controller.reference[: controller.states] if set_point and set_point.told else None
            admitted = app.sensor.send(x, controller.step, reference=reference).admitted
        if self._report_u and isinstance(self._receiver, Receiver):
            self._receiver.report(app.loop, controller.step, controller.u[: controller.inputs])
        app.squared_errors.append(squared_error(plant))
        app.admitted.append(admitted)

    def _arrived(self) -> Iterator[tuple[int, int, list[float]]]:
        if isinstance(self._receiver, PlainEnd):
            yield from self._receiver.arrived_samples()
            return
        while (news := self._receiver.receive(timeout_s=0)) is not None:
            if isinstance(news, Sample):
                yield int(news.loop), news.step, news.x
