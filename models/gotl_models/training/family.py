"""The plants, networks and loads that a model is trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import LoadedPolicy
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import AnyNetwork, Network, load_radio
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.fleet.batch import LoopSettings

T = TypeVar("T")

WARMUP_S = 2.0
CHURN_S = (10.0, 5.0)

_KINDS = (
    *["linear"] * 6,
    *["held"] * 3,
    "tank",
    "cart-pole",
    "walk",
    "walk",
    "drift",
    "jumps",
    "jumps",
    "smooth",
    "smooth",
)
_LOOP_STEPS = 10_000  # in one run, over all its loops
_LEAST_STEPS, _MOST_STEPS = 1000, 4000


@dataclass(frozen=True)
class TrainingCase:
    """Loops that share a channel, all on the model in training."""

    network: AnyNetwork
    plants: tuple[PlantSpec, ...]
    churn: bool = False
    hold: bool = True
    gateways: int | tuple[int, ...] | None = None
    """Their number, or the loops of each. By default each loop has its own."""
    settings: tuple[LoopSettings, ...] = ()
    """For each loop. By default the daemon's, but for `hold`."""
    udp: bool = False
    clocks: tuple[int, ...] = ()

    @property
    def contended(self) -> bool:
        return isinstance(self.network, Network) and not self.udp

    def scenario(self, policy: LoadedPolicy, seconds: float | None = None) -> Scenario:
        """Short enough for training; or of so many `seconds`, of which the first fifth is not scored."""
        usual = [LoopSettings(hold=self.hold)] * len(self.plants)
        loops = list(zip(self.plants, self.settings or usual, strict=True))
        churn_s = CHURN_S if self.churn else None
        specs = {loop: LoopSpec(loop[0], _sender(policy, loop[1], self.udp), churn_s) for loop in set(loops)}
        times_s = (seconds, seconds / 5) if seconds else (self.seconds, WARMUP_S)
        members = [specs[loop] for loop in loops]
        anywhere = bool(self.settings)  # a site's own schedule is longer than a run
        return Scenario(self.network, members, *times_s, self.gateways, anywhere=anywhere, clocks=self.clocks)

    @property
    def seconds(self) -> float:
        steps = min(max(_LOOP_STEPS / len(self.plants), _LEAST_STEPS), _MOST_STEPS)
        return WARMUP_S + steps * min(plant.period_ms for plant in self.plants) / 1000


def _sender(policy: LoadedPolicy, settings: LoopSettings, udp: bool) -> Sender:
    return Sender(
        policy,
        guard=settings.guard,
        hold=settings.hold,
        heartbeat_ms=settings.heartbeat_ms,
        max_silence=settings.max_silence,
        max_rate_hz=settings.max_rate_hz or math.inf,
        bits=int(settings.codec.removeprefix("float").removeprefix("log")),
        tolerance=settings.tolerance,
        priority=settings.priority,
        budget_kbit_s=math.inf if settings.budget_kbit_s is None else settings.budget_kbit_s,
        udp=udp,
        max_frame_bytes=settings.max_frame_bytes,
    )


def radio_cases(count: int, rng: np.random.Generator) -> list[TrainingCase]:
    """What the default model meets on contention radios. A third are the paper's loops on the fitted testbeds."""
    testbeds = [load_radio("testbed"), load_radio("testbed-strict")]
    standard, shipped = load_radio("ieee802154"), load_radio("re-mote")
    paper = [load_plant("lqg"), load_plant("pid")]
    cases = []
    for kind in np.arange(count) / count:
        if kind < 0.36:
            loops = _pick(rng, (1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 8, 10))
            kinds = _pick(rng, (paper[:1], paper[1:], paper))
            network, churn = _pick(rng, testbeds), loops >= 4 and rng.random() < 0.25
            if rng.random() < 0.35:
                case = TrainingCase(
                    _varied(network, rng), _team(kinds, min(loops, 6)), hold=rng.random() < 0.4
                )
            else:
                case = TrainingCase(network, _team(kinds, loops), churn, hold=rng.random() < 0.9)
        elif kind < 0.48:
            # A real serial line adds jitter of its own, which must not pass for congestion.
            jitter_ms = standard.in_jitter_ms + _pick(rng, (0.0, 0.0, 1.0))
            network = _pick(rng, (shipped, shipped, standard)).changed(in_jitter_ms=jitter_ms)
            case = TrainingCase(
                network, _team([_pick(rng, paper)], _pick(rng, (1, 2, 3, 5, 10, 15, 20, 20, 30)))
            )
        elif kind < 0.55:
            network = _impaired(_pick(rng, (standard, standard, *testbeds)), rng)
            growth = 1.2 ** min(
                1.0, 55 / (network.delay_ms + network.burst_share * 10 * network.burst_ms + 1)
            )
            plant = _changed(_pick(rng, paper), A=growth)
            crowd = 1 if network.data_air_ms > standard.data_air_ms else _pick(rng, (1, 3))
            case = TrainingCase(
                network, _team([plant], _pick(rng, (1, 2, 3, 5)) * crowd), hold=rng.random() < 0.7
            )
        else:
            network = _pick(rng, (shipped, *testbeds, *testbeds))
            kinds = [any_plant(rng) for _ in range(_pick(rng, (1, 1, 2)))]
            kinds = [_changed(plant, period_ms=kinds[0].period_ms) for plant in kinds]
            loops = _pick(rng, (1, 5, 10, 20) if network is shipped else (1, 2, 3, 3, 5, 5, 5, 8, 8))
            if kinds[0].period_ms < 5 and network is not shipped:
                loops = min(loops, _pick(rng, (3, 4, 5)))  # beyond that the guard alone fills the channel
            # Monitors and slow loops crowd a channel only in larger numbers.
            if all(plant.monitor for plant in kinds) or kinds[0].period_ms > 20:
                loops = min(loops * _pick(rng, (1, 2, 3)), 30)
            network = _varied(network, rng) if rng.random() < 0.4 else network
            each = _pick(rng, (1, 1, 1, 1, 1, 1, 3)) if loops <= 8 else 1
            case = TrainingCase(network, _team(kinds, loops * each), hold=rng.random() < 0.85, gateways=loops)
        cases.append(case)
    return cases


def core_cases(count: int, rng: np.random.Generator) -> list[TrainingCase]:
    """For the last stretch on radios: mostly the paper's loops, and controllers that hold their last sample."""
    testbeds, paper = (
        [load_radio("testbed"), load_radio("testbed-strict")],
        [load_plant("lqg"), load_plant("pid")],
    )
    cases = radio_cases(count * 2 // 5, rng)
    while len(cases) < count:
        network = _pick(rng, testbeds)
        if rng.random() < 0.65:
            loops = _pick(rng, (1, 2, 3, 4, 5, 5, 8, 8, 10, 10, 10))
            cases.append(TrainingCase(network, _team([_pick(rng, paper)], loops)))
            continue
        controller = {"kind": "pid", "estimator": "hold", "Kp": rng.uniform(0.2, 0.5)}
        plant = PlantSpec.model_validate({"A": 1.0, "B": 1.0, "noise": 1.0, "controller": controller})
        network = _varied(network, rng) if rng.random() < 0.3 else network
        cases.append(
            TrainingCase(network, _team([plant], _pick(rng, (2, 3, 3, 4, 5))), hold=rng.random() < 0.7)
        )
    return cases


def paced_cases(count: int, rng: np.random.Generator) -> list[TrainingCase]:
    """What it meets on IP links that carry a fifth to three fifths of what is offered."""
    cases = []
    for _ in range(count):
        period_ms = _pick(rng, (10.0, 20.0, 20.0, 50.0))
        delay_ms = float(np.exp(rng.uniform(0, np.log(120))))
        if rng.random() < 0.45:
            growth = _pick(rng, (1.0, 1.05, 1.05, 1.1)) ** min(1.0, 2 * period_ms / delay_ms)
            controller = {"kind": "lqg", "R": _pick(rng, (1e-6, 1e-6, 1.0))}
            values = {"period_ms": period_ms, "A": growth, "B": 1.0, "noise": 1.0, "controller": controller}
            kinds = [PlantSpec.model_validate(values)]
        else:
            kinds = [_changed(any_plant(rng), period_ms=period_ms) for _ in range(_pick(rng, (1, 1, 2)))]
            delay_ms = min(delay_ms, 1.5 * period_ms)  # their controllers are not made for more
        gateways, each = _pick(rng, ((1, 16), (1, 24), (1, 40), (1, 8), (3, 12), (1, 1), (4, 1)))
        offered_bytes = gateways * (45 + 9 * each * kinds[0].states)
        rate_kbit_s = 8 * offered_bytes / period_ms * rng.uniform(0.2, 0.6)
        rates = [rate_kbit_s * factor for factor in rng.uniform(0.7, 1.5, 4)]
        network = IpNetwork(
            schedule=tuple((3.0, rate) for rate in rates) if rng.random() < 0.3 else ((1.0, rate_kbit_s),),
            buffer_bytes=_pick(rng, (3000, 16_000, 100_000)),
            delay_ms=delay_ms,
            jitter_ms=rng.uniform(0, 5),
            loss=_pick(rng, (0.0, 0.0, 0.0, 0.02, 0.1, 0.25)),
        )
        cases.append(TrainingCase(network, _team(kinds, gateways * each), gateways=gateways))
    return cases


def any_plant(rng: np.random.Generator) -> PlantSpec:
    """A plant or a monitored signal of some kind, at some period."""
    period_ms = _pick(rng, (2.0, 2.0, 2.0, 5.0, 10.0, 10.0, 10.0, 10.0, 10.0, 20.0, 50.0, 120.0))
    kind = _pick(rng, _KINDS)
    sensor = {"quantum": _pick(rng, (0, 0, 0, 0.5, 2)), "missed": _pick(rng, (0, 0, 0, 0.1))}
    if kind in ("tank", "cart-pole"):
        plant = load_plant(kind)
        if kind == "tank" and rng.random() < 0.5:
            plant = _changed(plant, set_point={"values": [2.4, 2.6, 2.3], "every_s": 7, "told": False})
        return plant
    values: dict[str, Any] = {"period_ms": period_ms, "noise": 1.0, "sensor": sensor}
    speed = min(1.0, period_ms / 10)
    if kind == "linear":
        # Whatever the period, the plant grows no faster in time than the paper's does.
        values |= {"A": _pick(rng, (rng.uniform(0.85, 1.2), 1.2)) ** speed, "B": _pick(rng, (speed, 1.0))}
        values["controller"] = {"kind": "lqg", "R": _pick(rng, (0.1, 1.0, 10.0))}
        if rng.random() < 0.2:
            values |= {"noise": _pick(rng, (0.0, 0.05)), "A": min(values["A"], 1.02), "sensor": {}}
            values["disturbance"] = {"size": 10.0, "every_s": period_ms * rng.uniform(0.05, 0.2)}
    elif kind == "held":
        values |= {"A": rng.uniform(0.95, 1.02) ** speed, "B": speed}
        gain = _pick(rng, (rng.uniform(0.05, 0.15), rng.uniform(0.15, 0.5), rng.uniform(0.3, 0.5)))
        values["controller"] = {"kind": "pid", "estimator": "hold", "Kp": gain}
    elif kind == "walk":
        values["A"] = _pick(rng, (0.95, 0.99, 1.0))
    elif kind == "drift":
        values |= {"A": 0.998, "noise": rng.uniform(0.05, 0.5), "sensor": {"noise": rng.uniform(0.1, 0.5)}}
        values["disturbance"] = {"size": 0.4, "every_s": 0.2 * period_ms, "lasts_s": 0.07 * period_ms}
    elif kind == "jumps":
        values |= {
            "A": 1.0,
            "noise": _pick(rng, (0.0, 0.01, 0.1)),
            "sensor": {"noise": _pick(rng, (0, 0.05))},
        }
        values["disturbance"] = {"size": 10.0, "every_s": period_ms * rng.uniform(0.02, 0.15)}
    else:
        turn = rng.uniform(0.02, 0.2)
        values |= {
            "A": [[0.999, turn], [-turn, _pick(rng, (0.99, 0.97)) - turn**2]],
            "noise": [0, 1],
            "weights": [1, _pick(rng, (0.2, 1))],
        }
    if "controller" in values and rng.random() < 0.35:
        steps = {"values": [0, *rng.uniform(-25, 25, 3)], "every_s": rng.uniform(0.3, 0.8) * period_ms}
        values["set_point"] = steps | {"told": rng.random() < 0.25}
    return PlantSpec.model_validate(values)


def _varied(network: Network, rng: np.random.Generator) -> Network:
    """Another radio of the kind, so that the model does not learn one fit's accidents."""
    keys = ("data_in_ms", "data_out_ms", "ack_in_ms", "rest_ms", "rest_jitter_ms", "window_ms", "blind_ms")
    values = {key: getattr(network, key) * np.exp(rng.normal(0, 0.35)) for key in keys}
    air_ms = network.data_air_ms * np.exp(rng.normal(0, 0.12))
    return network.changed(
        **values,
        data_air_ms=air_ms,
        ack_air_ms=air_ms * rng.uniform(0.7, 1.0),
        in_jitter_ms=rng.uniform(0, 1.5),
        capture=rng.uniform(0, 0.7),
        backlog_loss=network.backlog_loss * rng.uniform(0, 1.3),
        rest_share=min(1.0, network.rest_share * rng.uniform(0.7, 1.7)),
        queue_frames=int(rng.integers(4, 10)),
    )


def _impaired(network: Network, rng: np.random.Generator) -> Network:
    kind = rng.integers(4)
    if kind == 0:
        return network.changed(loss=rng.uniform(0.05, 0.3))
    if kind == 1:
        return network.changed(burst_share=rng.uniform(0.05, 0.2), burst_ms=rng.uniform(20, 100))
    return network.changed(delay_ms=rng.uniform(10, 100), jitter_ms=rng.uniform(0, 10))


def _team(kinds: Sequence[PlantSpec], loops: int) -> tuple[PlantSpec, ...]:
    return tuple(kinds[i % len(kinds)] for i in range(loops))


def _changed(plant: PlantSpec, **values: Any) -> PlantSpec:
    return PlantSpec.model_validate(plant.model_dump(exclude_unset=True) | values)


def _pick(rng: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]
