"""Every public method of a policy takes and gives the env's own units, as in SB3."""

import itertools
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from tests.contract.case import case_of, each_policy_class, from_rollouts
from tests.probes import Recorder

VECTOR = spaces.Box(-1, 1, (2,))
WIDE = spaces.Box(np.float32([10, -2]), np.float32([20, 2]))
WHOLE = spaces.Box(np.array([-1, 5]), np.array([2, 6]), dtype=np.int64)
SPACES = {
    "Box": WIDE,
    "whole": WHOLE,
    "bits": spaces.Box(0, 1, (2,), bool),
    "Discrete": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]),
    "MultiBinary": spaces.MultiBinary([2, 2]),
}
OBSERVATIONS = th.linspace(-1, 1, 10).reshape(5, 2)


def model_for(space, name="NPG", **options):
    case = case_of(name)
    return case.model(case.env(VECTOR, space), **options)


@each_policy_class
@pytest.mark.parametrize("name", SPACES)
def test_forward_and_the_distribution_agree_with_predict(case, name):
    with warnings.catch_warnings(action="error"):
        policy = case.model(case.env(VECTOR, SPACES[name])).learn(16).policy
        predicted = policy.predict(OBSERVATIONS.numpy(), deterministic=True)[0]
    with th.no_grad():
        actions, values, log_probs = policy(OBSERVATIONS, deterministic=True)
        # `predict` is computed by the kernels, which round float32 in another order than torch.
        for computed in (actions, policy.get_distribution(OBSERVATIONS).mode().reshape(actions.shape)):
            np.testing.assert_allclose(computed, predicted, rtol=1e-6, atol=2e-7)
        scored_values, scored, _ = policy.evaluate_actions(OBSERVATIONS, th.as_tensor(predicted))
    np.testing.assert_allclose(scored, log_probs, atol=1e-6)
    np.testing.assert_allclose(scored_values, values)


def test_the_density_is_of_the_envs_actions_and_log_std_init_is_relative_to_the_bounds():
    policy = model_for(WIDE, policy_kwargs={"log_std_init": -1}).policy
    policy.action_net.weight.data.zero_()
    actions, wanted = th.tensor([[12.0, 1.0]]), th.distributions.Normal(th.tensor([15, 0.0]), th.tensor([5, 2]) / np.e)
    _, log_prob, entropy = policy.evaluate_actions(OBSERVATIONS[:1], actions)
    assert log_prob.item() == pytest.approx(wanted.log_prob(actions).sum().item())
    assert entropy.item() == pytest.approx(wanted.entropy().sum().item())
    np.testing.assert_allclose(policy.scale_action(actions.numpy()), [[-0.6, 0.5]], rtol=1e-6)
    np.testing.assert_allclose(policy.unscale_action(np.array([[-0.6, 0.5]])), actions, rtol=1e-6)


class Exportable(th.nn.Module):
    """The wrapper of SB3's page on exporting models."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Box", "whole", "Discrete"])
def test_sb3s_export_recipe(name):
    model = model_for(SPACES[name]).learn(32)
    traced = th.jit.trace(Exportable(model.policy).eval(), OBSERVATIONS[:1])
    for observation in OBSERVATIONS:
        wanted = model.predict(observation.numpy(), deterministic=True)[0]
        np.testing.assert_allclose(traced(observation[None])[0].detach()[0], wanted, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize(
    ("name", "options"), [("PathwisePG", {}), ("NPG", {"use_sde": True, "policy_kwargs": {"squash_output": True}})]
)
def test_a_squashed_policy_leaves_the_scaling_to_unscale_action(name, options):
    model = model_for(WIDE, name, **options).learn(32)
    squashed = model.policy._predict(OBSERVATIONS, deterministic=True).detach().numpy()
    assert model.policy.squash_output
    assert np.abs(squashed).max() < 1
    wanted = model.predict(OBSERVATIONS.numpy(), deterministic=True)[0]
    np.testing.assert_allclose(model.policy.unscale_action(squashed), wanted, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize(("name", "shown"), [("Box", [18.0, -1.0]), ("whole", [1, 5]), ("Discrete", -1)])
def test_behaviour_cloning(name, shown):
    policy = model_for(SPACES[name], policy_kwargs={"net_arch": []}).policy
    optimizer, actions = th.optim.Adam(policy.parameters(), 0.03), th.tensor([shown] * 5)
    for _ in range(80):
        optimizer.zero_grad()
        (-policy.evaluate_actions(OBSERVATIONS, actions)[1].mean()).backward()
        optimizer.step()
    np.testing.assert_allclose(policy.predict(OBSERVATIONS.numpy(), deterministic=True)[0], actions, atol=0.3)


@each_policy_class
def test_whole_actions_are_equally_likely_at_the_start(case):
    model = case.model(case.env(VECTOR, WHOLE))
    every = th.tensor(list(itertools.product(range(-1, 3), (5, 6))))
    chances = model.policy.evaluate_actions(th.zeros(8, 2), every)[1].exp().detach()
    np.testing.assert_allclose(chances, 1 / 8, atol=1e-5)
    _, counts = np.unique(model.predict(np.zeros((8000, 2)))[0], axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [1000] * 8, atol=150)  # Five standard deviations.


def test_whole_actions_are_played_with_the_chances_that_evaluate_actions_gives():
    model = model_for(spaces.Box(0, 3, (1,), np.uint8), n_steps=4000, policy_kwargs={"log_std_init": -0.2})
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data.fill_(0.4)
    chances = model.policy.evaluate_actions(th.zeros(4, 2), th.arange(4)[:, None])[1].exp().detach()
    assert chances.sum().item() == pytest.approx(1)
    played = Recorder(lambda callback: callback.locals["clipped_actions"].item(), stop_at=2000)
    model.learn(4000, played)
    np.testing.assert_allclose(np.bincount(played.seen) / 2000, chances, atol=0.05)


@from_rollouts
def test_each_whole_action_is_learned(case):
    env = case.env(action_space=spaces.Box(5, 7, (1,), np.int64), reward=lambda s, a: -abs(a[0] - 5.0 - s), length=1)
    model = case.model(env).learn(case.bandit_steps)
    assert model.predict(np.arange(3), deterministic=True)[0].ravel().tolist() == [5, 6, 7]


def test_a_whole_action_next_to_a_bound_is_learned():
    case = case_of("NPG")
    env = case.env(spaces.Discrete(1), spaces.Box(0, 4, (1,), np.int64), reward=lambda _, a: -abs(a[0] - 3.0), length=1)
    assert case.model(env).learn(case.bandit_steps).predict(0, deterministic=True)[0] == [3]
    policy = case.model(env, std_floor=0).learn(case.bandit_steps).policy  # σ must be free to fall below a bin's width.
    assert policy.evaluate_actions(th.zeros(1), th.tensor([[3]]))[1].exp() > 0.9
