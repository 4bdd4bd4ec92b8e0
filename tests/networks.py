"""Building policies whose networks a test can compute by hand, and choosing what computes them."""

import os

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ac_family.policies.actor_critic import MlpPolicy

VECTOR = spaces.Box(-1, 1, (3,))
ACTION_KINDS = {
    "Discrete": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(3),
    "Box": spaces.Box(-2, 4, (2,)),
    "integer Box": spaces.Box(0, 3, (2,), np.int64),
}
both_paths = pytest.mark.parametrize("path", ["NumPy", "torch"])
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
"""With "fake", the tests that need a GPU run on `tests/fake_device.py`."""
needs_gpu = pytest.mark.gpu
both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=needs_gpu)])


def plain(**options):
    """The `policy_kwargs` of an on-policy class for bare layers on the observations as they come."""
    return {"net_arch": [64, 64], "activation_fn": th.nn.Tanh, "standardize": False, "layer_norm": False} | options


def on_path(path, model):
    """The model or policy, computed by "NumPy" or by "torch". A hook that does nothing rules out NumPy."""
    policy = getattr(model, "policy", model)
    if path == "torch":
        policy.register_forward_hook(lambda *_: None)
    assert policy.networks().in_numpy == (path == "NumPy")
    return model


def randomize(module, std=0.3):
    """Critics start at 0 and actors near it, which would hide most mistakes."""
    with th.no_grad():
        for parameter in module.parameters():
            parameter += std * th.randn(parameter.shape).to(parameter)


def random_policy(observation_space=VECTOR, action_space=None, **options):
    th.manual_seed(0)
    options = plain(**{"net_arch": [5, 4]} | options)
    policy = MlpPolicy(observation_space, action_space or spaces.Discrete(3), lambda _: 1e-3, **options)
    for parameter in policy.parameters():
        th.nn.init.normal_(parameter, std=0.5)
    return policy


def vector(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().cpu().numpy().copy()
