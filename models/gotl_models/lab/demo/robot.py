"""`gotl demo robot`: a robot's signals go up an emulated cellular link, and speeds and stops come down."""

import math
import secrets
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gotl.runtime.clock import clock_ms
from gotl_models.lab.apps import App, Clock, Json
from gotl_models.lab.demo import picture
from gotl_models.lab.demo.plain import PlainEnd
from gotl_models.lab.demo.sides import GATEWAY, both_sides
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_network
from gotl_protocol.errors import UsageError

_PERIOD_S = 0.01
_TOLERANCES = {"joints": 0.005, "imu": 0.05, "odometry": 0.01, "battery": 0.1}
_EVERY_TICKS = {"joints": 1, "imu": 1, "odometry": 2, "battery": 100, "mode": 10}
_SPEED_EVERY_TICKS = 5
_STOP_EVERY_TICKS = 200
_STOPPED_TICKS = 80
_UNSCORED_TICKS = 50  # at the start, while the first values are on their way
_DRAIN_TICKS = 200  # at the end, with no new stops
_JOINTS = 7
_FIGURES = {
    "joints": "joint states, RMS error (rad, rad/s)",
    "imu": "IMU, RMS error (m/s2, rad/s)",
    "odometry": "odometry, RMS error (m, rad)",
    "battery": "battery, RMS error (%)",
    "speed_ms": "a speed reaches the robot, median (ms)",
    "stop_ms": "a stop reaches the robot, worst (ms)",
    "seen_ms": "the operator sees it stopped, worst (ms)",
}


@dataclass
class _End:
    write: Callable[[list[Json]], None]
    read: Callable[[], Iterable[Json]]


@dataclass
class _Robot:
    """Made-up signals of a wheeled robot with an arm, rounded as its drivers would."""

    random: np.random.Generator
    pose: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    speed: float = 0.0
    wanted_speed: float = 0.0
    stops: int = 0
    stopped_until: int = 0

    def step(self, tick: int) -> dict[str, Any]:
        time_s, stopped = tick * _PERIOD_S, tick < self.stopped_until
        push = 5 * ((0.0 if stopped else self.wanted_speed) - self.speed)
        self.speed += push * _PERIOD_S
        turn, heading = 0.3 * self.speed, self.pose[2]
        moves = self.speed * math.cos(heading), self.speed * math.sin(heading), turn
        self.pose = [part + move * _PERIOD_S for part, move in zip(self.pose, moves, strict=True)]
        rates = 0.5 + 0.2 * np.arange(_JOINTS)
        joints = np.concatenate([np.sin(rates * time_s), rates * np.cos(rates * time_s)])
        imu = np.array([push, self.speed * turn, 9.81, 0, 0, turn]) + 0.02 * self.random.standard_normal(6)
        return {
            "joints": joints.round(5).tolist(),
            "imu": imu.round(5).tolist(),
            "odometry": np.round(self.pose, 5).tolist(),
            "battery": round(87 - tick // 100 * 0.03, 2),
            "mode": f"stopped {self.stops}" if stopped else "driving",
        }


class _Run:
    """A robot and its operator, joined by two ends. Times are in real milliseconds, since ticks can catch up."""

    def __init__(self, at_robot: _End, at_operator: _End, seed: int) -> None:
        self._at_robot, self._at_operator = at_robot, at_operator
        self._robot = _Robot(np.random.default_rng(seed))
        self._copies: dict[str, Any] = {}
        self._squared_errors: dict[str, list[float]] = {name: [] for name in _TOLERANCES}
        self._speed_delays: list[float] = []
        self._stops_sent: list[float] = []
        self._stops_heard: dict[int, float] = {}
        self._modes_seen: dict[str, float] = {}

    def tick(self, tick: int, may_stop: bool) -> None:
        truth = self._work(tick)
        for line in self._at_operator.read():
            if "value" in line:
                self._copies[line["loop"]] = line["value"]
                if line["loop"] == "mode":
                    self._modes_seen.setdefault(line["value"], clock_ms())
        for name, errors in self._squared_errors.items():
            if tick >= _UNSCORED_TICKS and name in self._copies:
                errors.append(float(np.mean(np.subtract(self._copies[name], truth[name]) ** 2)))
        commands: list[Json] = []
        if tick % _SPEED_EVERY_TICKS == 0:
            speed = round(1 + 0.5 * math.sin(tick * _PERIOD_S), 3)
            commands.append({"loop": "speed", "value": {"m_s": speed, "sent_ms": clock_ms()}})
        if may_stop and tick % _STOP_EVERY_TICKS == _STOP_EVERY_TICKS // 2:
            self._stops_sent.append(clock_ms())
            commands.append({"loop": "stop", "value": len(self._stops_sent)})
        self._at_operator.write(commands)

    def _work(self, tick: int) -> dict[str, Any]:
        robot = self._robot
        for line in self._at_robot.read():
            if "value" in line and line["loop"] == "speed":
                robot.wanted_speed = line["value"]["m_s"]
                self._speed_delays.append(clock_ms() - line["value"]["sent_ms"])
            elif "value" in line:
                robot.stops, robot.stopped_until = line["value"], tick + _STOPPED_TICKS
                self._stops_heard[robot.stops] = clock_ms()
        truth = robot.step(tick)
        due = [name for name, every in _EVERY_TICKS.items() if tick % every == 0]
        self._at_robot.write([{"loop": name, "value": truth[name]} for name in due])
        return truth

    def figures(self) -> dict[str, float]:
        stops = list(enumerate(self._stops_sent, 1))
        times = {
            "speed_ms": statistics.median(self._speed_delays or [math.inf]),
            "stop_ms": max(self._stops_heard.get(number, math.inf) - sent for number, sent in stops),
            "seen_ms": max(
                self._modes_seen.get(f"stopped {number}", math.inf) - sent for number, sent in stops
            ),
        }
        errors = {
            name: statistics.fmean(each or [math.inf]) ** 0.5 for name, each in self._squared_errors.items()
        }
        return errors | times


def _through_gotl(app: App, settings: dict[str, Json]) -> _End:
    return _End(lambda lines: app.write(line | settings.get(line["loop"], {}) for line in lines), app.read)


def _plain(end: PlainEnd) -> _End:
    def write(lines: list[Json]) -> None:
        for line in lines:
            end.send(orjson.dumps(line))

    return _End(write, lambda: map(orjson.loads, end.arrived()))


def run(as_json: bool, seconds: float | None, loops: int | None) -> None:
    seconds, seed, network = seconds or 20.0, secrets.randbits(31), load_network("cellular")
    assert isinstance(network, IpNetwork)
    if loops is not None or seconds < 4:
        raise UsageError("`gotl demo robot` takes no --loops, and needs --seconds 4 or more")
    ticks = round(seconds / _PERIOD_S)
    Console(stderr=True).print(
        f"running two robots side by side for {seconds:g} s", style="dim", highlight=False
    )
    with both_sides(network, seed, "--accept", "speed", "--accept", "stop") as sides:
        sides.sensor.write([{"subscribe": ["speed", "stop"]}])
        up: dict[str, Json] = {name: {"tolerance": tolerance} for name, tolerance in _TOLERANCES.items()}
        down: dict[str, Json] = {"speed": {"to": GATEWAY}, "stop": {"to": GATEWAY, "goal": "event"}}
        runs = {
            "gotl": _Run(_through_gotl(sides.sensor, up), _through_gotl(sides.receiver, down), seed),
            "relay": _Run(_plain(sides.plain_sensor), _plain(sides.plain_receiver), seed),
        }
        clock = Clock(_PERIOD_S, catches_up=True)
        for tick in clock.ticks(ticks):
            for each in runs.values():
                each.tick(tick, may_stop=tick < ticks - _DRAIN_TICKS)
        held_share = clock.held_share
    figures = {title: each.figures() for title, each in runs.items()}
    if as_json:
        print(orjson.dumps({"seconds": seconds, "held_share": held_share} | figures).decode())
        return
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, colour in zip(figures, picture.COLOURS, strict=True):
        table.add_column(title, justify="right", style=colour, header_style=f"bold {colour}")
    for name, label in _FIGURES.items():
        form = ",.0f" if name.endswith("_ms") else ".3f"
        table.add_row(
            label, *("never" if math.isinf(f[name]) else f"{f[name]:{form}}" for f in figures.values())
        )
    Console().print(
        Text(
            f"A robot for {seconds:g} s: live daemons, an emulated cellular link, made-up signals\n", "bold"
        ),
        table,
        Text("\nErrors are those of the operator's copy. The apps look every 10 ms."),
        *picture.busy_note(held_share),
        sep="\n",
    )
