"""Checkpoints that a release saved while a callback was looking at a step go on as that release went on.

`python -m tests.saved.test_under_way` adds those of the present format.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ac_family import NPG, REINFORCE, MCPrediction, PathwisePG, TDLambdaActorCritic
from sb3_ac_family.files.archive import FORMAT_VERSION
from tests.batched.simulators import Tensors, simulator
from tests.probes import Clock, Recorder

FOLDER = Path(__file__).parent
SMALL = {"seed": 0, "learning_rate": 0.01, "policy_kwargs": {"net_arch": [4], "standardize": False}}
REPLAY = {"buffer_size": 60, "learning_starts": 10, "batch_size": 4, "n_steps": 2}
TORQUE = spaces.Box(-1, 1, (1,))


def clock(length=5, action_space=None):
    env = Clock(action_space, length, "truncated", lambda time, action: time + float(np.sum(action)))
    env.observation_space = spaces.Discrete(6)
    return env


def clocks(action_space=None):
    return simulator([partial(clock, length, action_space) for length in (2, 5)])


RUNS = {
    "NPG": (NPG, "MlpLstmPolicy", SMALL | {"n_steps": 8, "target_kl": 0.01}, clock),
    "NPG_tensors": (NPG, "MlpPolicy", SMALL | {"n_steps": 12, "target_kl": 0.01}, lambda: Tensors(clocks())),
    "REINFORCE": (REINFORCE, "MlpPolicy", SMALL | {"n_steps": 4}, clocks),
    "TDLambdaActorCritic": (TDLambdaActorCritic, "MlpPolicy", SMALL, clock),
    "MCPrediction": (MCPrediction, "TabularPolicy", {"seed": 0, "gamma": 0.9, "n_steps": 4}, clocks),
    "PathwisePG": (PathwisePG, "MlpPolicy", SMALL | REPLAY, partial(clocks, TORQUE)),
}
SAVED_AT, STEPS = 11, 24


def outcome(model):
    found = {"episodes": [(info["r"], info["l"]) for info in model.ep_info_buffer], "n_updates": model._n_updates}
    if isinstance(model, PathwisePG):
        names = ("observations", "next_observations", "dones", "timeouts")
        found |= {name: getattr(model.replay_buffer, name).tolist() for name in names}
    is_table = isinstance(model, MCPrediction)
    return found | {"learned": (model.state_values if is_table else model.policy.parameters_to_vector()).tolist()}


def as_it_was(env):
    """A clock's state does not depend on the actions."""
    env.reset()
    for _ in range(SAVED_AT):
        if not hasattr(env, "num_envs"):
            env.step(0)[3] and env.reset()
        else:
            inner = env.env if isinstance(env, Tensors) else env
            inner.step(np.zeros(inner.action_space.shape, inner.action_space.dtype))
    return env


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*_under_way/*/model.zip")), ids=lambda path: "/".join(path.parts[-3:-1])
)
def test_it_goes_on_as_the_release_did(path):
    kind, *_, make = RUNS[path.parent.name]
    model = kind.load(path, as_it_was(make()), force_reset=False)
    if kind is PathwisePG:
        model.load_replay_buffer(path.with_suffix(".pkl"))
    found = outcome(model.learn((STEPS - SAVED_AT) * model.n_envs, reset_num_timesteps=False))
    for name, then in json.loads(path.with_suffix(".json").read_text()).items():
        np.testing.assert_allclose(found[name], then, atol=1e-3, err_msg=name)


def write(folder, kind, policy, settings, make):
    def save(callback):
        if callback.n_calls == SAVED_AT:
            model.save(folder / "model")
            if kind is PathwisePG:
                model.save_replay_buffer(folder / "model")

    model = kind(policy, make(), **settings)
    model.learn(STEPS * model.n_envs, Recorder(save))
    (folder / "model.json").write_text(json.dumps(outcome(model)) + "\n")


if __name__ == "__main__":
    for name, run in RUNS.items():
        if not (folder := FOLDER / f"format_{FORMAT_VERSION}_under_way" / name).exists():
            write(folder, *run)
