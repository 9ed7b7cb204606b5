"""Every case of `gotl bench control`."""

from dataclasses import replace
from typing import Any

from gotl.plants.spec import PlantSpec, load_plant
from gotl.runtime.tomlfile import validate
from gotl_models.bench.case import Case, Group
from gotl_models.network.spec import Network, load_radio

PAPER_PLANTS = ("lqg", "pid")
PAPER_LOADS = (1, 2, 3, 4, 5)
LOADS = (*PAPER_LOADS, 8, 10)
RUNAWAY_LOADS = range(1, 9)
UNITS = (1.0, 0.001, 1000.0)

_RESTING = {"A": 1.0, "noise": 0.0, "disturbance": {"size": 10.0, "every_s": 1.5}}
_STEPS = {"values": [0.0, 20.0, -10.0], "every_s": 5.0}

# Name: (shipped plant, what differs from it, loops).
_PLANTS: dict[str, tuple[str, dict[str, Any], int]] = {
    "cart-pole": ("cart-pole", {}, 5),
    "tank": ("tank", {}, 8),
    "stable, A = 0.9": ("lqg", {"A": 0.9}, 8),
    "slow, A = 1.05": ("lqg", {"A": 1.05}, 8),
    "fast, A = 1.3": ("lqg", {"A": 1.3}, 3),
    "set point steps": ("lqg", {"set_point": _STEPS}, 5),
    "set point steps, sensor not told": ("lqg", {"set_point": _STEPS | {"told": False}}, 5),
    # The paper's plant, sampled five times as often.
    "period 2 ms": ("lqg", {"period_ms": 2, "A": 1.2**0.2, "B": 0.2, "noise": 0.2**0.5}, 3),
    "period 100 ms": ("lqg", {"period_ms": 100}, 20),
    "period 1 s": ("lqg", {"period_ms": 1000}, 10),
    "missed and jittered ticks": ("lqg", {"sensor": {"missed": 0.1, "jitter_ms": 5.0}}, 5),
    "quantised sensor": ("lqg", {"sensor": {"quantum": 3.0}}, 5),
    "rests and jumps": ("lqg", _RESTING, 8),
}

# Name: (the whole plant file, loops).
_SIGNALS: dict[str, tuple[dict[str, Any], int]] = {
    "random walk": ({"A": 1.0, "noise": 1.0}, 5),
    "random walk, crowded": ({"A": 1.0, "noise": 1.0}, 15),
    "drift under sensor noise": (
        {
            "A": 0.999,
            "noise": 0.1,
            "disturbance": {"size": 0.3, "every_s": 3, "lasts_s": 1},
            "sensor": {"noise": 0.3},
        },
        10,
    ),
    "swinging, two units": (
        {"A": [[0.995, 1e-4], [-25.0, 0.995]], "noise": [0.0, 1.0], "weights": [250_000, 1]},
        10,
    ),
    "rests and jumps": (_RESTING, 15),
}


def paper_case(network: Network, plant: str, loops: int) -> Case:
    return _case(f"{plant} x{loops}", network, plant, load_plant(plant), loops)


def paper_cases(network: Network, plant: str, loads: tuple[int, ...] | range = LOADS) -> list[Case]:
    return [paper_case(network, plant, loops) for loops in loads]


def churn_case(network: Network) -> Case:
    groups = (Group("lqg", load_plant("lqg"), 3), Group("pid", load_plant("pid"), 2))
    return Case("churn", network, groups, seconds=100.0, churn_s=(10.0, 5.0))


def unit_case(network: Network, plant: str, unit: float) -> Case:
    """The error is weighted back to unit scale, and counted from 2 s."""
    scaled = _changed(plant, {"noise": unit, "clip": 1e5 * unit, "weights": unit**-2})
    return replace(_case(f"{plant} x5, signal times {unit:g}", network, plant, scaled, 5), warmup_s=2.0)


def plant_cases(network: Network) -> list[Case]:
    return [
        _case(f"{name} x{loops}", network, base, _changed(base, changes), loops)
        for name, (base, changes, loops) in _PLANTS.items()
    ]


def monitor_cases(network: Network) -> list[Case]:
    return [
        _case(f"{name} x{loops}", network, "signal", validate(values, PlantSpec, name), loops)
        for name, (values, loops) in _SIGNALS.items()
    ]


def resting_case(network: Network) -> Case:
    """Signals that rest between jumps, on a link that also loses a third of its frames."""
    return _case(
        "rests and jumps x15", network.changed(loss=0.3), "signal", validate(_RESTING, PlantSpec, ""), 15
    )


def network_cases() -> list[Case]:
    standard, lqg = shipped_radio(), load_plant("lqg")
    links = [(f"ieee802154, lqg x{loops}", standard, loops) for loops in (1, 5, 10, 20, 30)]
    links += [
        ("bursty loss, lqg x10", standard.changed(burst_share=0.1, burst_ms=30.0), 10),
        ("long delay, lqg x10", standard.changed(delay_ms=40.0, jitter_ms=10.0), 10),
    ]
    return [_case(name, network, "lqg", lqg, loops) for name, network, loops in links]


def shipped_case() -> Case:
    groups = (Group("tank", load_plant("tank"), 6), Group("cart-pole", load_plant("cart-pole"), 6))
    return Case("6 tanks and 6 cart-poles", shipped_radio(), groups)


def shipped_radio() -> Network:
    return load_radio("ieee802154").changed(receivers="shared")


def with_short_acks(network: Network) -> Network:
    """The paper's 9-byte ACK holds the channel half as long."""
    return network.changed(ack_air_ms=max(0.01, (network.ack_air_ms - 9 * network.byte_ms) / 2))


def _changed(name: str, changes: dict[str, Any]) -> PlantSpec:
    return validate(load_plant(name).model_dump(exclude_unset=True) | changes, PlantSpec, name)


def _case(name: str, network: Network, group: str, plant: PlantSpec, loops: int) -> Case:
    # As in the paper, 5,000 steps with the first fifth left out; but no less than 20 s.
    seconds = max(5 * plant.period_ms, 20.0)
    return Case(name, network, (Group(group, plant, loops),), seconds, seconds / 5)
