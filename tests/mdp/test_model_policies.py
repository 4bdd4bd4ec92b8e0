"""A model's exact return against a sum over every observation and action, in a task of one step."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import A2C, DQN

from sb3_ac_family import NPG, MCPrediction
from sb3_ac_family.envs import FiniteMDPEnv
from sb3_ac_family.mdp import FiniteMDP, Outcomes, exact_return
from tests.mdp.finite_spaces import every_observation, finite_spaces, members, spelled
from tests.mdp.random_mdps import seeds

# SB3's base class refuses nested spaces.
flat_spaces = finite_spaces(max_size=24).filter(lambda space: not any(members(m) for _, m in members(space) or []))
GRID = spaces.MultiDiscrete([2, 3])


class OneStep:
    """Each observation has a state, in a shuffled order, and each action there has its own reward."""

    def __init__(self, space, start=0, seed=0):
        rng, observations = np.random.default_rng(seed), every_observation(space)
        cells = rng.permutation(len(observations))
        self.start, self.observations = start, [observations[cell] for cell in cells]
        self.rewards, self.initial = rng.normal(size=(len(cells), 3)), rng.dirichlet(np.ones(len(cells)))
        rows = [(state, action, 1, state, reward, True) for (state, action), reward in np.ndenumerate(self.rewards)]
        self.mdp = FiniteMDP(Outcomes.from_rows(rows), self.initial, spaces.Discrete(3, start=start), space, cells)
        self.env = FiniteMDPEnv(self.mdp)

    def value(self, chances_at):
        states = zip(self.initial, self.observations, self.rewards, strict=True)
        return pytest.approx(sum(p * np.dot(chances_at(one), rewards) for p, one, rewards in states), abs=1e-6)

    def greedy(self, model):
        return lambda one: [model.predict(one, deterministic=True)[0] == self.start + step for step in range(3)]


def scrambled(model):
    """A new network is close to uniform everywhere, which would hide a mix-up of observations."""
    generator = th.Generator().manual_seed(0)
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.5, generator=generator)
    return model


def torch_chances(model):
    def chances_at(observation):
        distribution = model.policy.get_distribution(model.policy.obs_to_tensor(observation)[0])
        first = int(model.action_space.start) if isinstance(model, NPG) else 0  # SB3 counts from 0.
        return [distribution.log_prob(th.tensor([first + action])).exp().item() for action in range(3)]

    return chances_at


@given(finite_spaces(max_size=24), st.integers(-3, 3), seeds)
def test_a_function_and_the_simulator_see_the_same_observations(space, start, seed):
    task, rng = OneStep(space, start, seed), np.random.default_rng([seed, 1])
    chart = {spelled(one): rng.dirichlet(np.ones(3)) for one in task.observations}
    exact = task.mdp.evaluate(lambda one: chart[spelled(one)])
    assert exact.expected_return == task.value(lambda one: chart[spelled(one)])
    for state, observation in enumerate(task.observations):
        assert spelled(task.env.reset(options={"start_state": state})[0]) == spelled(observation)


@given(flat_spaces, st.integers(-3, 3), seeds)
def test_a_tabular_model(space, start, seed):
    task, rng = OneStep(space, start, seed), np.random.default_rng([seed, 1])
    chart = {spelled(one): rng.dirichlet(np.ones(3)) for one in task.observations}
    model = MCPrediction("TabularPolicy", task.env, target_policy=lambda one: chart[spelled(one)])
    assert exact_return(model, task.mdp, deterministic=False) == task.value(lambda one: chart[spelled(one)])
    assert exact_return(model, task.mdp) == task.value(lambda one: np.eye(3)[chart[spelled(one)].argmax()])


@settings(max_examples=10)
@given(st.sampled_from([GRID, spaces.Tuple([spaces.Discrete(3, start=-1), GRID])]), st.integers(-3, 3), seeds)
def test_a_network_of_this_package(space, start, seed):
    task = OneStep(space, start, seed)
    model = scrambled(NPG("MultiInputPolicy" if members(space) else "MlpPolicy", task.env, device="cpu"))
    assert exact_return(model, task.mdp) == task.value(task.greedy(model))
    assert exact_return(model, task.mdp, deterministic=False) == task.value(torch_chances(model))


@pytest.mark.parametrize("space", [spaces.Discrete(5), GRID, spaces.Dict(b=GRID, a=spaces.MultiBinary(2))])
def test_sb3s_models(space):
    task, policy = OneStep(space), "MultiInputPolicy" if members(space) else "MlpPolicy"
    a2c = scrambled(A2C(policy, task.env, device="cpu"))
    assert exact_return(a2c, task.mdp) == task.value(task.greedy(a2c))
    assert exact_return(a2c, task.mdp, deterministic=False) == task.value(torch_chances(a2c))
    dqn = scrambled(DQN(policy, task.env, buffer_size=1, device="cpu"))
    dqn.exploration_rate, greedy = 0.3, task.greedy(dqn)
    assert exact_return(dqn, task.mdp) == task.value(greedy)
    assert exact_return(dqn, task.mdp, deterministic=False) == task.value(lambda one: 0.7 * np.array(greedy(one)) + 0.1)


@pytest.mark.parametrize("deterministic", [True, False])
def test_sb3_counts_actions_from_0_whatever_the_start_of_the_space(deterministic):
    task = OneStep(GRID, start=-1)
    model = A2C("MlpPolicy", task.env, device="cpu")
    model.policy.action_net.bias.data[:] = th.tensor([0.0, 0.0, 5.0])
    assert model.predict(task.observations[0], deterministic=True)[0] == 2
    with pytest.raises(ValueError, match=r"action 2, which is not in Discrete\(3, start=-1\)"):
        exact_return(model, task.mdp, deterministic=deterministic)
