import pytest

from gotl.plants.spec import PlantSpec
from gotl.policies import load_policy
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender

QUICK = load_network("narrow").changed(rate_kbit_s=10_000, delay_ms=1.0, jitter_ms=0.0, loss=0.0)


def outcome(commands, network=QUICK, loops=3):
    controller = {"kind": "lqg", "commands": commands}
    plant = PlantSpec.model_validate(
        {"A": 1.05, "B": 1.0, "noise": 1.0, "period_ms": 20, "controller": controller}
    )
    return Scenario(
        network, [LoopSpec(plant, Sender(load_policy("all")))] * loops, 20, 2, gateways=1
    ).outcome(0)


def mse(result):
    return result.tally["squared_error"].sum() / result.tally["steps"].sum()


def test_on_a_quick_link_commands_change_nothing_but_the_bytes():
    direct, linked = outcome("direct"), outcome("link")
    assert mse(linked) == pytest.approx(mse(direct), rel=0.01)
    assert len(direct.traffic) == 1 and linked.traffic["frames"].tolist() == pytest.approx(
        [900, 900], rel=0.02
    )


@pytest.mark.parametrize("change", [{"delay_ms": 15.0}, {"loss": 0.3}])
def test_late_and_lost_commands_cost_error(change):
    network = QUICK.changed(**change)
    assert mse(outcome("link", network)) > 1.1 * mse(outcome("direct", network))


def test_commands_share_a_radios_channel():
    radio = load_network("ieee802154")
    assert 1.0 < mse(outcome("direct", radio)) <= mse(outcome("link", radio)) < 3.0
