"""The compiled shortcuts give what the ordinary paths do, with any number of threads, and are compiled once."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ac_family import NPG, PathwisePG, kernels
from sb3_ac_family.experience import acting
from sb3_ac_family.kernels.compiling import load_kernels, sources_digest
from tests.masks.tasks import by_info
from tests.networks import VECTOR, randomize
from tests.probes import Probe

OBSERVATIONS = [
    VECTOR,
    spaces.Box(5e6, 5e6 + 1, (2, 2), np.float64),
    spaces.Discrete(4, start=-1),
    spaces.Dict(x=VECTOR, n=spaces.MultiDiscrete([2, 3])),
]
ACTIONS = [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 4]), spaces.Box(-2, 5, (2, 1))]
each_space = pytest.mark.parametrize("observations", OBSERVATIONS, ids=str)
COMPILING = "compiling its kernels"
BUILD = "from sb3_ac_family import NPG; NPG('MlpPolicy', 'CartPole-v1', n_steps=8).learn(8)"
WEIGHTS = """
import os, threading, zlib, gymnasium, torch
from sb3_ac_family import NPG
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
model = NPG("MlpPolicy", gymnasium.make_vec("CartPole-v1", 128), seed=0, policy_kwargs={"net_arch": [128, 128]})
print(zlib.crc32(model.learn(8192).policy.parameters_to_vector()))
print(any(thread.name.startswith("sb3-ac-family") for thread in threading.enumerate()))
"""


def build(kind, env, **settings):
    name = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = kind(name, env, seed=0, **settings)
    randomize(model.policy, std=0.1)
    return model


@each_space
@pytest.mark.parametrize("actions", ACTIONS, ids=str)
def test_acting_in_one_call(observations, actions, monkeypatch):
    wrapper = None if isinstance(actions, spaces.Box) else by_info
    env = make_vec_env(lambda: Probe(observations, actions), 2, wrapper_class=wrapper)
    model = build(NPG, env, n_steps=32).learn(64)
    steps, act = [], acting.kernels.act
    monkeypatch.setattr(acting.kernels, "act", lambda *arguments: steps.append(act(*arguments)))
    fused = copy.deepcopy(model).learn(64, reset_num_timesteps=False).rollout_buffer
    monkeypatch.setattr(acting, "WIDEST_INPUT", 0)
    ordinary = model.learn(64, reset_num_timesteps=False).rollout_buffer
    assert len(steps) == 32
    np.testing.assert_allclose(fused.choices, ordinary.choices, atol=1e-6)
    np.testing.assert_array_equal(fused.notes["outputs"], ordinary.notes["outputs"])


@each_space
@pytest.mark.parametrize(
    ("kind", "actions", "settings"),
    [
        *((NPG, actions, {}) for actions in (*ACTIONS, spaces.MultiBinary(2), spaces.Box(0, 5, (2,), np.int64))),
        *((PathwisePG, ACTIONS[2], {"stochastic_actor": flag, "buffer_size": 9}) for flag in (False, True)),
    ],
)
def test_predict_gives_what_sb3s_does(kind, observations, actions, settings):
    model, env = (
        build(kind, Probe(observations, actions), **settings),
        make_vec_env(lambda: Probe(observations), 400, 0),
    )
    one, batch = Probe(observations).reset(seed=0)[0], env.reset()

    def answers():
        th.manual_seed(0)
        return *(model.predict(given, deterministic=True)[0] for given in (one, batch)), model.predict(batch)[0]

    assert model.policy._for_kernels(batch)
    *greedy, drawn = answers()
    model.policy.register_forward_hook(lambda *_: None)
    *expected, expected_draws = answers()
    assert not model.policy._for_kernels(batch)
    for found, wanted in zip(greedy, expected, strict=True):
        assert type(found) is type(wanted)
        np.testing.assert_allclose(found, wanted, atol=1e-4, strict=True)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(
            statistic(drawn, 0), statistic(expected_draws, 0), atol=0.3 * expected_draws.std() + 1e-4
        )


def test_later_starts_compile_nothing_and_give_the_same_weights_with_any_number_of_threads():
    load_kernels()
    runs = [start(WEIGHTS, OMP_NUM_THREADS=count) for count in ("1", "2")]
    (one, first_messages), (two, second_messages) = map(finish, runs)
    assert COMPILING not in first_messages + second_messages
    assert one.split()[0] == two.split()[0]
    assert (one.split()[1], two.split()[1]) == ("False", "True")


def test_an_edit_to_any_kernels_file_changes_the_cache(tmp_path):
    folder = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels")
    before = sources_digest(folder)
    with (folder / "activations.py").open("a") as file:
        file.write("\n")
    assert sources_digest(folder) != before


def start(script=BUILD, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, env=os.environ | variables, stdout=PIPE, stderr=PIPE, text=True)


def finish(process):
    output, messages = process.communicate()
    assert process.returncode == 0, messages
    return output, messages


def compiles(process):
    return COMPILING in finish(process)[1]


@pytest.mark.slow
def test_several_first_runs_at_once_say_why_they_wait(tmp_path):
    runs = [start(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert sum(map(compiles, runs))
    assert not compiles(start(NUMBA_CACHE_DIR=str(tmp_path)))
