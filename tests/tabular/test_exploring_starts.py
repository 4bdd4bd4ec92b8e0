from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_ac_family import MCExploringStarts
from sb3_ac_family.envs import FiniteMDPVecEnv, ensure_time_limit
from sb3_ac_family.experience.starts import RandomStarts
from sb3_ac_family.mdp import FiniteMDP, exact_return
from sb3_ac_family.mdp.blackjack import HANDS
from tests.probes import Probe, Recorder
from tests.tabular.tasks import Script, build

pytestmark = pytest.mark.filterwarnings("ignore:No episode finished")
VEC_ENVS = pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])


class Doors(gym.Env):
    """Starts at the first door unless told otherwise. The action that equals the door's number pays."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(3)
    exploring_start_states = ("red", "green", "blue")

    def reset(self, *, seed=None, options=None):
        self.door = self.exploring_start_states.index((options or {}).get("start_state", "red"))
        return np.float32([self.door + 0.5]), {}

    def step(self, action):
        return np.float32([0.5]), float(action == self.door), True, False, {}


@VEC_ENVS
def test_a_users_env_through_an_observation_wrapper(vec_env_cls):
    env = make_vec_env(lambda: gym.wrappers.DiscretizeObservation(Doors(), bins=3), 2, vec_env_cls=vec_env_cls)
    model = build(MCExploringStarts, env).learn(200)
    assert model.q_values.tolist() == np.eye(3).tolist()
    assert model.visit_counts.min() > 10
    assert env.reset().tolist() == [0, 0]
    env.close()


@VEC_ENVS
@pytest.mark.parametrize(("env_id", "n_states"), [("FrozenLake-v1", 11), ("CliffWalking-v1", 37)])
def test_toy_text_envs_start_everywhere_and_evaluate_from_their_own_start(vec_env_cls, env_id, n_states):
    env = make_vec_env(env_id, 2, env_kwargs={"is_slippery": False}, vec_env_cls=vec_env_cls)
    model = build(MCExploringStarts, env, gamma=0, max_episode_steps=1).learn(30 * n_states)
    mdp, tried = FiniteMDP.from_env(gym.make(env_id, is_slippery=False)), model.visit_counts > 0
    assert np.count_nonzero(model.state_visit_counts) == n_states
    assert model.q_values[tried].tolist() == mdp.solve(gamma=0).q_values[tried].tolist()
    assert env.reset().tolist() == [mdp.initial.argmax()] * 2
    env.close()


def test_blackjack_is_dealt_the_hand_that_the_model_sees():
    env, rng = make_vec_env("Blackjack-v1", seed=0), np.random.default_rng(0)
    env.reset()
    starts, table, seen = RandomStarts(env), env.envs[0].unwrapped, set()
    for _ in range(3000):
        states, _ = starts.restart(np.array([0]), np.array([True]), rng)
        assert np.unravel_index(states[0], (32, 11, 2)) == table._get_obs()
        seen.add(table._get_obs())
    assert seen == set(HANDS)


def test_only_the_first_action_is_random():
    env = Script([0, 0, 0], [0, 0], 3)
    model = build(MCExploringStarts, env, learning_rate=0)
    model.q_values[0, 1] = 1
    model.learn(200)
    assert (set(env.actions[::2]), set(env.actions[1::2])) == ({0, 1, 2}, {1})


def test_callbacks_see_the_state_that_is_acted_in_and_a_cut_restarts_the_time_limit():
    env = make_vec_env("Taxi-v4", env_kwargs={"max_episode_steps": 5})
    steps = Recorder(
        lambda callback: (callback.locals["new_obs"][0], env.envs[0].unwrapped.s, callback.locals["infos"][0])
    )
    build(MCExploringStarts, env, max_episode_steps=3).learn(60, steps)
    assert all(shown == actual and not info["TimeLimit.truncated"] for shown, actual, info in steps.seen)


@pytest.mark.parametrize(
    ("states", "cut_loops", "is_cut"),
    [([0, 1] * 21, True, True), ([0, 1] * 21, False, False), (range(42), True, False)],
)
def test_only_loops_are_cut_early(states, cut_loops, is_cut):
    model = build(MCExploringStarts, Script(states, [1] * 41), gamma=1, cut_loops=cut_loops).learn(41)
    assert model.q_values[0, 0] == (16 if is_cut else 41)


def test_loops_do_not_stall_learning_on_the_cliff():
    model = build(MCExploringStarts, FiniteMDPVecEnv("CliffWalking-v1", 128), every=8, gamma=0.9, skip_untried=True)
    env = ensure_time_limit(gym.make("CliffWalking-v1"))
    assert exact_return(model.learn(300_000), env) == evaluate_policy(model, env, 1, warn=False)[0] >= -15


def test_an_env_without_the_protocol_is_refused_by_name():
    with pytest.raises(ValueError, match=r"Probe.*exploring_start_states"):
        build(MCExploringStarts, Probe())
    with pytest.raises(ValueError, match="Probe"):
        build(MCExploringStarts, Script([0, 2], [0], 2)).set_env(Probe())
    mirrored = gym.wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda state: 15 - state, None)
    with pytest.raises(ValueError, match=r"FrozenLake-v1.*changes its observations"):
        build(MCExploringStarts, mirrored)
