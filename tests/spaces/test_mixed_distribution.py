"""The gradient, the KL divergence and the Fisher matrix of a choice with a real number, by exact quadrature."""

import numpy as np
import pytest
import torch as th
from scipy import special, stats

from sb3_ac_family.maths.action_features import action_features, mean_action_features
from sb3_ac_family.maths.arrays import to_numpy
from sb3_ac_family.maths.distributions import Categorical, Gaussian, Mixed
from sb3_ac_family.nets.fisher import Fisher
from tests.networks import VECTOR, both_paths, on_path, random_policy
from tests.spaces.tasks import HYBRID

MIXED = Mixed(Categorical([3]), Gaussian(1))
Z, OTHER = np.array([[0.3, -1.0, 0.8, 0.2, -0.4], [-0.5, 0.1, 0.0, 0.6, 0.1]])


def log_density(z, actions):
    return special.log_softmax(z[:3])[actions[:, 0].astype(int)] + stats.norm.logpdf(actions[:, 1], z[3], np.exp(z[4]))


def quadrature(z):
    """Actions and weights that give the exact mean of any polynomial in the number, of degree 39 or less."""
    nodes, weights = special.roots_hermitenorm(20)
    actions = np.array([(option, z[3] + np.exp(z[4]) * node) for option in range(3) for node in nodes])
    return actions, np.outer(special.softmax(z[:3]), weights / weights.sum()).ravel()


def derivative(function, z):
    return np.stack([(function(z + step) - function(z - step)) / 2e-6 for step in 1e-6 * np.eye(len(z))], axis=-1)


def test_the_score_gives_the_exact_gradient_of_a_reward():
    def mean_reward(z):
        return special.softmax(z[:3]) @ [0, 1, 2] * (z[3] ** 2 + np.exp(2 * z[4]))

    actions, weights = quadrature(Z)
    rows, rewards = np.tile(Z, (len(actions), 1)), actions[:, 0] * actions[:, 1] ** 2
    np.testing.assert_allclose(MIXED.log_prob(rows, actions), log_density(Z, actions))
    np.testing.assert_allclose(weights * rewards @ MIXED.score(rows, actions), derivative(mean_reward, Z), atol=1e-7)


def test_the_kl_divergence_and_the_entropy_are_those_of_the_joint_distribution():
    def entropy(z):
        actions, weights = quadrature(z)
        return -weights @ log_density(z, actions)

    actions, weights = quadrature(Z)
    assert MIXED.kl(Z[None], OTHER[None]) == pytest.approx(-entropy(Z) - weights @ log_density(OTHER, actions))
    assert MIXED.entropy(Z[None]) == pytest.approx(entropy(Z))
    np.testing.assert_allclose(MIXED.entropy_gradient(Z[None])[0], derivative(entropy, Z), atol=1e-7)


@both_paths
def test_a_networks_fisher_matrix_is_the_covariance_of_its_scores(path):
    actor = on_path(path, random_policy(VECTOR, HYBRID)).networks().actor
    state = actor.own(np.float32([[0.3, -0.2, 0.9]]))
    π = actor.linearize(state)
    z = to_numpy(π.outputs)[0].astype(float)
    jacobian = np.stack([to_numpy(π.gradient(actor.own(row[None]))) for row in np.eye(5, dtype=np.float32)])
    actions, weights = quadrature(z)
    scores = derivative(lambda z: log_density(z, actions), z) @ jacobian
    v = np.random.default_rng(0).normal(size=actor.size).astype(np.float32)
    found = Fisher(π, MIXED).product(actor.own(v))
    np.testing.assert_allclose(to_numpy(found), scores.T @ (weights * (scores @ v)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("real", [Gaussian(1), Gaussian(1, low=-1e4, high=1e4), Gaussian(1, low=-1, high=1e4)])
def test_samples_follow_the_masked_distribution_and_its_mean_features(real):
    mixed, n = Mixed(Categorical([3]), real), 40_000
    outputs = mixed.restricted(np.tile(Z, (n, 1)), np.tile([False, True, False], (n, 1)))
    actions = mixed.sample(outputs, mixed.noise(np.random.default_rng(0), (n,)))
    features = action_features(mixed, actions)
    error = features.mean(0) - mean_action_features(mixed, outputs[:1])[0]
    assert (np.abs(error) <= 4 * features.std(0) / np.sqrt(n) + 1e-12).all()
    assert set(actions[:, 0]) == {0, 2}


def test_sb3s_methods_of_the_policy_give_the_same_density():
    policy, states = random_policy(VECTOR, HYBRID), th.randn(4, 3)
    choices, _, log_probs = policy(states)
    z = policy.networks().actor(states.numpy())
    wanted = [log_density(row, choice[None])[0] for row, choice in zip(z, to_numpy(choices), strict=True)]
    np.testing.assert_allclose(to_numpy(log_probs), wanted, rtol=1e-4)
    np.testing.assert_allclose(to_numpy(policy.evaluate_actions(states, choices)[1]), wanted, rtol=1e-4)
