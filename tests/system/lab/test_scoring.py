"""The plants, the tuning and the inputs of `gotl bench links`, with no network."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from gotl_models.lab.links.control import ThresholdPeer
from gotl_models.lab.links.peers import MqttPeer
from gotl_models.lab.links.recordings import recordings
from gotl_models.lab.links.sections import Measured
from gotl_models.lab.links.tuning import tune
from gotl_models.lab.plants import Plants
from gotl_protocol.errors import GotlError


class Late:
    """Each sample comes so many periods late, and then once more."""

    def __init__(self, periods):
        self.periods, self.sent = periods, []

    def send(self, step, x):
        self.sent.append([(loop, step, state) for loop, state in enumerate(x)])

    def receive(self):
        due = self.sent[: max(0, len(self.sent) - self.periods)]
        return [sample for samples in reversed(due[-2:]) for sample in samples]


@pytest.mark.parametrize("periods", [0, 1, 5])
def test_the_error_is_the_noise_since_the_newest_sample(periods):
    plants, carrier = Plants(40, 600, 1.05, seed=3), Late(periods)
    for _ in range(600):
        plants.tick(carrier)
    assert plants.mse(50).mean() == pytest.approx(sum(1.05 ** (2 * k) for k in range(periods + 1)), rel=0.05)
    assert set(plants.ages) == {periods + 1}


async def test_tuning_finds_the_best_level_gap_and_settings_or_says_that_it_has_not():
    asked = []

    async def score(threshold):
        asked.append(threshold)
        distance = abs(math.log(threshold.level / 2)) + abs(threshold.gap - 2) + (threshold.peer.tcp != "bbr")
        return SimpleNamespace(mse=math.exp(distance), lost=0)

    start = ThresholdPeer(MqttPeer(), False, level=3.0)
    best, tried, settled = await tune(score, start, [MqttPeer(tcp="bbr")], rounds=12)
    assert (best.level, best.gap, best.peer.tcp, settled) == (pytest.approx(2, rel=0.05), 2, "bbr", True)
    assert len(asked) == len(tried)
    assert not (await tune(score, start, [], rounds=2)).settled


async def test_the_search_climbs_out_of_a_collapse_that_no_small_step_ends():
    async def score(threshold):
        collapsed = threshold.level < 3.1
        return SimpleNamespace(mse=1001.0 if collapsed else threshold.level, lost=50 * collapsed)

    start = ThresholdPeer(MqttPeer(), False, 2.4)
    assert not (await tune(score, start, [], rounds=1)).settled
    best, _, settled = await tune(score, start, [], rounds=4)
    assert settled and 3.1 <= best.level < 3.3


def test_a_recording_is_its_moving_numbers_held_over_gaps(tmp_path):
    (tmp_path / "a.csv").write_text("time_s;a;b;c;mode\n0;1,5;7;;on\n1;;7;-2;off\n2;2,5;7;300;on\n")
    np.testing.assert_equal(recordings([tmp_path / "a.csv"], 0)[0].values, [[1.5, -2], [1.5, -2], [2.5, 300]])


def test_a_recording_in_which_nothing_moves_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("time_s,a\n0,1\n1,1\n")
    with pytest.raises(GotlError, match="ever changes"):
        recordings([tmp_path / "a.csv"], 0)


def test_a_table_keeps_its_cells_and_says_when_the_machine_was_busy():
    rows = [{"name": "a|b", "mse": 2.345, "held_share": 0.2}, {"name": "c", "mse": math.inf}]
    assert Measured("x", "live", "Title", {"name": "Name", "mse": "MSE"}, rows).as_markdown() == (
        "Title (live):\n\n| Name | MSE |\n| --- | --- |\n| a\\|b | 2.35 |\n| c | never |\n\n"
        "The machine was busy and held up a run for 20% of its time."
    )
