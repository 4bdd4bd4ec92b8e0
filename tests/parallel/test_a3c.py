"""What A3C computes, in processes and in turn."""

import copy
import multiprocessing
import time
from collections import Counter

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.special import softmax
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_ac_family import A3C
from sb3_ac_family.envs import FiniteMDPEnv
from sb3_ac_family.mdp import FiniteMDP
from sb3_ac_family.parallel.envs import make_envs
from tests.parallel.helpers import Watcher, a3c, either_way, in_turn
from tests.probes import Clock, Probe, Recorder, set_table, snapshot

AS_IN_THE_PAPER = {"normalize_advantage": False, "actor_rate_factor": 1.0}


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize("max_grad_norm", [0.5, 1000.0])
def test_one_worker_updates_as_a2c_does(action_space, max_grad_norm):
    def env():
        return Clock(action_space, length=3, ending="truncated", reward=lambda time, action: time + np.sum(action))

    settings = {"n_steps": 8, "gamma": 0.9, "ent_coef": 0.1, "max_grad_norm": max_grad_norm, "learning_rate": 0.01}
    settings |= {"gae_lambda": 1.0, "vf_coef": 0.5}
    # SGD, unlike RMSprop, shows an error in the gradient's size.
    settings |= {"seed": 0, "device": "cpu", "policy_kwargs": {"optimizer_class": th.optim.SGD, "log_std_init": -2.0}}
    ours, theirs = A3C("MlpPolicy", env(), **settings, **AS_IN_THE_PAPER), A2C("MlpPolicy", env(), **settings)
    ours.policy.load_state_dict(theirs.policy.state_dict())
    recorder = Recorder(lambda callback: callback.locals["actions"])
    ours.learn(8, recorder)

    # A2C collects the same batch: the same observations, and the worker's actions in place of its own.
    actions = iter(th.as_tensor(action) for action in recorder.seen)

    def forward(observations):
        action = next(actions)
        values, log_prob, _ = theirs.policy.evaluate_actions(observations, action)
        return action, values, log_prob

    theirs.policy.forward = forward
    start = theirs.policy.parameters_to_vector()
    theirs.learn(8)
    expected = theirs.policy.parameters_to_vector() - start
    assert np.abs(expected).max() > 1e-4
    np.testing.assert_allclose(ours.policy.parameters_to_vector() - start, expected, atol=1e-6, rtol=1e-3)


class Tally(th.optim.Optimizer):
    """Leaves the weights alone, and keeps the sums of 1, the ascent and its square in its state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                sums = self.state[parameter].setdefault("sums", th.zeros(3, *parameter.shape, dtype=th.float64))
                ascent = -parameter.grad
                sums += th.stack([th.full_like(ascent, bool(ascent.any())), ascent, ascent**2])


def small_mdp():
    """Three states and an end, which each step reaches with a chance that depends on the action."""
    rng = np.random.default_rng(0)
    transitions, rewards = (
        rng.dirichlet([1, 1, 1, 1.5], size=(4, 2)),
        rng.uniform(0, 1, size=(4, 2)) + np.array([-1, 1]),
    )
    transitions[3], rewards[3] = [0, 0, 0, 1], 0
    return FiniteMDP.from_arrays(transitions, rewards, initial=[0.6, 0.3, 0.1, 0])


@either_way
def test_with_the_true_critic_the_mean_gradient_is_the_exact_one(processes):
    mdp, logits = small_mdp(), np.array([[0.5, -0.5], [0.0, 0.7], [-0.3, 0.1], [0, 0]])
    policy = softmax(logits, axis=1)
    settings = {"n_steps": 25, "gamma": 1, "gae_lambda": 1, "ent_coef": 0, "max_grad_norm": None}
    settings |= AS_IN_THE_PAPER
    table = {"net_arch": [], "optimizer_class": Tally, "standardize": False}
    model = a3c(lambda: FiniteMDPEnv(small_mdp()), processes=processes, policy_kwargs=table, **settings)
    set_table(model.policy.action_net, logits)
    set_table(model.policy.value_net, mdp.evaluate(policy, gamma=1).v)
    model.learn(10_000)

    count, total, squares = (
        sums.numpy().T for sums in model.policy.optimizer.state[model.policy.action_net.weight]["sums"]
    )
    assert count.min() > 350  # Without locks, an addition can be lost.
    episode_length = mdp.solver.visits(policy, 1.0)[:3].sum()
    mean, error = total / count, np.sqrt((squares / count - (total / count) ** 2) / count)
    exact = mdp.policy_gradient(logits, gamma=1) / episode_length
    # Which worker takes which rollout differs from run to run, so the bound is wide enough for any draw.
    assert (np.abs(mean - exact) <= 5 * error + 1e-9).all()
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(exact), "too noisy to tell"


@either_way
@pytest.mark.parametrize("callback", [None, Watcher()], ids=["alone", "watched"])
def test_two_workers_share_one_adam_and_spend_the_budget_as_a2c_does(processes, callback):
    model = a3c(processes=processes, n_steps=4, learning_rate=lambda left: left / 100).learn(75, callback)
    assert (model.num_timesteps, model._n_updates) == (80, 20)
    assert {state["step"].item() for state in model.policy.optimizer.state.values()} == {20}
    assert model.policy.optimizer.state[model.policy.value_net.bias]["exp_avg_sq"].item() > 0
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(3 / 75 / 100)


def steps_by_env(model, budget):
    recorder = Watcher(
        lambda callback: list(zip(*(callback.locals[k] for k in ("env_indices", "actions", "new_obs")), strict=True))
    )
    model.learn(budget, recorder)
    return [step for call in recorder.seen for step in call]


def waiting_for(count, n_steps):
    """A reward function that blocks until another env has counted its steps."""

    def reward(*_):
        while count.value < n_steps:
            time.sleep(0.01)
        return 0.0

    return reward


def counting(count, then=lambda *_: 0.0):
    def reward(*_):
        count.value += 1
        return then()

    return reward


def test_a_blocked_env_holds_no_other_back():
    count = multiprocessing.RawValue("i")
    env = make_envs([lambda: Probe(reward=counting(count)), lambda: Probe(reward=waiting_for(count, 596))])
    assert Counter(index for index, *_ in steps_by_env(a3c(env, n_steps=4), 600))[0] >= 596


def test_workers_and_later_calls_draw_different_numbers():
    counts = [multiprocessing.RawValue("i") for _ in range(2)]
    # Each waits for the other's first step, so both have a rollout.
    rewards = [counting(own, waiting_for(other, 1)) for own, other in (counts, counts[::-1])]
    model = a3c(make_envs([lambda reward=reward: Probe(reward=reward) for reward in rewards]), n_steps=64)
    calls = []
    for _ in range(2):
        counts[0].value = counts[1].value = 0
        calls.append(steps_by_env(model, 128))
    for column in (1, 2):
        streams = {tuple(step[column] for step in steps if step[0] == index) for steps in calls for index in (0, 1)}
        assert [len(stream) for stream in streams] == [64] * 4


def test_workers_that_take_turns_are_repeatable():
    np.testing.assert_equal(*(snapshot(a3c(processes=False).learn(64)) for _ in range(2)))


def test_a_copy_of_a_model_that_has_learned_goes_on_as_the_original():
    model = a3c(processes=False).learn(64)
    twin = copy.deepcopy(model)
    np.testing.assert_equal(snapshot(twin.learn(64)), snapshot(model.learn(64)))


def test_a_dummy_vec_env_takes_turns_and_says_how_to_get_processes():
    with in_turn("DummyVecEnv.*n_workers=.*SubprocVecEnv"):
        assert a3c(make_vec_env(Probe, 2)).learn(64).num_timesteps == 64


def test_n_workers_needs_something_to_make_envs_from():
    with pytest.raises(ValueError, match=r"n_workers=3.*env id or a function"):
        A3C("MlpPolicy", Probe(), n_workers=3)
    with pytest.raises(ValueError, match="n_workers must be a whole number"):
        A3C("MlpPolicy", "CartPole-v1", n_workers=0)


def test_load_and_set_env_make_as_many_envs(tmp_path):
    a3c("CartPole-v1").learn(32).save(tmp_path / "model")
    model = A3C.load(tmp_path / "model", "CartPole-v1")
    model.set_env("CartPole-v1")
    assert model.learn(32).n_envs == 2
    assert A3C.load(tmp_path / "model", "CartPole-v1", n_workers=3).learn(48).n_envs == 3


@pytest.mark.parametrize("method", ["train", "update"])
def test_a_subclass_gets_the_calls_that_it_overrides(method):
    calls = []
    own = {method: lambda *arguments: calls.append(getattr(A3C, method)(*arguments))}
    with in_turn(f"{method} is overridden"):
        type("Mine", (A3C,), own)("MlpPolicy", Probe, n_workers=2, n_steps=8).learn(64)
    assert len(calls) == 4
