"""Derivatives through time, against sb3-contrib's own pass over the same weights and against exact answers."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ac_family import A3C, NPG, REINFORCE, QActorCritic
from sb3_ac_family.maths.arrays import PolicyInputs, to_numpy
from sb3_ac_family.maths.sequences import Sequences, in_sequences
from sb3_ac_family.nets import compiled, in_torch
from sb3_ac_family.nets.fisher import Fisher
from tests.algorithms.recording import RecordingOptimizer
from tests.networks import VECTOR, both_devices, both_paths, on_path, plain, randomize, vector
from tests.probes import Probe

SMALL = {"net_arch": [4], "lstm_hidden_size": 3}


def log_chances(policy, observations, state=None):
    """Of each action along one sequence, by sb3-contrib's code."""
    state = state or (th.zeros(policy.lstm_hidden_state_shape),) * 2
    distribution, _ = policy.get_distribution(th.as_tensor(observations), state, th.zeros(len(observations)))
    return distribution.distribution.logits


def gradient(number, parameters):
    return th.cat([part.ravel() for part in th.autograd.grad(number, parameters, retain_graph=True)]).numpy()


@pytest.mark.parametrize(("path", "n_layers"), [("NumPy", 1), ("torch", 1), ("torch", 2)])
@pytest.mark.parametrize("chunk", [4, 99])
def test_fisher_products_are_those_of_the_dense_matrix(path, n_layers, chunk, monkeypatch):
    for module in (compiled, in_torch):
        monkeypatch.setattr(module, "CHUNK_ROWS", chunk)
    model = NPG("MlpLstmPolicy", Probe(VECTOR, spaces.Discrete(3)), policy_kwargs=SMALL | {"n_lstm_layers": n_layers})
    policy, rng = on_path(path, model).policy, np.random.default_rng(0)
    randomize(policy, 0.7)
    observations, memory = (rng.normal(size=(12, width)).astype(np.float32) for width in (3, policy.memory_size))
    inputs = in_sequences(PolicyInputs(observations=observations, memory=memory), np.isin(range(12), [0, 2, 3]), 5)
    actor, scores, outputs = policy.networks().actor, [], []
    for start, stop in [(0, 2), (2, 3), (3, 8), (8, 12)]:
        state = th.as_tensor(memory[start, : 6 * n_layers]).reshape(n_layers, 2, 1, 3).unbind(1)
        outputs.append(
            log_p := log_chances(policy, observations[start:stop], tuple(part.contiguous() for part in state))
        )
        scores += [float(entry.detach().exp()) ** 0.5 * gradient(entry, actor.parameters) for entry in log_p.ravel()]
    π, v = actor.linearize(inputs), rng.normal(size=actor.size).astype(np.float32)
    for found in (π.outputs, actor(inputs)):
        np.testing.assert_allclose(policy.distribution.log_probabilities(found), th.cat(outputs).detach(), atol=1e-5)
    product = to_numpy(Fisher(π, policy.distribution).product(actor.own(v)))
    np.testing.assert_allclose(product, np.transpose(scores) @ (scores @ v) / 12, atol=1e-5)


def test_a_sample_takes_whole_sequences():
    inputs = in_sequences(PolicyInputs(memory=np.zeros((9, 1))), np.isin(range(9), [0, 1, 7]), 4)
    assert Sequences(inputs).rows(np.array([3, 1, 0])).tolist() == [7, 8, 1, 2, 3, 4, 0]


class Secret(gym.Env):
    """Shows a coin, then nothing. The first of three actions pays itself, and the last 2 for naming the coin."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.time = int(self.np_random.integers(2)), 0
        return self.coin, {}

    def step(self, action):
        self.time += 1
        return 2, [action, 0, 2 * (action == self.coin)][self.time - 1], self.time == 3, False, {}


@pytest.mark.parametrize(
    ("kind", "options"),
    [(REINFORCE, {"n_steps": 10, "baseline": False}), (A3C, {"n_steps": 30, "gae_lambda": 1, "processes": False})],
)
def test_the_mean_is_the_exact_gradient_over_histories(kind, options):
    kwargs = plain(**SMALL, optimizer_class=RecordingOptimizer)
    env = make_vec_env(Secret, 10)
    model = kind("MlpLstmPolicy", env, gamma=1, normalize_advantage=False, seed=0, policy_kwargs=kwargs, **options)
    policy = model.policy
    randomize(policy, 0.8)
    value = 0
    for coin, *actions in product(range(2), repeat=4):
        log_p = log_chances(policy, [coin, 2, 2])[range(3), actions].sum()
        value += log_p.exp() / 2 * (actions[0] + 2 * (actions[2] == coin))
    weights = policy.lstm_actor.weight_ih_l0
    exact = gradient(value, [weights])
    model.learn(24_000)
    samples = 3 * np.array(policy.optimizer.ascents[weights]).transpose(0, 2, 1).reshape(40, -1, weights.numel()).mean(
        1
    )
    error = samples.std(0, ddof=1) / np.sqrt(40)
    assert (np.abs(samples.mean(0) - exact) <= 4 * error + 1e-7).all()
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(exact), "too noisy to tell"


@both_paths
@pytest.mark.parametrize(
    "options", [{}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}], ids=str
)
def test_state_is_carried_across_rollouts_and_into_a_time_limit(path, options):
    env = Probe(VECTOR, length=5, ending="truncated")
    kwargs = plain(**SMALL, **options, optimizer_class=RecordingOptimizer)
    model = QActorCritic("MlpLstmPolicy", env, n_steps=3, gamma=0.5, gae_lambda=0, policy_kwargs=kwargs)
    policy = model.policy if "shared_lstm" in options else on_path(path, model).policy
    randomize(policy, 0.8)
    model.learn(6)
    rollout, state = model.rollout_buffer, (th.zeros(1, 1, 3),) * 2
    first, second = (th.as_tensor(np.array(part)) for part in (env.observations[:6], env.observations[6:]))
    with th.no_grad():
        V, later = (policy.predict_values(part, state, th.zeros(len(part))).ravel() for part in (first, second))
        log_p = th.cat([log_chances(policy, first)[3:5], log_chances(policy, second)[:1]])
    np.testing.assert_allclose(rollout.values[:, 0], [V[3], V[4], later[0]], atol=1e-5)
    np.testing.assert_allclose(
        rollout.returns[:, 0] - rollout.rewards[:, 0], [V[4] / 2, V[5] / 2, later[1] / 2], atol=1e-5
    )
    np.testing.assert_allclose(rollout.log_probs[:, 0], log_p[range(3), rollout.choices.ravel()], atol=1e-5)


@both_devices
@pytest.mark.parametrize("kind", [NPG, REINFORCE, QActorCritic, A3C])
def test_torch_makes_the_updates_that_numpy_does(kind, device):
    def change(path, device):
        env = make_vec_env(lambda: Probe(VECTOR, spaces.Box(-2, 4, (2,)), length=5, ending="truncated"), 2)
        options = {NPG: {"cg_max_steps": 3}, A3C: {"processes": False}}.get(kind, {})
        kwargs = SMALL | {"optimizer_kwargs": {"eps": 1e-2}}
        model = kind("MlpLstmPolicy", env, seed=0, n_steps=8, device=device, policy_kwargs=kwargs, **options)
        th.manual_seed(0)
        randomize(model.policy)
        start = vector(model.policy)
        return vector((on_path(path, model) if device == "cpu" else model).learn(32).policy) - start

    expected = change("NumPy", "cpu")
    np.testing.assert_allclose(change("torch", device), expected, rtol=1e-2, atol=2e-6 + 1e-3 * np.abs(expected).max())
