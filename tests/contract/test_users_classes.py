"""A user's policy class acts, trains and predicts by one function, and a user's algorithm class works as ours do."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ac_family import NPG, PathwisePG
from sb3_ac_family.core.policy_gradient import PolicyGradientAlgorithm
from tests.contract.case import case_of, each_policy_class, for_cases, from_rollouts
from tests.probes import same, weights

VECTOR, TORQUE = spaces.Box(-1, 1, (2,)), spaces.Box(-2, 2, (1,))
METHODS = ("forward", "evaluate_actions", "_predict")


def mirroring(*methods):
    """A policy class that passes −obs to each of these methods."""

    def mirrored(name):
        return lambda self, obs, *args, **kwargs: getattr(super(kind, self), name)(-obs, *args, **kwargs)

    kind = type("Mirrored", (ActorCriticPolicy,), {name: mirrored(name) for name in methods})
    return kind


@from_rollouts
@pytest.mark.parametrize("actions", [spaces.Discrete(2), TORQUE], ids=["Discrete", "Box"])
def test_a_policy_is_trained_with_its_overrides(case, actions):
    bare = {"policy_kwargs": {"standardize": False, "layer_norm": False}}  # What a user's class gets by default.
    overriding = case.model(case.env(VECTOR, actions), mirroring(*METHODS), policy_kwargs={}).learn(32)
    mirrored = gym.wrappers.TransformObservation(case.env(VECTOR, actions), np.negative, VECTOR)
    plain = case.model(mirrored, **bare).learn(32)
    observations = th.linspace(-1, 1, 10).reshape(5, 2)
    with th.no_grad():
        for found, wanted in zip(overriding.policy(observations, True), plain.policy(-observations, True), strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.parametrize("actions", [spaces.Discrete(2), TORQUE], ids=["Discrete", "Box"])
@pytest.mark.parametrize(
    "methods",
    [*([name] for name in METHODS), METHODS[:2], METHODS[1:], ["get_distribution"], ["extract_features"]],
    ids="+".join,
)
def test_overrides_that_disagree_are_refused_by_name(actions, methods):
    case = case_of("NPG")
    with pytest.raises(ValueError, match=r"Mirrored\.\w+ disagrees"):
        case.model(case.env(VECTOR, actions), mirroring(*methods)).learn(64)


class Narrow(DiagGaussianDistribution):
    def sample(self):
        return self.mode()


@each_policy_class
@pytest.mark.parametrize("kind", [Narrow, SquashedDiagGaussianDistribution])
def test_an_unknown_distribution_is_refused_by_name(case, kind):
    class Own(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist = kind(1)
            super()._build(lr_schedule)

    with pytest.raises(ValueError, match=kind.__name__):
        case.model(case.env(VECTOR, TORQUE), Own)
    model = case.model(case.env(VECTOR, TORQUE))
    model.policy.action_dist = kind(1)
    with pytest.raises(ValueError, match=kind.__name__):
        model.learn(32)


@pytest.mark.parametrize("method", ["forward", "_predict", "predict", "obs_to_tensor"])
def test_a_pathwise_policy_that_predicts_otherwise_is_refused_by_name(method):
    base, case = PathwisePG.policy_aliases["MlpPolicy"], case_of("PathwisePG")
    kind = type("Mirrored", (base,), {method: lambda self, obs, *args: getattr(base, method)(self, -obs, *args)})
    with pytest.raises(ValueError, match=rf"Mirrored\.{method} "):
        case.model(case.env(VECTOR), kind).learn(32)


@for_cases()
def test_a_subclass_with_its_own_constructor(case, tmp_path):
    class Own(case.algorithm):
        def __init__(self, policy, env, extra=1, **kwargs):
            super().__init__(policy, env, **kwargs)
            self.extra = extra

    model = Own(case.policy, case.env(), extra=5, gamma=0.5, **case.settings).learn(32)
    model.save(tmp_path / "model")
    loaded = Own.load(tmp_path / "model", case.env())
    assert (loaded.extra, loaded.gamma) == (5, 0.5)
    assert same(weights(loaded), weights(model))
    assert Own.load(tmp_path / "model", extra=7).extra == 7
    loaded.learn(32)
    with pytest.raises(TypeError, match="Did you mean 'extra'"):
        Own(case.policy, case.env(), extre=5)


@pytest.mark.parametrize("base", [NPG, PolicyGradientAlgorithm])
def test_a_subclass_with_a_train_written_as_for_sb3(base, tmp_path):
    class HandWritten(base):
        def train(self):
            self.policy.set_training_mode(True)
            self._update_learning_rate(self.policy.optimizer)
            for data in self.rollout_buffer.get(16):
                values, log_probs, _ = self.policy.evaluate_actions(data.observations, data.actions)
                loss = ((data.returns - values.flatten()) ** 2 - data.advantages * log_probs).mean()
                self.policy.optimizer.zero_grad()
                loss.backward()
                self.policy.optimizer.step()

    env = case_of("NPG").env(spaces.Discrete(1), spaces.Box(10, 20, (1,)), reward=lambda _, a: a[0] - 15.0, length=1)
    model = HandWritten("MlpPolicy", env, n_steps=32, learning_rate=0.01, seed=0).learn(192)
    assert model.predict(0, deterministic=True)[0] > 18
    model.save(tmp_path / "model")
    assert same(weights(HandWritten.load(tmp_path / "model")), weights(model))
