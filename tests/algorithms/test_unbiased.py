"""With the true critic put in, the mean of every sampled gradient is the exact gradient."""

from functools import cache

import numpy as np
import pytest
from scipy.special import softmax

from sb3_ac_family import REINFORCE, QActorCritic, TDLambdaActorCritic
from sb3_ac_family.envs import FiniteMDPVecEnv
from tests.algorithms.recording import FROZEN_TABLE, ascents, small_mdp
from tests.probes import set_table

MDP = small_mdp()
LOGITS = np.array([[0.5, -0.5], [0.0, 0.7], [-0.3, 0.1], [0, 0]])
POLICY = softmax(LOGITS, axis=1)
EPISODE_LENGTH = MDP.solver.visits(POLICY, 1.0)[:3].sum()
RAW_Q = {"normalize_advantage": False, "n_critic_updates": 1, "gamma": 1}
RAW_RETURNS = {"normalize_advantage": False, "gamma": 0.7}
WEIGHTS = {
    "total return": (REINFORCE, {"return_to_go": False, "baseline": False, **RAW_RETURNS}),
    "return to go": (REINFORCE, {"baseline": False, "discount_weights": True, **RAW_RETURNS}),
    "less the mean": (REINFORCE, {"learned_baseline": False, "discount_weights": True, **RAW_RETURNS}),
    "less V": (REINFORCE, {"discount_weights": True, **RAW_RETURNS}),
    "less V, undiscounted": (REINFORCE, RAW_RETURNS | {"gamma": 1}),
    "Q": (QActorCritic, {"baseline": False, "dueling": False, **RAW_Q}),
    "Q less V": (QActorCritic, {"dueling": False, **RAW_Q}),
    "dueling Q": (QActorCritic, {"baseline": False, **RAW_Q}),
    "dueling Q less V": (QActorCritic, RAW_Q),
    "TD error": (TDLambdaActorCritic, {"gae_lambda": 0, "discount_weights": True, "gamma": 0.7}),
    "traces": (TDLambdaActorCritic, {"gae_lambda": 0.8, "discount_weights": True, "gamma": 0.7}),
}


@cache
def sampled_gradients(name):
    """Per episode, from 40 stretches of experience, and the exact gradient."""
    algorithm, options = WEIGHTS[name]
    steps = 20_000
    if algorithm is TDLambdaActorCritic:
        env = FiniteMDPVecEnv(MDP, 4)
    else:
        env, options, steps = FiniteMDPVecEnv(MDP, 50), {"n_steps": 10, **options}, 100_000
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs=FROZEN_TABLE, **options)
    exact = MDP.evaluate(POLICY, gamma=options["gamma"])
    set_table(model.policy.action_net, LOGITS)
    set_table(model.policy.value_net, exact.v)
    if algorithm is QActorCritic:
        set_table(model.policy.q_net[-1], exact.q)
    model.learn(steps)
    stretches = ascents(model, model.policy.action_net).reshape(40, -1, 4, 2).mean(1)
    return stretches * EPISODE_LENGTH, MDP.policy_gradient(LOGITS, gamma=options["gamma"])


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_mean_is_the_exact_gradient(name):
    samples, exact = sampled_gradients(name)
    error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    assert (np.abs(samples.mean(0) - exact) <= 4 * error + 1e-9).all()
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(exact), "too noisy to tell"


@pytest.mark.parametrize(
    "names", [("total return", "return to go", "less the mean"), ("return to go", "less V"), ("Q", "Q less V")]
)
def test_each_refinement_lowers_the_variance(names):
    variances = [sampled_gradients(name)[0].var(0).sum() for name in names]
    assert variances == sorted(variances, reverse=True)
