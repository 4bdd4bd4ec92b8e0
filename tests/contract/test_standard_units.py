"""A task is learned alike in any units, by statistics that the policy keeps."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import A3C, NPG
from sb3_ac_family.nets.units import Standardize
from tests.contract.case import for_cases
from tests.networks import randomize
from tests.probes import Probe, Recorder, same, weights

PLAIN, ANY = spaces.Box(-1, 1, (2,)), spaces.Box(-np.inf, np.inf, (2,))
SCALE, SHIFT = np.float32([512, 1 / 64]), np.float32([1024, 0])
POINTS = np.float32([[-0.8, 0.5], [0.1, -0.9], [0.7, 0.7]])
with_networks = for_cases(lambda case: case.has_networks)
on_policy = for_cases(lambda case: case.has_networks and case.takes(spaces.Discrete(2)))


def tracking(reward_scale=1.0):
    """The best action is the mean of the observation."""
    return Probe(PLAIN, spaces.Box(-1, 1, (1,)), lambda s, a: -reward_scale * float(a[0] - s.mean()) ** 2)


def in_other_units(env):
    return gym.wrappers.TransformObservation(env, lambda x: x * SCALE + SHIFT, ANY)


def scalers(model):
    return [module for module in model.policy.modules() if isinstance(module, Standardize)]


def greedy(model, observations):
    return model.predict(observations, deterministic=True)[0]


@with_networks
@pytest.mark.parametrize("reward_scale", [2.0**-20, 2.0**20])
def test_other_units_give_the_same_policy(case, reward_scale):
    # PathwisePG's first update must come before its actor's first action. TD(λ)'s actor waits for one rollout.
    name = case.algorithm.__name__
    options = {"learning_starts": 24, "train_freq": 1} if name == "PathwisePG" else {}
    plain = case.model(tracking(), **options).learn(340 if "TD" in name else 48 if options else 96)
    other = case.model(in_other_units(tracking(reward_scale)), **options).learn(plain.num_timesteps)
    assert np.ptp(greedy(plain, POINTS)) > 0.01
    np.testing.assert_allclose(greedy(other, POINTS * SCALE + SHIFT), greedy(plain, POINTS), atol=2e-3)


@with_networks
def test_the_statistics_are_in_the_file(case, tmp_path):
    model = case.model(in_other_units(tracking())).learn(300)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    for loaded in (case.algorithm.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        assert same(greedy(loaded, POINTS * SCALE + SHIFT), greedy(model, POINTS * SCALE + SHIFT))
    for scaler in scalers(model):
        np.testing.assert_allclose((scaler.mean.numpy() - SHIFT) / SCALE, 0, atol=0.25)
        np.testing.assert_allclose(1 / scaler.inverse_std.numpy() / SCALE, 3**-0.5, rtol=0.25)


@on_policy
def test_the_statistics_stay_fixed_while_it_acts_and_at_a_rate_of_zero(case):
    model = case.model(tracking()).learn(256)
    recorder = Recorder(lambda callback: (callback.locals["n_steps"], scalers(callback.model)[0].mean.tolist()))
    model.learn(1400, recorder)
    moves = [step for (_, before), (step, now) in zip(recorder.seen, recorder.seen[1:], strict=False) if now != before]
    assert moves
    assert set(moves) == {0}
    if case.algorithm is not NPG:  # Its actor has no rate.
        model.learning_rate, before = 0, scalers(model)[0].mean.clone()
        assert th.equal(scalers(model.learn(2048))[0].mean, before)


@on_policy
def test_a_policy_that_was_trained_elsewhere_keeps_what_it_does(case):
    options = {"step_size": 1e-12} if case.algorithm is NPG else {}
    model = case.model(in_other_units(tracking()), learning_rate=0, **options)
    randomize(model.policy)
    for layer in (model.policy.mlp_extractor.policy_net[0], model.policy.mlp_extractor.value_net[0]):
        layer.weight.data /= th.tensor(SCALE)
    observations = th.tensor(POINTS * SCALE + SHIFT)
    before = model.policy(observations, deterministic=True)[0].detach()
    model.learn(getattr(model, "n_steps", 0))
    assert not scalers(model)[0].n_batches, "it keeps the units that it was trained in"
    assert np.ptp(before.numpy()) > 0.01
    np.testing.assert_allclose(model.policy(observations, deterministic=True)[0].detach(), before, atol=1e-4)


class Wandering(Probe):
    """Its observations are a constant, a rare spike, one that wakes late, and one whose spread grows and grows."""

    def __init__(self):
        super().__init__(spaces.Box(-np.inf, np.inf, (4,)), reward=lambda s, a: float(a == (s[3] > 0)))
        self.count = 0

    def observe(self):
        self.count += 1
        noise = self.np_random.normal(size=2)
        late = noise[0] * (1e3 if self.count > 1000 else 1e-3)
        self.observation = np.float32([7.7, self.np_random.random() < 0.003, late, noise[1] * 1.001**self.count])
        return self.observation


def test_moving_units_keep_npgs_bound_on_awkward_inputs():
    model, divergences = NPG("MlpPolicy", Wandering(), n_steps=256, target_kl=0.01, seed=0), []
    for _ in range(16):
        before = copy.deepcopy(model.policy)
        model.learn(256, reset_num_timesteps=False)
        observations = th.tensor(model.rollout_buffer.observations[:, 0])
        old, new = (policy.get_distribution(observations).distribution for policy in (before, model.policy))
        divergences.append(th.distributions.kl_divergence(old, new).mean().item())
    assert max(divergences) < 0.03
    assert 0.003 < np.median(divergences) < 0.013
    assert scalers(model)[0].inverse_std[0] == 0
    assert 1 / scalers(model)[0].inverse_std[2] > 100
    assert np.mean(greedy(model, observations.numpy()) == (observations[:, 3] > 0).numpy()) > 0.85


@on_policy
def test_only_real_valued_parts_are_standardised(case):
    image = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    space = spaces.Dict(a=spaces.Discrete(3), b=image, c=spaces.Box(100, 102, (2,)))
    model = case.model(Probe(space), "MultiInputPolicy").learn(32)
    assert {tuple(scaler.mean.round().tolist()) for scaler in scalers(model)} == {(101, 101)}


def test_rescaling_finds_a_part_among_the_features():
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(5, 9, (2, 2)), c=spaces.Box(-3, -1, (1,)))
    model = NPG("MultiInputPolicy", Probe(space, PLAIN), n_steps=32, target_kl=1e-12, seed=0).learn(32)
    randomize(model.policy)
    before, mean = greedy(model, observation := space.sample()), scalers(model)[0].mean.clone()
    np.testing.assert_allclose(greedy(model.learn(32), observation), before, atol=1e-4)
    assert not th.equal(scalers(model)[0].mean, mean)


class Opening(Probe):
    """Its observations are a hundred times wider after 600 steps."""

    count = 0

    def observe(self):
        self.count += 1
        self.observation = super().observe() * np.float32(1 if self.count > 600 else 0.01)
        return self.observation


@pytest.mark.parametrize("algorithm", [NPG, A3C])
def test_the_statistics_follow_a_task_that_opens_up(algorithm):
    env = Opening(PLAIN, reward=lambda s, a: float(a == (s[0] > 0.3 * s[1])))
    model = algorithm("MlpPolicy", env, n_steps=256, seed=0).learn(8000)
    assert (1 / scalers(model)[0].inverse_std > 0.1).all()


@on_policy
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_rewards_that_come_late_are_learned_alike_at_any_scale(case, scale):
    def chance(scale):
        env = Probe(spaces.Discrete(1), reward=lambda _, a: scale * a * (len(env.actions) > 300), length=1)
        policy = case.model(env).learn(360).policy
        return policy.get_distribution(th.zeros(1)).distribution.probs[0, 1].item()

    assert chance(1.0) > 0.51
    assert chance(scale) == pytest.approx(chance(1.0), abs=1e-3)


@on_policy
def test_a_frozen_first_layer_keeps_its_weights_and_its_inputs(case):
    model = case.model(tracking()).learn(300)
    layer, mean = model.policy.mlp_extractor.policy_net[0].requires_grad_(False), scalers(model)[0].mean.clone()
    weight = layer.weight.clone()
    model.learn(1400)
    assert th.equal(layer.weight, weight)
    assert th.equal(scalers(model)[0].mean, mean)


@with_networks
def test_vec_normalize_on_top(case):
    env = VecNormalize(make_vec_env(lambda: in_other_units(tracking())))
    model = case.model(env).learn(case.bandit_steps)
    points = np.float32([[-0.8, -0.8], [0.8, 0.8]])
    low, high = greedy(model, env.normalize_obs(points * SCALE + SHIFT)).ravel()
    assert high - low > 0.3


def test_a3cs_processes_share_one_set_of_statistics():
    model = A3C("MlpPolicy", lambda: in_other_units(tracking(1000.0)), n_workers=2, n_steps=32, seed=0).learn(4096)
    for scaler in scalers(model):
        np.testing.assert_allclose((scaler.mean.numpy() - SHIFT) / SCALE, 0, atol=0.2)
    assert 50 < model.value_unit < 5000
    low, high = greedy(model, np.float32([[-0.8, -0.8], [0.8, 0.8]]) * SCALE + SHIFT).ravel()
    assert high - low > 0.5


class Raw(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)

    def forward(self, observations):
        assert observations[:, 0].abs().max() > 100 or not observations.any()
        return (observations - th.tensor(SHIFT)) / th.tensor(SCALE)


@with_networks
def test_a_users_extractor_gets_the_envs_own_units(case):
    model = case.model(in_other_units(tracking()), policy_kwargs={"features_extractor_class": Raw})
    before = weights(model)
    assert not same(weights(model.learn(64)), before)
    assert not scalers(model)
