"""Masks that are a part of the observation, and masks in the structure of the actions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ac_family import NPG, FlattenSpaces, MCControl, TDLambdaActorCritic, with_masks
from tests.spaces.tasks import HYBRID, MIXED, MaskInObservation, Sampled

BITS, THREE = spaces.Box(0, 1, (3,), np.int8), spaces.Discrete(3)
TASKS = {
    "as in PettingZoo": lambda: MaskInObservation(THREE, BITS),
    "flat, for a Dict": lambda: MaskInObservation(HYBRID, spaces.MultiBinary(3), mode=lambda action: action["mode"]),
    "in the action's structure": lambda: MaskInObservation(
        HYBRID, spaces.Dict(mode=BITS), lambda allowed: {"mode": allowed}, lambda action: action["mode"]
    ),
    "a part for each choice": lambda: MaskInObservation(
        spaces.MultiDiscrete([2, 3]),
        spaces.Tuple([spaces.MultiBinary(2), BITS]),
        lambda allowed: (np.ones(2, np.int8), allowed),
        lambda action: action[1],
    ),
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", [NPG, TDLambdaActorCritic])
def test_the_part_action_mask_holds_in_learn_and_in_predict(task, kind, tmp_path):
    env = TASKS[task]()
    model = kind("MultiInputPolicy", env, seed=0, **({"n_steps": 64} if kind is NPG else {}))
    assert all(env.allows(one, model.predict(one)[0]) for one in env._pool * 10)
    model.learn(64).save(tmp_path / "model")
    for own in (kind.load(tmp_path / "model"), model.policy):
        assert all(env.allows(one, own.predict(one)[0]) for one in env._pool * 10)
    evaluate_policy(model, make_vec_env(TASKS[task], 2, wrapper_class=FlattenSpaces), deterministic=False)


@pytest.mark.parametrize("task", TASKS)
def test_it_holds_in_a_vector_env(task):
    env = gym.vector.SyncVectorEnv([TASKS[task]] * 2)
    assert NPG("MultiInputPolicy", env, n_steps=32, seed=0).learn(64).policy.seen_masks


def test_it_can_be_turned_off_and_is_refused_once_it_is_normalised():
    env = Sampled(spaces.Dict(action_mask=spaces.Box(0, 1, (5,))), THREE)
    NPG("MultiInputPolicy", env, use_action_mask=False, n_steps=8).learn(8).predict(env.seen)
    with pytest.raises(ValueError, match="norm_obs_keys"):
        NPG("MultiInputPolicy", VecNormalize(make_vec_env(TASKS["as in PettingZoo"], 2))).learn(8)


class MaskInInfo(gym.Wrapper):
    def __init__(self, env, mask):
        super().__init__(env)
        self.mask = mask

    def reset(self, **options):
        return self.env.reset(**options)[0], {"action_mask": self.mask}

    def step(self, action):
        return *self.env.step(action)[:4], {"action_mask": self.mask}


@pytest.mark.parametrize(
    "mask",
    [
        {
            "arm": (None, np.int8([0, 1, 1, 1])),
            "gears": (np.int8([1, 1]), np.int8([0, 0, 1])),
            "mode": np.int8([1, 0, 1]),
        },
        np.int8([0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1]),
    ],
    ids=["in parts", "flat"],
)
@pytest.mark.parametrize("n_envs", [1, 2])
def test_masks_apply_to_the_discrete_parts(mask, n_envs):
    envs = [Sampled(action_space=MIXED) for _ in range(n_envs)]
    given = gym.vector.SyncVectorEnv([lambda env=env: MaskInInfo(env, mask) for env in envs])
    model = NPG("MlpPolicy", given if n_envs > 1 else MaskInInfo(envs[0], mask), n_steps=64, seed=0).learn(1)
    evaluate_policy(model, with_masks(MaskInInfo(envs[0], mask)), 4, deterministic=False)
    actions = envs[0].actions + [model.predict(envs[0].seen, action_masks=mask)[0] for _ in range(20)]
    found = {(*one["arm"][1], *one["gears"], one["mode"]) for one in actions}
    assert found == {(1, bit, gear, 1, mode) for bit in (0, 1) for gear in (1, 2) for mode in (-1, 1)}
    assert (model.action_probabilities(envs[0].seen, mask) > 0).tolist() == [0, 1, 1, 1, 1, 1, 0, 0, 1, 1, 0, 1]


def test_a_table_keeps_to_the_mask_of_each_part():
    env = Sampled(THREE, spaces.Dict(a=spaces.Discrete(2), b=THREE))
    model = MCControl("TabularPolicy", MaskInInfo(env, {"b": np.int8([1, 0, 1])}), seed=0).learn(200)
    actions = env.actions + [model.predict(1)[0] for _ in range(20)]
    assert {(one["a"], one["b"]) for one in actions} == {(0, 0), (0, 2), (1, 0), (1, 2)}
