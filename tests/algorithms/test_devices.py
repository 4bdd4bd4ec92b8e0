"""torch, on the CPU or on a GPU, makes the updates that NumPy does, with every kind of action."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ac_family import A3C, NPG, REINFORCE, PathwisePG, QActorCritic, TDLambdaActorCritic
from tests.networks import ACTION_KINDS, VECTOR, both_devices, on_path, randomize, vector
from tests.probes import Probe

SETTINGS = {
    NPG: {"n_steps": 8, "cg_max_steps": 3, "sub_sampling_factor": 2, "batch_size": 8},
    A3C: {"n_steps": 8, "processes": False},
    REINFORCE: {"n_steps": 8},
    QActorCritic: {"n_steps": 8},
    TDLambdaActorCritic: {"discount_weights": True},
}


def change_in_weights(algorithm, actions, path, device, observations=VECTOR, policy_kwargs=None, **options):
    env = make_vec_env(lambda: Probe(observations, actions, length=3, ending="truncated"), 2)
    # Adam's first steps would magnify the rounding of a gradient near 0, unless its eps is large.
    policy_kwargs = {"net_arch": [6], "optimizer_kwargs": {"eps": 1e-2}} | (policy_kwargs or {})
    model = algorithm("MlpPolicy", env, seed=0, device=device, policy_kwargs=policy_kwargs, **options)
    th.manual_seed(0)
    randomize(model.policy)
    start = vector(model.policy)
    (on_path(path, model) if device == "cpu" else model).learn(32)
    assert {parameter.device.type for parameter in model.policy.parameters()} == {device}
    return vector(model.policy) - start


def assert_same_update(algorithm, actions, device, **options):
    expected = change_in_weights(algorithm, actions, "NumPy", "cpu", **options)
    assert np.abs(expected).max() > 1e-4
    found = change_in_weights(algorithm, actions, "torch", device, **options)
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=2e-6 + 1e-3 * np.abs(expected).max())


@both_devices
@pytest.mark.parametrize("kind", ACTION_KINDS)
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_on_policy_classes(algorithm, kind, device):
    assert_same_update(algorithm, ACTION_KINDS[kind], device, ent_coef=0.1, **SETTINGS[algorithm])


@both_devices
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_observations_with_parts(algorithm, device):
    observations = spaces.Tuple([spaces.Discrete(3, start=1), VECTOR])
    assert_same_update(algorithm, spaces.Discrete(2), device, observations=observations, **SETTINGS[algorithm])


@both_devices
@pytest.mark.parametrize("options", [{}, {"stochastic_actor": True}, {"n_steps": 2, "tau": 0.5}], ids=str)
def test_pathwise_pg(options, device):
    options = {"learning_starts": 8, "batch_size": 8, "buffer_size": 64, "target_update_interval": 5} | options
    assert_same_update(PathwisePG, ACTION_KINDS["Box"], device, policy_kwargs={"n_critics": 2}, **options)
