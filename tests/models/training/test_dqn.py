from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from gotl_models.training.dqn import DqnSettings, train_dqn

QUICK = DqnSettings(hidden=(32,), steps=4000, warmup_steps=200, batch=32, learning_rate=0.01, target_rate=0.1)


class Corridor(gymnasium.Env):
    """Stopping pays 0.2 and ends the episode. Walking on to the fourth cell pays 1."""

    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(3))
        return np.eye(4)[self.cell], {}

    def step(self, action):
        self.cell += action
        reward = float(self.cell == 3) if action else 0.2
        return np.eye(4)[self.cell], reward, self.cell == 3 or not action, False, {}


class Pension(Corridor):
    """Pays 1 a step for ever, but is cut short after every step."""

    def step(self, action):
        return np.eye(4)[self.cell], 1.0, False, True, {}


def test_it_learns_the_discounted_values():
    network = train_dqn(Corridor(), QUICK)
    assert network(np.eye(4)[:3]) == pytest.approx(np.array([[0.2, 0.81], [0.2, 0.9], [0.2, 1.0]]), abs=0.02)


def test_n_step_returns_reach_back_without_the_target_network():
    network = train_dqn(Corridor(), replace(QUICK, n_step=3, target_rate=0.0, epsilon_start=0.3, replay=1500))
    assert network(np.eye(4)[0])[1] == pytest.approx(0.81, abs=0.1)


def test_a_cut_is_not_an_end():
    network = train_dqn(Pension(), replace(QUICK, discount=0.5))
    assert network(np.eye(4)[:3]) == pytest.approx(2.0, abs=0.05)


def test_the_best_checkpoint_wins_and_progress_adds_up():
    offered, steps = [], []

    def score(network):
        offered.append(network)
        return -abs(len(offered) - 2)

    best = train_dqn(Corridor(), replace(QUICK, steps=1000, checkpoints=4), score, steps.append)
    assert len(offered) == 4
    assert best is offered[1]
    assert sum(steps) == 1000
