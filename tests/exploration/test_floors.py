"""The floors under a policy's entropy, against exact answers."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import entropy

from benchmarks.tasks import WideBounds
from sb3_ac_family import A3C, NPG, REINFORCE
from sb3_ac_family.maths.distributions import ENTROPY_PULL, STD_PULL, Bernoulli, Categorical, Gaussian, Mixed
from tests.probes import Probe

LOGITS = np.array([[0.1, 0.0, -0.1], [4.0, 0.0, -1.0], [12.0, 1.0, 0.0]])


@pytest.mark.parametrize("own", [np.asarray, th.as_tensor], ids=["NumPy", "torch"])
def test_the_pull_is_the_gradient_of_its_penalty(own):
    logits, floor = th.tensor(LOGITS, requires_grad=True), 0.5 * np.log(3)
    H = th.distributions.Categorical(logits=logits).entropy().clamp(max=floor)
    (expected,) = th.autograd.grad(ENTROPY_PULL * (floor * H.log() - H).sum(), logits)
    pull = np.asarray(Categorical([3]).floor_gradient(own(LOGITS), 0.5, 0.0))
    np.testing.assert_allclose(pull, expected, atol=1e-9)
    assert not pull[0].any()
    assert pull[2, 0] < -0.09, "it does not fade as the policy becomes deterministic"


def test_the_floor_is_a_share_of_what_the_mask_allows():
    three, bits = Categorical([3]), Bernoulli(2)
    masked = three.restricted(LOGITS, np.array([[False, False, True]] * 2 + [[False, True, True]]))
    pull = three.floor_gradient(masked, 0.9, 0.0)
    np.testing.assert_allclose(pull[:2, :2], Categorical([2]).floor_gradient(LOGITS[:2, :2], 0.9, 0.0))
    assert not pull[:, 2].any()
    assert not pull[2].any()
    masked = bits.restricted(LOGITS[:, :2], np.array([[False, False, True, False]] * 3))
    np.testing.assert_allclose(bits.floor_gradient(masked, 0.9, 0.0)[:2, 0], pull[:2, 0] * [0, 1], atol=1e-9)


def test_each_part_of_a_mixed_action_has_its_own_floor():
    reals = np.column_stack([np.ones(3), np.log([0.5, 0.36, 0.01])])
    pull = Mixed(Categorical([3]), Gaussian(1)).floor_gradient(np.hstack([LOGITS, reals]), 0.5, 0.4)
    np.testing.assert_allclose(pull[:, :3], Categorical([3]).floor_gradient(LOGITS, 0.5, 0.0))
    np.testing.assert_allclose(pull[:, 3:], [[0, 0], [0, 0.4 * STD_PULL], [0, STD_PULL]])


def test_a_bandit_settles_where_the_pull_balances_the_reward():
    def ascent(logit):
        """Standardised advantages give the gradient √(p(1 − p)) to the better arm's logit."""
        p = expit(logit)
        return np.sqrt(p * (1 - p)) - ENTROPY_PULL * (0.9 * np.log(2) / entropy([p, 1 - p]) - 1) * logit * p * (1 - p)

    env = Probe(spaces.Discrete(1), length=1)
    model = NPG("MlpPolicy", env, n_steps=512, entropy_floor=0.9, n_critic_updates=0, seed=0).learn(15_000)
    assert model.action_probabilities(0)[1] == pytest.approx(expit(brentq(ascent, 1, 9)), abs=0.015)


@pytest.mark.parametrize("algorithm", [NPG, REINFORCE, A3C])
def test_rewards_that_are_noise_leave_the_entropy_at_the_floor(algorithm):
    def final_entropy(floor):
        rng, steps = np.random.default_rng(0), {"target_kl": 0.05} if algorithm is NPG else {"learning_rate": 0.02}
        env = Probe(spaces.Discrete(3), spaces.Discrete(4), lambda *_: rng.normal(), length=1)
        model = algorithm("MlpPolicy", env, n_steps=64, entropy_floor=floor, seed=0, **steps).learn(6000)
        return entropy(model.action_probabilities(np.arange(3)), axis=1).mean() / np.log(4)

    assert final_entropy(0) < 0.5 < final_entropy(0.7)


def test_sigma_is_held_where_it_costs_little_beside_the_rest():
    def final_share(std_floor):
        rng = np.random.default_rng(0)
        env = Probe(spaces.Discrete(1), spaces.Box(-1, 1), lambda _, a: rng.normal(0, 0.5) - a[0] ** 2, length=1)
        model = NPG("MlpPolicy", env, n_steps=256, std_floor=std_floor, n_critic_updates=0, seed=0).learn(10_000)
        return np.exp(model.policy.log_std.item() - model.policy.log_std_init)

    assert final_share(0) < 0.3 < 0.35 < final_share(0.45) < 0.5


def test_sigma_falls_through_the_floor_where_the_bounds_are_far_too_wide():
    model = NPG("MlpPolicy", WideBounds(), n_steps=256, n_critic_updates=0, seed=0).learn(13_000)
    assert model.policy.log_std.exp().max() < 0.03


def test_plain_sgd_keeps_the_step_of_the_textbook():
    model = REINFORCE("MlpPolicy", Probe(), policy_kwargs={"optimizer_class": th.optim.SGD})
    assert model.entropy_floor == model.std_floor == model.novelty_coef == 0
