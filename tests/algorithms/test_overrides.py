"""What a subclass may replace in a few lines, and the entropy bonus as a schedule."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ac_family import NPG, REINFORCE, QActorCritic, TDLambdaActorCritic
from tests.algorithms.recording import FROZEN_TABLE, ascents
from tests.networks import VECTOR, both_paths, on_path, plain, vector
from tests.probes import Clock, Probe, set_table


class OneStepNPG(NPG):
    def estimate_advantages(self, rollout, values, next_values):
        return rollout.rewards + self.gamma * next_values * ~rollout.terminated - values


class VanillaNPG(NPG):
    def solve(self, product, g, precondition):
        return g


def test_another_estimator_of_advantages():
    options = {"n_steps": 16, "seed": 0, "policy_kwargs": plain(net_arch=[4])}
    own, one_step, many_steps = (
        algorithm("MlpPolicy", Probe(ending="truncated"), gae_lambda=gae_lambda, **options).learn(48)
        for algorithm, gae_lambda in [(OneStepNPG, 1), (NPG, 0), (NPG, 1)]
    )
    np.testing.assert_allclose(vector(own.policy), vector(one_step.policy), atol=1e-6)
    assert not np.allclose(vector(own.policy), vector(many_steps.policy), atol=1e-3)


@pytest.mark.parametrize(("ending", "last"), [("truncated", 1 + 5 - 2), ("terminated", 1 - 2)])
def test_an_estimator_sees_the_value_at_a_time_limit(ending, last, tmp_path):
    model = OneStepNPG("MlpPolicy", Clock(length=2), n_steps=4, gamma=0.5, policy_kwargs=plain(net_arch=[]))
    set_table(model.policy.value_net, [4, 2, 10])
    model.save(tmp_path / "model")
    for each in (copy.deepcopy(model), OneStepNPG.load(tmp_path / "model")):
        each.set_env(Clock(length=2, ending=ending))
        assert each.learn(4).rollout_buffer.advantages[:, 0].tolist() == [1 + 1 - 4, last] * 2


def test_advantages_of_the_wrong_shape_are_refused():
    class Flat(NPG):
        def estimate_advantages(self, rollout, values, next_values):
            return rollout.rewards.ravel()

    with pytest.raises(ValueError, match=r"estimate_advantages.*\(4, 1\).*\(4,\)"):
        Flat("MlpPolicy", Probe(), n_steps=4).learn(4)


@both_paths
def test_another_solver(path):
    options = {"normalize_advantage": False, "n_critic_updates": 0, "ent_coef": 0, "policy_kwargs": plain(net_arch=[4])}
    model = on_path(path, VanillaNPG("MlpPolicy", Probe(VECTOR), n_steps=32, step_size=0.5, seed=0, **options))
    start = copy.deepcopy(model.policy)
    rollout = model.learn(32).rollout_buffer
    _, log_probs, _ = start.evaluate_actions(th.tensor(rollout.observations[:, 0]), th.tensor(rollout.actions.ravel()))
    objective = (th.tensor(rollout.advantages[:, 0]) * log_probs).mean()
    gradient = th.cat([g.ravel() for g in th.autograd.grad(objective, start.parameters(), materialize_grads=True)])
    np.testing.assert_allclose(vector(model.policy) - vector(start), 0.5 * gradient, atol=1e-6)


class RecordingNPG(NPG):
    def solve(self, product, g, precondition):
        self.policy.optimizer.ascents[self.policy.action_net.weight].append(g[None, :2])
        return 0 * g


@pytest.mark.parametrize("schedule", ["lin_0.4", lambda remaining: 0.4 * remaining], ids=["text", "function"])
@pytest.mark.parametrize("algorithm", [REINFORCE, QActorCritic, TDLambdaActorCritic, RecordingNPG])
def test_ent_coef_follows_a_schedule(algorithm, schedule, tmp_path):
    env = Probe(spaces.Discrete(1), reward=lambda *_: 0.0, length=1)
    options = {} if algorithm is TDLambdaActorCritic else {"n_steps": 1}
    algorithm("MlpPolicy", env, ent_coef=schedule, seed=0, policy_kwargs=FROZEN_TABLE, **options).save(tmp_path / "m")
    model = algorithm.load(tmp_path / "m", env)
    set_table(model.policy.action_net, [[np.log(3), 0]])
    slope = -0.75 * 0.25 * np.log(3)  # Of the entropy, in the first logit.
    found = ascents(model.learn(4), model.policy.action_net)[:, 0, 0]
    np.testing.assert_allclose(found, slope * np.array([0.4, 0.3, 0.2, 0.1]), rtol=1e-5)
