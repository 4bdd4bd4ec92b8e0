"""Loading a model and acting by it disturb nobody else."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed

from sb3_ac_family import NPG
from tests.contract.case import for_cases, with_networks
from tests.networks import VECTOR, randomize
from tests.probes import Probe, same, weights


def draws():
    return random.random(), np.random.random(), th.rand(()).item()  # noqa: NPY002


@for_cases()
@pytest.mark.parametrize("seed", [0, None])
def test_load_leaves_the_global_generators_alone(case, seed, tmp_path):
    model = case.model(seed=seed).learn(16)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    set_random_seed(1)
    expected = draws()
    set_random_seed(1)
    case.algorithm.load(tmp_path / "model", case.env())
    type(model.policy).load(tmp_path / "policy")
    assert draws() == expected


@for_cases(lambda case: case.algorithm.__name__ in ("NPG", "MCPrediction"))
def test_an_opponent_that_is_loaded_for_each_game_plays_another_one(case, tmp_path):
    case.model().save(tmp_path / "model")
    games = {tuple(case.algorithm.load(tmp_path / "model").predict(np.zeros(40, int))[0]) for _ in range(3)}
    assert len(games) == 3


def test_two_unseeded_models_from_one_file_explore_differently(tmp_path):
    NPG("MlpPolicy", Probe(spaces.Discrete(1)), n_steps=32).save(tmp_path / "model")
    assert not same(*(weights(NPG.load(tmp_path / "model", Probe(spaces.Discrete(1))).learn(32)) for _ in range(2)))


@with_networks
def test_threads_each_get_their_own_answer(case):
    model = case.model(case.env(VECTOR, spaces.Box(-9, 9)))
    randomize(model.policy, std=0.03)  # Small, so that no two actions are clipped to the same bound.
    observations = np.linspace(-1, 1, 4 * 3, dtype=np.float32).reshape(4, 3)
    expected = [model.predict(one, deterministic=True)[0].item() for one in observations]
    assert len(set(expected)) == 4

    def answers(observation):
        return {model.predict(observation, deterministic=True)[0].item() for _ in range(150)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(answers, observations)) == [{action} for action in expected]
    finally:
        sys.setswitchinterval(interval)
