import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import softmax

from sb3_ac_family import QActorCritic
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.maths.action_features import action_features, mean_action_features
from sb3_ac_family.maths.arrays import to_numpy
from tests.algorithms.recording import FROZEN_TABLE, ascents, small_mdp
from tests.networks import plain
from tests.probes import Probe, same, set_table, weights


@pytest.mark.parametrize("dueling", [True, False])
@pytest.mark.parametrize("gae_lambda", [0, 1])
def test_the_critics_reach_the_exact_values(dueling, gae_lambda):
    mdp, logits = small_mdp(), np.array([[0.5, -0.5], [0, 0.5], [0, 0], [0, 0]])
    model = QActorCritic(
        "MlpPolicy", FiniteMDPVecEnv(mdp, 128), n_steps=8, gamma=0.8, gae_lambda=gae_lambda, dueling=dueling,
        learning_rate="lin_0.03", n_critic_updates=4, seed=0, policy_kwargs=plain(net_arch=[]),
    )  # fmt: skip
    set_table(model.policy.action_net, logits)
    model.policy.action_net.requires_grad_(False)
    model.learn(150_000)
    exact, states = mdp.evaluate(softmax(logits, axis=1), gamma=0.8), np.arange(3)
    networks = model.policy.networks()
    values, q_values = (to_numpy(network(states)) for network in (networks.critic, networks.action_critic))
    if dueling:
        q_values = values + q_values - (q_values * exact.policy[:3]).sum(1, keepdims=True)
    np.testing.assert_allclose(values[:, 0], exact.v[:3], atol=0.1)
    np.testing.assert_allclose(q_values, exact.q[:3], atol=0.15)


def test_the_weight_is_the_learned_q_and_not_the_reward():
    env = Probe(spaces.Discrete(1), reward=lambda _, action: 100.0 * action, length=1)
    model = QActorCritic("MlpPolicy", env, n_steps=16, normalize_advantage=False, seed=0, policy_kwargs=FROZEN_TABLE)
    set_table(model.policy.action_net, [[0, 0]])
    set_table(model.policy.q_net[-1], [[1, 0]])
    np.testing.assert_allclose(ascents(model.learn(16), model.policy.action_net), [[[0.25, -0.25]]])


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(-1, 1, (2,))])
def test_mean_action_features_are_exact(space):
    policy, rng, n = QActorCritic("MlpPolicy", Probe(action_space=space)).policy, np.random.default_rng(0), 50_000
    distribution = policy.distribution
    outputs = np.tile(rng.normal(size=policy.networks().actor(np.zeros(1, int)).shape), (n, 1))
    sampled = action_features(distribution, distribution.sample(outputs, distribution.noise(rng, (n,))))
    error = np.abs(sampled.mean(0) - mean_action_features(distribution, outputs[:1]))
    assert (error <= 4 * sampled.std(0) / np.sqrt(n) + 1e-4).all()


def test_q_is_of_the_executed_action():
    env = Probe(spaces.Discrete(1), spaces.Box(-1, 1), lambda _, action: 2 * action[0] - action[0] ** 2, length=1)
    options = plain(net_arch=[], log_std_init=0.0)  # A third of the samples are clipped.
    model = QActorCritic(
        "MlpPolicy",
        env,
        n_steps=32,
        dueling=False,
        learning_rate="lin_0.02",
        n_critic_updates=4,
        seed=0,
        policy_kwargs=options,
    )
    model.policy.action_net.requires_grad_(False)
    model.policy.log_std.requires_grad_(False)
    np.testing.assert_allclose(
        model.learn(1920).policy.networks().action_critic(np.zeros(1, int)), [[0, 2, -1]], atol=0.02
    )


@pytest.mark.parametrize(("mean", "penalty", "pull"), [(6, 1, -5), (-6, 0.5, 2.5), (6, 0, 0), (0.9, 1, 0)])
def test_only_a_mean_beyond_the_bounds_is_pulled_back(mean, penalty, pull):
    def ascent(penalty):
        model = QActorCritic(
            "MlpPolicy", Probe(spaces.Discrete(1), spaces.Box(-1, 1)), n_steps=16, dueling=False,
            saturation_penalty=penalty, normalize_advantage=True, seed=0, policy_kwargs=FROZEN_TABLE,
        )  # fmt: skip
        set_table(model.policy.action_net, [[mean]])
        set_table(model.policy.q_net[-1], [[0, 1, 0]])
        return ascents(model.learn(16), model.policy.action_net).item()

    assert ascent(penalty) - ascent(0) == pytest.approx(pull, abs=1e-5)


def test_shared_first_layers(tmp_path):
    model = QActorCritic(
        "MlpPolicy", Probe(), n_steps=16, learning_rate=1e-3, seed=0, policy_kwargs=plain(shared_arch=[8], net_arch=[4])
    )
    policy = model.policy
    networks = policy.networks()
    actor, critic, q = (set(each.parameters) for each in (networks.actor, networks.critic, networks.action_critic))
    assert [tuple(p.shape) for p in policy.parameters() if p in actor & critic & q] == [(8, 3), (8,)]
    model.learn(800).save(tmp_path / "model")
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == [1, 1, 1]
    assert same(weights(QActorCritic.load(tmp_path / "model")), weights(model))
