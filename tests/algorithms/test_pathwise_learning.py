"""Exploration, scale and what is learned."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.linalg import solve_discrete_are
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ac_family import PathwisePG
from tests.algorithms.pathwise import probe, small
from tests.networks import randomize
from tests.probes import Probe

WIDE = spaces.Box(np.float32([-0.01, 100]), np.float32([0.01, 300]))


class LinearQuadratic(gym.Env):
    """x′ = Ax + Bu at a cost of xᵀx + uᵀRu. The first component moves only through the second."""

    A, B, R = np.array([[0.9, 0.5], [0.0, 0.6]]), np.array([[0.0], [0.7]]), np.array([[0.5]])
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.x.astype(np.float32), {}

    def step(self, action):
        cost = self.x @ self.x + action @ self.R @ action
        self.x, self.time = self.A @ self.x + self.B @ action, self.time + 1
        return self.x.astype(np.float32), -cost, False, self.time == 3, {}


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"stochastic_actor": False, "target_update_interval": 100}, marks=pytest.mark.slow)],
    ids=["default", "deterministic"],
)
def test_the_policy_approaches_the_riccati_solution(options):
    env, gamma = LinearQuadratic(), 0.8
    a, b = np.sqrt(gamma) * env.A, np.sqrt(gamma) * env.B
    cost = solve_discrete_are(a, b, np.eye(2), env.R)
    gain = np.linalg.solve(env.R + b.T @ cost @ b, b.T @ cost @ a)
    settings = {"learning_rate": "lin_0.003", "learning_starts": 500, "train_freq": 10, "noise_std": 0.3, "seed": 0}
    settings["policy_kwargs"] = {"net_arch": [64, 64]}
    model = PathwisePG("MlpPolicy", env, gamma=gamma, **settings | options).learn(3000)

    states = np.random.default_rng(0).uniform(-0.8, 0.8, (200, 2))
    best = -states @ gain.T  # A myopic actor's action is 0, which is an error of 1 here.
    assert np.linalg.norm(model.predict(states, deterministic=True)[0] - best) / np.linalg.norm(best) < 0.2


@pytest.mark.parametrize(("size", "centre", "reward_size"), [(1e4, 1e5, 1e6), (1e-4, 0.0, 1e-6)], ids=["huge", "tiny"])
def test_actions_do_not_stick_at_a_bound_at_any_scale(size, centre, reward_size):
    def best(states):  # Well inside the bounds.
        return np.array([0, 200]) + (states - centre) / size * np.array([0.005, -50])

    def reward(state, action):
        return -reward_size * float(np.sum(((action - best(state)) / np.array([0.01, 100])) ** 2))

    space = spaces.Box(centre - size, centre + size, (2,))
    model = PathwisePG("MlpPolicy", Probe(space, WIDE, reward, length=1), train_freq=10, seed=0).learn(1500)
    states = np.random.default_rng(0).uniform(space.low, space.high, (200, 2))
    errors = (model.predict(states, deterministic=True)[0] - best(states)) / np.array([0.01, 100])
    assert np.sqrt(np.mean(errors**2)) < 0.1
    assert model.logger.name_to_value["train/saturated_share"] == 0


@pytest.mark.parametrize(("options", "recovers"), [({}, True), ({"saturation_penalty": 0}, False)])
def test_an_actor_that_is_stuck_at_a_bound_comes_back(options, recovers):
    env = probe(reward=lambda _, action: -float(action @ action), length=1)
    model = small(env, learning_rate=0.01, learning_starts=200, train_freq=10, stochastic_actor=False, **options)
    model.actor.mu[-1].bias.detach().fill_(15)
    actions = model.learn(450).predict(np.zeros(3))[0]
    assert np.abs(actions).max() < 0.5 if recovers else actions.min() > 0.99


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.1),
        ({"noise_std": 0.25}, 0.25),
        ({"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.02))}, 0.02),
    ],
    ids=["default", "noise_std", "action_noise"],
)
def test_noise_is_relative_to_each_dimensions_range(options, share):
    env = Probe(spaces.Discrete(1), WIDE)
    model = small(env, learning_starts=400, gradient_steps=0, buffer_size=800, stochastic_actor=False, **options).learn(
        800
    )
    standard = (np.array(env.actions) - [0, 200]) / [0.01, 100]
    assert standard[:401].std(0) == pytest.approx([3**-0.5] * 2, rel=0.1), "the warm-up is uniform"
    assert standard[401:].std(0) == pytest.approx([share] * 2, rel=0.12)
    np.testing.assert_allclose(model.replay_buffer.actions[:, 0], standard, atol=1e-5)


def test_the_buffer_holds_the_clipped_action_that_was_executed():
    env = probe()
    model = small(env, noise_std=5, learning_starts=0, gradient_steps=0).learn(30)
    assert np.mean(np.abs(env.actions) == 1) > 0.5
    np.testing.assert_allclose(model.replay_buffer.actions[:30, 0], env.actions, atol=1e-6)


def test_changing_the_unit_leaves_q_as_it_is():
    critic, inputs = small().critic, (th.rand(5, 3), th.rand(5, 2))
    randomize(critic)
    before = critic(*inputs)[0].detach()
    critic.follow_size(300.0)
    assert critic.unit == 300
    np.testing.assert_allclose(critic(*inputs)[0].detach(), before, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("n_actions", "bound", "held_share"), [(1, 1.0, 0.9), (8, 0.5, 0.0)])
def test_the_warm_up_holds_a_single_action_and_draws_many_from_a_smaller_range(n_actions, bound, held_share):
    env = Probe(action_space=spaces.Box(-1, 1, (n_actions,)))
    small(env, learning_starts=1000, train_freq=100).learn(1000)
    assert np.abs(env.actions).max() == pytest.approx(bound, rel=0.05)
    assert np.mean(np.diff(env.actions, axis=0) == 0) == pytest.approx(held_share, abs=0.03)


@pytest.mark.parametrize(("n_actions", "held_share"), [(3, 0.8), (4, 0.0)])
def test_the_noise_of_few_actions_is_held_and_keeps_its_size(n_actions, held_share):
    env = Probe(action_space=spaces.Box(-1, 1, (n_actions,)))
    model = small(env, learning_starts=0, gradient_steps=0, train_freq=100)
    model.actor.set_std(np.full(n_actions, 0.1))
    model.actor.mu[-1].weight.detach().zero_()
    model.learn(1500)
    noise = np.arctanh(env.actions[50:])
    assert np.mean(np.diff(noise, axis=0) == 0) == pytest.approx(held_share, abs=0.03)
    assert noise.std(0) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(("level", "length", "first_q"), [(2, -1, 0), (100, -1, 1000), (100, 300, 0)])
def test_q_is_centred_only_for_rewards_very_far_from_zero_with_no_end_in_the_buffer(level, length, first_q):
    env = probe(reward=lambda state, _: level + state[0], length=length)
    model = small(env, gamma=0.9, learning_starts=400, batch_size=4, learning_rate=0).learn(401)
    assert model.logger.name_to_value["train/q_mean"] == pytest.approx(first_q, rel=0.01)


def test_many_sparse_inputs_are_damped_together_and_the_others_left_in_standard_units():
    rng, policy = np.random.default_rng(0), small(Probe(spaces.Box(-99, 99, (65,)), WIDE)).policy
    observations = np.float32(np.c_[rng.normal(5, 3, 1000), 7 + 10 * (rng.random((1000, 64)) < 0.02)])
    policy.follow_observations(observations)
    features = policy.critic.features_extractor(th.tensor(observations)).numpy()
    assert features[:, 0].std() == pytest.approx(1, rel=0.01)
    np.testing.assert_allclose(features[:, 1:], (observations[:, 1:] > 7) * 2 / 64**0.5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"tau": 1}, {"n_steps": 1}, {"stochastic_actor": False}, {"policy_kwargs": {"n_critics": 1}}]
)
def test_pendulum(options):
    model = PathwisePG("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(10_000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=1000), 40)[0] > -250
