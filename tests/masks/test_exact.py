"""Gradients, entropy, KL and Fisher matrix are those of the masked distribution."""

from dataclasses import replace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from scipy.special import softmax

from sb3_ac_family import A3C, NPG, REINFORCE, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.envs import FiniteMDPVecEnv
from sb3_ac_family.maths.arrays import PolicyInputs, to_numpy
from sb3_ac_family.nets.fisher import Fisher
from tests.algorithms.recording import FROZEN_TABLE, ascents
from tests.mdp.random_mdps import random_mdp
from tests.networks import ACTION_KINDS, both_paths, on_path, plain, random_policy
from tests.probes import set_table

MASKS = np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 1]], bool)
MDP = replace(random_mdp(3, n_actions=3), action_masks=MASKS)
LOGITS = np.array([[0.5, 2.0, -0.5], [0.0, 0.7, 0.2], [3.0, -0.3, 0.1], [0, 0, 0]])
ALLOWED_LOGITS = np.where(MASKS, LOGITS, -1e3)
POLICY = softmax(ALLOWED_LOGITS, axis=1)
RAW = {"normalize_advantage": False, "n_steps": 10}


@pytest.mark.parametrize(
    ("kind", "options", "n_envs", "steps"),
    [
        (REINFORCE, RAW, 50, 100_000),
        (QActorCritic, RAW | {"n_critic_updates": 1, "baseline": False}, 50, 100_000),
        (A3C, RAW | {"processes": False, "n_steps": 500}, 2, 40_000),
        (TDLambdaActorCritic, {"gae_lambda": 0.5}, 16, 64_000),
    ],
)
def test_the_mean_is_the_exact_gradient(kind, options, n_envs, steps):
    model = kind("MlpPolicy", FiniteMDPVecEnv(MDP, n_envs), seed=0, gamma=1, policy_kwargs=FROZEN_TABLE, **options)
    exact = MDP.evaluate(POLICY)
    set_table(model.policy.action_net, LOGITS)
    set_table(model.policy.value_net, exact.v)
    if kind is QActorCritic:  # What a forbidden action seems to be worth must not enter the expectation.
        set_table(model.policy.q_net[-1], np.where(MASKS, exact.q, 99))
    model.learn(steps)
    samples = (
        ascents(model, model.policy.action_net).reshape(40, -1, 4, 3).mean(1) * MDP.solver.visits(POLICY, 1.0)[:3].sum()
    )
    error, gradient = samples.std(0, ddof=1) / np.sqrt(40), MDP.policy_gradient(ALLOWED_LOGITS)
    assert not samples[:, ~MASKS].any()
    assert (np.abs(samples.mean(0) - gradient) <= 4 * error + 1e-9).all()
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(gradient), "too noisy to tell"


@both_paths
def test_a_natural_step_moves_each_allowed_logit_by_its_advantage(path):
    options = {"step_size": 0.1, "cg_damping": 1e-4, "sub_sampling_factor": 1, "normalize_advantage": False}
    env = FiniteMDPVecEnv(MDP, 500)
    model = on_path(
        path,
        NPG("MlpPolicy", env, n_steps=200, gamma=1, gae_lambda=0, seed=0, policy_kwargs=plain(net_arch=[]), **options),
    )
    exact = MDP.evaluate(POLICY)
    set_table(model.policy.action_net, LOGITS)
    set_table(model.policy.value_net, exact.v)
    moved = model.learn(1).action_probabilities(np.arange(3))
    expected = softmax(ALLOWED_LOGITS + 0.1 * exact.q, axis=1)[:3]
    assert np.abs(expected - POLICY[:3]).max() > 0.01
    np.testing.assert_allclose(moved, expected, atol=0.0015)


@both_paths
@pytest.mark.parametrize("kind", ["Discrete", "MultiDiscrete", "MultiBinary"])
def test_the_formulas_agree_with_sb3_contribs_masked_distributions(kind, path):
    space, rng = ACTION_KINDS[kind], np.random.default_rng(0)
    policy = on_path(path, random_policy(action_space=space))
    masks = np.array(
        {"Discrete": [[1, 0, 1], [0, 0, 1]], "MultiDiscrete": [[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]]}.get(
            kind, [[1, 1, 0, 1, 1, 0], [1, 0, 1, 1, 1, 1]]
        ),
        bool,
    )
    observations, actor, distribution = (
        rng.normal(size=(2, 3)).astype(np.float32),
        policy.networks().actor,
        policy.distribution,
    )

    def reference():
        logits = policy.action_net(policy.mlp_extractor.forward_actor(th.as_tensor(observations)))
        logits = th.stack([0 * logits, logits], 2).flatten(1) if isinstance(space, spaces.MultiBinary) else logits
        theirs = make_masked_proba_distribution(space).proba_distribution(logits)
        theirs.apply_masking(masks)
        return theirs, th.cat(
            [part.logits for part in getattr(theirs, "distributions", None) or [theirs.distribution]], 1
        )

    def gradient(number):
        return th.cat([part.ravel() for part in th.autograd.grad(number, actor.parameters, retain_graph=True)]).numpy()

    theirs, log_p = reference()
    inputs = PolicyInputs(observations=observations, forbidden=~masks)
    π = actor.linearize(inputs)
    np.testing.assert_allclose(distribution.entropy(π.outputs), theirs.entropy().detach(), atol=1e-5)
    np.testing.assert_allclose(
        π.gradient(distribution.entropy_gradient(π.outputs)), gradient(theirs.entropy().sum()), atol=1e-5
    )
    scores = [float(entry.detach().exp()) ** 0.5 * gradient(entry) for entry in log_p[th.as_tensor(masks)]]
    v = rng.normal(size=actor.size).astype(np.float32)
    np.testing.assert_allclose(
        Fisher(π, distribution).product(actor.own(v)), np.transpose(scores) @ (scores @ v) / 2, atol=1e-4
    )
    actor.set_vector(actor.get_vector() + actor.own(v / 5))
    kl = (log_p.exp() * (log_p - reference()[1]) * th.as_tensor(masks)).sum(1).detach()
    np.testing.assert_allclose(to_numpy(distribution.kl(π.outputs, actor(inputs))), kl, atol=1e-5)
